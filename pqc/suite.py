"""The algorithms that a slice may choose. Cheap to import."""

from typing import Literal

Kem = Literal["ML-KEM-1024", "ML-KEM-768", "ML-KEM-512"]
Ecdh = Literal["X25519", "P-384"]
