"""Issues and reads the deployment's X.509 certificates.

A chain has three levels: the root certificate, an intermediate certificate for each server, and a leaf that names one
server, node or edge client. The root, the intermediates and the servers' leaves always have ML-DSA-87 keys.
"""

import functools
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA87PrivateKey, MLDSA87PublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pqslice.common.secret import Secret
from pqslice.pqc.pki.credentials import BadCertificate, PrivateKeys, PublicKeys, TlsPublicKey, requested_keys
from pqslice.pqc.primitives.additional_signature import PublicKey

Role = Literal["server", "node", "client"]

AUTHORITY_LIFETIME = timedelta(days=20 * 365)
LEAF_LIFETIME = timedelta(days=365)
CLOCK_SKEW = timedelta(hours=1)  # certificates are backdated by this much, for machines whose clocks are behind

_SUBJECT_URI = re.compile(r"pqslice://(?P<deployment>[0-9a-f]+)/(?P<role>server|node|client)/(?P<name>[A-Za-z0-9_.-]+)")
_ORGANIZATION_PREFIX = "pqslice "  # followed by the deployment's id
_MAX_COMMON_NAME_LENGTH = 64  # X.509's limit
_FINGERPRINT_DIGITS_IN_NAME = 16
# How many levels of CA may follow each kind of CA certificate.
_ROOT_PATH_LENGTH = 1
_INTERMEDIATE_PATH_LENGTH = 0


@dataclass(frozen=True)
class Subject:
    """The holder of a leaf certificate, which the leaf names as `pqslice://DEPLOYMENT/ROLE/NAME`."""

    deployment: str
    role: Role
    name: str

    @classmethod
    def of(cls, certificate: x509.Certificate) -> "Subject":
        """Reads the subject from the certificate's only URI."""
        uris = []
        for extension in certificate.extensions:
            if isinstance(extension.value, x509.SubjectAlternativeName):
                uris += extension.value.get_values_for_type(x509.UniformResourceIdentifier)
        match = _SUBJECT_URI.fullmatch(uris[0]) if len(uris) == 1 else None
        if not match:
            raise BadCertificate("the certificate does not name one deployment, role and name")
        return cls(deployment=match["deployment"], role=cast(Role, match["role"]), name=match["name"])

    @property
    def uri(self) -> str:
        return f"pqslice://{self.deployment}/{self.role}/{self.name}"


@dataclass(frozen=True)
class Authority:
    """A certificate authority with its private key: the root CA, or one server's intermediate CA."""

    key: MLDSA87PrivateKey
    certificate: x509.Certificate

    @classmethod
    def new_root(cls, deployment: str) -> "Authority":
        """Creates a root CA with a new key and a self-signed certificate."""
        key = MLDSA87PrivateKey.generate()
        common_name = f"root {_short_fingerprint(key.public_key())}"
        name = _distinguished_name(deployment, unit="authority", common_name=common_name)
        builder = _certificate_builder(
            subject=name, issuer=name, key=key.public_key(), lifetime=AUTHORITY_LIFETIME, path_length=_ROOT_PATH_LENGTH
        )
        return cls(key, builder.sign(key, algorithm=None))

    def new_intermediate(self, deployment: str, server: str) -> "Authority":
        """Creates an intermediate CA with a new key, under this root."""
        key = MLDSA87PrivateKey.generate()
        return Authority(key, self.issue_intermediate(deployment, server, key.public_key()))

    def issue_intermediate(self, deployment: str, server: str, key: MLDSA87PublicKey) -> x509.Certificate:
        """Issues an intermediate certificate for a server's key."""
        name = _distinguished_name(deployment, unit="issuer", common_name=f"{server} {_short_fingerprint(key)}")
        builder = _certificate_builder(
            subject=name,
            issuer=self.certificate.subject,
            key=key,
            lifetime=AUTHORITY_LIFETIME,
            path_length=_INTERMEDIATE_PATH_LENGTH,
        )
        return self._sign(builder)

    def issue(
        self,
        subject: Subject,
        key: TlsPublicKey,
        lifetime: timedelta = LEAF_LIFETIME,
        additional: PublicKey | None = None,
    ) -> x509.Certificate:
        """Issues a leaf certificate for an ML-DSA key, and for the holder's additional key if it has one."""
        name = _distinguished_name(subject.deployment, unit=subject.role, common_name=subject.name)
        builder = _certificate_builder(
            subject=name, issuer=self.certificate.subject, key=key, lifetime=lifetime, path_length=None
        )
        extensions = [
            x509.SubjectAlternativeName([x509.UniformResourceIdentifier(subject.uri)]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
            *PublicKeys(key, additional).extensions,
        ]
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return self._sign(builder)

    def _sign(self, builder: x509.CertificateBuilder) -> x509.Certificate:
        issuer_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return builder.add_extension(issuer_key_id, critical=False).sign(self.key, algorithm=None)


def _short_fingerprint(key: MLDSA87PublicKey) -> str:
    """Goes into a CA's name, so that an old and a new CA of one deployment have different names."""
    return PublicKeys(key).fingerprint[:_FINGERPRINT_DIGITS_IN_NAME]


def _distinguished_name(deployment: str, *, unit: str, common_name: str) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, _ORGANIZATION_PREFIX + deployment),
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, unit),
            # Shortening the name is harmless, because a peer is identified only by its certificate's URI.
            x509.NameAttribute(NameOID.COMMON_NAME, common_name[:_MAX_COMMON_NAME_LENGTH]),
        ]
    )


