"""Derives an exchange's two traffic keys and two confirmation tags from its shared secrets. No I/O.

This module implements "The key schedule" in docs/protocol.md. Every label, length and order here is part of the
protocol: a node that changes one can no longer agree on keys with its peers.
"""

import functools
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from cryptography.hazmat.primitives.hashes import SHA384
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from pqslice.common.secret import Secret

KDF = "HKDF-SHA-384"  # the name under which nodes report what `derive` uses
VERSION_LABEL = "pqslice 1"
TRAFFIC_KEY_BYTES = 32 + 4  # the AES-256 key, followed by the salt of GCM's nonce (RFC 4106)
TAG_BYTES = 48
_LENGTH_PREFIX_BYTES = 4
_HASH = SHA384()

Field = bytes | str | int


class RoleKeys(NamedTuple):
    """The outputs that belong to one role, the initiator or the responder."""

    key: Secret  # the traffic key under which this role sends
    tag: bytes  # the confirmation tag with which this role proves that it has derived the keys


class Keys(NamedTuple):
    """All outputs of one exchange."""

    initiator: RoleKeys
    responder: RoleKeys


def encode(fields: Iterable[Field]) -> bytes:
    """Concatenates fields, each preceded by its length, so that the boundaries between them are unambiguous.

    Numbers are encoded as decimal text.
    """
    parts = []
    for field in fields:
        raw = field if isinstance(field, bytes) else str(field).encode()
        parts.append(len(raw).to_bytes(_LENGTH_PREFIX_BYTES, "big") + raw)
    return b"".join(parts)


@functools.cache
def _encode_label(label: str) -> bytes:
    return encode([VERSION_LABEL, label])


def derive(
    shared_secret: Secret,
    channel_binding: Secret,
    initiator: str,
    responder: str,
    slice_id: str,
    transcript_fields: Iterable[Field],
    psk: Secret | None = None,
) -> Keys:
    """Derives the keys and tags with HKDF-SHA-384.

    `shared_secret` is the ML-KEM secret followed by the ECDH secret. `channel_binding` ties the keys to the
    authenticated channel. The nodes' names, the slice id and the transcript tie them to one tunnel and one exchange.
    """
    transcript = hashlib.sha384(encode(transcript_fields)).digest()
    # Plain concatenation is unambiguous here. The proposal, which is in the transcript, fixes the length of the
    # shared secret and says whether a pre-shared key follows it.
    key_material = Secret(shared_secret.reveal() + psk.reveal()) if psk else shared_secret
    context = encode([initiator, responder, slice_id, transcript])
    pseudorandom_key = Secret(HKDF.extract(_HASH, channel_binding.reveal(), key_material.reveal()))

    def output(label: str, length: int) -> bytes:
        return HKDFExpand(_HASH, length, info=_encode_label(label) + context).derive(pseudorandom_key.reveal())

    return Keys(
        initiator=RoleKeys(
            key=Secret(output("initiator key", TRAFFIC_KEY_BYTES)),
            tag=output("initiator tag", TAG_BYTES),
        ),
        responder=RoleKeys(
            key=Secret(output("responder key", TRAFFIC_KEY_BYTES)),
            tag=output("responder tag", TAG_BYTES),
        ),
    )
