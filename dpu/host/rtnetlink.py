"""Sends requests to the kernel's routing netlink socket, and packs and unpacks their attributes.

This is for the few requests that a new port waits for. pyroute2 takes a millisecond for each, and `tc` takes ten.
The kernel answers while a request is being sent, so nothing here waits.
"""

import os
import socket
import struct
from collections.abc import Iterator

# From linux/netlink.h.
NLM_F_DUMP = 0x300
NLM_F_EXCL = 0x200
NLM_F_CREATE = 0x400
_NLM_F_REQUEST = 0x1
_NLM_F_ACK = 0x4
_NLM_F_DUMP_INTR = 0x10
_NLMSG_ERROR = 2
_NLMSG_DONE = 3
_NLMSGERR_ATTR_MSG = 1
_NLA_TYPE_MASK = 0x3FFF
_SOL_NETLINK = 270
_NETLINK_CAP_ACK = 10
_NETLINK_EXT_ACK = 11

_HEADER = struct.Struct("IHH8x")  # a message's length, type and flags
_ERROR = struct.Struct("i16x")  # a negative errno, and the header of the request
_ATTRIBUTE_HEADER = struct.Struct("HH")  # length and type
_ALIGNMENT = 4
_MAX_DATAGRAM_BYTES = 64 << 10


class DumpInterrupted(Exception):
    """What was being listed changed meanwhile, so the list may be wrong."""


class Rtnetlink:
    """A socket in the network namespace of the thread that creates it."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        # An error then has the kernel's explanation in place of a copy of the request.
        self._socket.setsockopt(_SOL_NETLINK, _NETLINK_CAP_ACK, 1)
        self._socket.setsockopt(_SOL_NETLINK, _NETLINK_EXT_ACK, 1)

    def close(self) -> None:
        self._socket.close()

    def request(self, kind: int, body: bytes, flags: int = 0) -> list[bytes]:
        """Returns the bodies of the replies, or raises `OSError` with the kernel's explanation."""
        self._socket.send(_HEADER.pack(_HEADER.size + len(body), kind, _NLM_F_REQUEST | _NLM_F_ACK | flags) + body)
        replies = []
        was_interrupted = False
        while True:
            for reply_kind, reply_flags, reply in _split_messages(self._socket.recv(_MAX_DATAGRAM_BYTES)):
                was_interrupted |= bool(reply_flags & _NLM_F_DUMP_INTR)
                if reply_kind not in (_NLMSG_ERROR, _NLMSG_DONE):
                    replies.append(reply)
                    continue
                _raise_if_failed(reply_kind, reply)
                if was_interrupted:
                    raise DumpInterrupted
                return replies


def _split_messages(datagram: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yields each message's type, flags and body."""
    offset = 0
    while offset < len(datagram):
        length, kind, flags = _HEADER.unpack_from(datagram, offset)
        yield kind, flags, datagram[offset + _HEADER.size : offset + length]
        offset += _aligned(length)


def _raise_if_failed(kind: int, body: bytes) -> None:
    """Both kinds of a last message start with a negative errno, or with 0."""
    (negative_errno,) = struct.unpack_from("i", body)
    if negative_errno:
        details = unpack_attributes(body[_ERROR.size :]) if kind == _NLMSG_ERROR else {}
        explanation = text_of(details.get(_NLMSGERR_ATTR_MSG, b""))
        raise OSError(-negative_errno, explanation or os.strerror(-negative_errno))


def pack_attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE_HEADER.pack(_ATTRIBUTE_HEADER.size + len(value), kind) + value.ljust(_aligned(len(value)), b"\0")


def unpack_attributes(packed: bytes) -> dict[int, bytes]:
    """Returns the values by type."""
    values = {}
    offset = 0
    while offset < len(packed):
        length, kind = _ATTRIBUTE_HEADER.unpack_from(packed, offset)
        values[kind & _NLA_TYPE_MASK] = packed[offset + _ATTRIBUTE_HEADER.size : offset + length]
        offset += _aligned(length)
    return values


def text_of(value: bytes) -> str:
    return os.fsdecode(value.rstrip(b"\0"))


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT
