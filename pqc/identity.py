"""A key and its certificates on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA87PrivateKey

from pqslice.common.errors import PqsliceError
from pqslice.common.files import write_private
from pqslice.common.secret import Secret
from pqslice.pqc import certificates
from pqslice.pqc.certificates import Authority, BadCertificate, Subject


@dataclass(frozen=True)
class Identity:
    """One PEM file, so that a crash cannot part a key from its certificate: key, leaf, issuer, root."""

    file: Path
    chain: tuple[x509.Certificate, ...]

    @classmethod
    def load(cls, file: Path) -> "Identity":
        return cls(file, tuple(_read(file)[1]))

    @classmethod
    def save(cls, file: Path, key: MLDSA87PrivateKey, chain: list[x509.Certificate]) -> "Identity":
        write_private(file, certificates.key_to_pem(key).reveal() + certificates.to_pem(*chain))
        return cls(file, tuple(chain))

    def with_chain(self, chain: list[x509.Certificate], roots: Sequence[x509.Certificate]) -> "Identity":
        key = _read(self.file)[0]
        is_ours = (certificates.public_key(chain[0]), Subject.of(chain[0])) == (key.public_key(), self.subject)
        if not is_ours or chain[-1] not in roots:
            raise BadCertificate("the new certificate is for another key, name or root")
        return Identity.save(self.file, key, chain)

    def as_authority(self) -> Authority:
        return Authority(_read(self.file)[0], self.chain[0])

    @property
    def root(self) -> x509.Certificate:
        return self.chain[-1]

    @property
    def subject(self) -> Subject:
        return Subject.of(self.chain[0])

    @property
    def expires(self) -> datetime:
        return self.chain[0].not_valid_after_utc


def _read(file: Path) -> tuple[MLDSA87PrivateKey, list[x509.Certificate]]:
    pem = Secret(file.read_bytes())
    try:
        key, chain = certificates.key_from_pem(pem), certificates.from_pem(pem.reveal())
        if certificates.public_key(chain[0]) != key.public_key():
            raise BadCertificate("the certificate is for another key")
    except BadCertificate as error:
        raise PqsliceError(f"{file}: {error}; restore the file, or enrol again") from None
    return key, chain
