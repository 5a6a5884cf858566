"""Hybrid key agreement: ML-KEM and ECDH together, both with ephemeral keys.

The shared secret is the ML-KEM secret followed by the ECDH secret. Keys that are derived from it stay secret as long
as either algorithm is unbroken.

    initiator = Initiator(kem, ecdh)                        # send initiator.shares
    reply, secret = respond(kem, ecdh, initiator.shares)    # on the responder; send the reply
    secret = initiator.finish(reply)
"""

from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from pqslice.common.errors import PqsliceError
from pqslice.common.secret import Secret
from pqslice.pqc.primitives.liboqs_loader import liboqs
from pqslice.pqc.primitives.suite import Ecdh, Kem

_P384_UNCOMPRESSED_POINT_BYTES = 97


class BadShare(PqsliceError):
    """The peer's public key or ciphertext is invalid, or has led to other keys than the peer derived."""


class Shares(NamedTuple):
    """The public values that one side sends."""

    kem: bytes  # the initiator's ML-KEM public key, or the responder's ciphertext
    ecdh: bytes  # an ECDH public key


class Initiator:
    """The initiator's ephemeral key pairs for one agreement. `shares` holds their public halves."""

    def __init__(self, kem: Kem, ecdh: Ecdh) -> None:
        self._kem = kem
        self._ecdh_key = _EcdhKey(ecdh)
        with liboqs().KeyEncapsulation(kem) as mechanism:
            self.shares = Shares(kem=mechanism.generate_keypair(), ecdh=self._ecdh_key.public)
            self._decapsulation_key = Secret(mechanism.export_secret_key())

    def finish(self, reply: Shares) -> Secret:
        """Returns the shared secret, given the responder's shares."""
        with liboqs().KeyEncapsulation(self._kem, self._decapsulation_key.reveal()) as mechanism:
            _check_length("ciphertext", reply.kem, mechanism.length_ciphertext)
            kem_secret = mechanism.decap_secret(reply.kem)
        ecdh_secret = self._ecdh_key.agree(reply.ecdh)
        return Secret(kem_secret + ecdh_secret)


def respond(kem: Kem, ecdh: Ecdh, offered: Shares) -> tuple[Shares, Secret]:
    """Runs the responder's side. Returns the shares to send to the initiator, and the shared secret."""
    ecdh_key = _EcdhKey(ecdh)
    with liboqs().KeyEncapsulation(kem) as mechanism:
        _check_length("public key", offered.kem, mechanism.length_public_key)
        try:
            ciphertext, kem_secret = mechanism.encap_secret(offered.kem)
        except RuntimeError:
            raise BadShare(f"the {kem} public key is not valid") from None
    ecdh_secret = ecdh_key.agree(offered.ecdh)
    return Shares(kem=ciphertext, ecdh=ecdh_key.public), Secret(kem_secret + ecdh_secret)


def _check_length(description: str, value: bytes, expected_length: int) -> None:
    # liboqs-python would pad a short value with zeros.
    if len(value) != expected_length:
        raise BadShare(f"the ML-KEM {description} has {len(value)} bytes, not {expected_length}")


class _EcdhKey:
    """An ephemeral X25519 or P-384 key pair. `public` is the encoded public key."""

    def __init__(self, group: Ecdh) -> None:
        self._group = group
        self._key: x25519.X25519PrivateKey | ec.EllipticCurvePrivateKey
        if group == "X25519":
            self._key = x25519.X25519PrivateKey.generate()
            self.public = self._key.public_key().public_bytes_raw()
        else:
            self._key = ec.generate_private_key(ec.SECP384R1())
            self.public = self._key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)

    def agree(self, peer_public: bytes) -> bytes:
        """Returns the ECDH secret, or raises `BadShare` if the peer's public key is invalid."""
        try:
            if isinstance(self._key, x25519.X25519PrivateKey):
                return self._key.exchange(x25519.X25519PublicKey.from_public_bytes(peer_public))
            if len(peer_public) == _P384_UNCOMPRESSED_POINT_BYTES:
                point = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP384R1(), peer_public)
                return self._key.exchange(ec.ECDH(), point)
        except ValueError:
            pass
        raise BadShare(f"the {self._group} public key is not valid")
