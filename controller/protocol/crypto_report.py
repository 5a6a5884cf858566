"""The cryptography that a machine really uses, as it reports it for `pqslice evidence`.

No value here comes from the intent. Each is read from a finished handshake, a finished key exchange, a certificate or a
loaded library.
"""

import functools
from typing import Annotated

from pydantic import AwareDatetime, BeforeValidator, Field
from pydantic_core import to_json

from pqslice.controller.protocol.base import Record, Word

Text = Annotated[str, Field(pattern=r"^[ -~]{0,300}$")]  # printable ASCII
_MAX_CACHED_SUITE_BYTES = 2048  # a sender can add any number of unknown fields


class Handshake(Record):
    """What one TLS 1.3 handshake negotiated."""

    group: Word
    cipher_suite: Word
    peer_signature: Word = ""  # the algorithm of the other end's TLS key; empty if it showed no certificate
    peer_additional: Word = ""  # the algorithm of the other end's additional signature, if it made one


class Suite(Record):
    """The algorithms behind one tunnel's outbound key. A rekey changes it only if it changes an algorithm."""

    kem: Word
    ecdh: Word
    psk_file: Word = ""
    kdf: Word
    cipher: Word
    channel: Handshake  # of the channel on which the key was agreed


_parse_suite = functools.lru_cache(maxsize=1024)(Suite.model_validate_json)


def _shared(value: object) -> object:
    if isinstance(value, dict) and len(text := to_json(value)) <= _MAX_CACHED_SUITE_BYTES:
        return _parse_suite(text)
    return value


# Equal suites become one object when they are parsed, since thousands of tunnels have the same few.
SharedSuite = Annotated[Suite, BeforeValidator(_shared)]


class Certificate(Record):
    """The public facts of an X.509 certificate."""

    subject: Text
    issuer: Text
    serial: Word = Field(description="In hexadecimal")
    key: Word = Field(description="The algorithm of the subject's key")
    additional_key: Word = Field("", description="The algorithm of the subject's additional key, if it has one")
    signature: Word = Field(description="The algorithm with which the issuer signed")
    not_before: AwareDatetime
    not_after: AwareDatetime
    sha384: Word = Field(description="The hash of the certificate's DER encoding")


class NodeCrypto(Record):
    """What is true of a node as a whole."""

    libraries: Annotated[dict[Word, Text], Field(max_length=16)] = {}  # the version of each
    certificates: Annotated[list[Certificate], Field(max_length=4)] = []  # its own first, and the root last
    servers: Annotated[
        dict[Text, Handshake], Field(max_length=64)
    ] = {}  # each open connection, by the server's address