def _certificate_builder(
    *, subject: x509.Name, issuer: x509.Name, key: TlsPublicKey, lifetime: timedelta, path_length: int | None
) -> x509.CertificateBuilder:
    """Returns a builder with the fields that all certificates have. `path_length` is None for a leaf."""
    now = datetime.now(UTC)
    is_authority = path_length is not None
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=path_length), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def new_key() -> MLDSA87PrivateKey:
    """Generates a key for a CA or a server."""
    return MLDSA87PrivateKey.generate()


def request_for(key: MLDSA87PrivateKey) -> str:
    """Returns a certificate request for the key, in PEM."""
    return PrivateKeys(key).request()


def requested_ca_key(request_pem: str) -> MLDSA87PublicKey:
    """Verifies a request for a CA certificate, and returns its key. Raises unless the key is ML-DSA-87."""
    key = requested_keys(request_pem).tls
    if not isinstance(key, MLDSA87PublicKey):
        raise BadCertificate("the certificate request is not for an ML-DSA-87 key")
    return key


def require_ml_dsa_87_key(certificate: x509.Certificate) -> MLDSA87PublicKey:
    """Returns the key of a CA's or a server's certificate. Raises unless the key is ML-DSA-87."""
    key = certificate.public_key()
    if not isinstance(key, MLDSA87PublicKey):
        raise BadCertificate("the certificate's key is not ML-DSA-87")
    return key


@functools.lru_cache(maxsize=16)  # every report names the trusted roots
def fingerprint_of(certificate: x509.Certificate) -> str:
    """Returns the fingerprint of the certificate's keys."""
    return PublicKeys.of(certificate).fingerprint


def short_fingerprint_of(certificate: x509.Certificate) -> str:
    """Tells the CAs of one deployment apart, in a name. It is too short to authenticate anything."""
    return _short_fingerprint(require_ml_dsa_87_key(certificate))


def deployment_of(certificate: x509.Certificate) -> str:
    """Returns the deployment's id from the organization name, which CA certificates have too."""
    attributes = certificate.subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)
    organization = "".join(str(attribute.value) for attribute in attributes)
    return organization.removeprefix(_ORGANIZATION_PREFIX)


def is_signed_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    """Checks the signature and the issuer's name, but not the dates."""
    try:
        require_ml_dsa_87_key(issuer).verify(certificate.signature, certificate.tbs_certificate_bytes)
    except InvalidSignature:
        return False
    return certificate.issuer == issuer.subject


def is_root(certificate: x509.Certificate) -> bool:
    """Whether this is a self-signed CA certificate of the kind that `Authority.new_root` makes."""
    values = [extension.value for extension in certificate.extensions]
    constraints = [value for value in values if isinstance(value, x509.BasicConstraints)]
    root_constraints = x509.BasicConstraints(ca=True, path_length=_ROOT_PATH_LENGTH)
    return constraints == [root_constraints] and is_signed_by(certificate, certificate)


def to_pem(*certificates: x509.Certificate) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)


def from_pem(pem: bytes) -> list[x509.Certificate]:
    """Returns all certificates in the text, of which there must be at least one. Other PEM blocks are ignored."""
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError:
        raise BadCertificate("not a PEM certificate") from None


def key_to_pem(key: MLDSA87PrivateKey) -> Secret:
    return PrivateKeys(key).to_pem()


def key_from_pem(pem: Secret) -> MLDSA87PrivateKey:
    """Reads a CA's or a server's private key. Raises unless the key is ML-DSA-87."""
    key = PrivateKeys.from_pem(pem).tls
    if not isinstance(key, MLDSA87PrivateKey):
        raise BadCertificate("the key is not ML-DSA-87")
    return key
