"""Reads and changes the settings of network interfaces through netlink. `links.py` keeps the list of interfaces."""

import errno
import struct
import sys
from typing import NamedTuple

from pqslice.dpu.host.rtnetlink import NLM_F_DUMP, Rtnetlink, pack_attribute, text_of, unpack_attributes

# From linux/if.h, linux/rtnetlink.h and linux/if_link.h.
IFF_UP = 0x1
IFF_PROMISC = 0x100
IFF_LOWER_UP = 0x10000
_RTM_GETLINK = 18
_RTM_SETLINK = 19
_IFLA_ADDRESS = 1
_IFLA_IFNAME = 3
_IFLA_MTU = 4
_IFLA_LINK = 5
_IFLA_MASTER = 10
_IFLA_LINKINFO = 18
_IFLA_PHYS_SWITCH_ID = 36
_IFLA_LINK_NETNSID = 37
_IFLA_PHYS_PORT_NAME = 38
_IFLA_PARENT_DEV_NAME = 56
_IFLA_INFO_KIND = 1

_LINK_HEADER = struct.Struct("4xiII")  # the index, the flags, and which flags are to change


class LinkMessage(NamedTuple):
    """What the kernel says about one interface. `Link` explains the fields."""

    name: str
    ifindex: int
    flags: int
    mtu: int
    mac: str
    master_index: int  # 0 if there is no master
    switch_id: str
    port_name: str
    pci_address: str
    kind: str
    peer: int | None


def get(netlink: Rtnetlink, index: int) -> LinkMessage | None:
    """Returns None if the interface has gone."""
    try:
        (reply,) = netlink.request(_RTM_GETLINK, _LINK_HEADER.pack(index, 0, 0))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return None
    return _parse(reply)


def dump(netlink: Rtnetlink) -> list[LinkMessage]:
    return [_parse(reply) for reply in netlink.request(_RTM_GETLINK, _LINK_HEADER.pack(0, 0, 0), NLM_F_DUMP)]


def set_flag(netlink: Rtnetlink, index: int, flag: int, *, is_on: bool) -> None:
    netlink.request(_RTM_SETLINK, _LINK_HEADER.pack(index, flag if is_on else 0, flag))


def set_mtu(netlink: Rtnetlink, index: int, mtu: int) -> None:
    netlink.request(_RTM_SETLINK, _LINK_HEADER.pack(index, 0, 0) + pack_attribute(_IFLA_MTU, struct.pack("I", mtu)))


def _parse(body: bytes) -> LinkMessage:
    index, flags, _ = _LINK_HEADER.unpack_from(body)
    values = unpack_attributes(body[_LINK_HEADER.size :])

    def number(kind: int) -> int:
        return int.from_bytes(values.get(kind, b""), sys.byteorder)

    has_peer_in_this_namespace = _IFLA_LINK in values and _IFLA_LINK_NETNSID not in values
    return LinkMessage(
        name=text_of(values[_IFLA_IFNAME]),
        ifindex=index,
        flags=flags,
        mtu=number(_IFLA_MTU),
        mac=values.get(_IFLA_ADDRESS, b"").hex(":"),
        master_index=number(_IFLA_MASTER),
        switch_id=values.get(_IFLA_PHYS_SWITCH_ID, b"").hex(":"),
        port_name=text_of(values.get(_IFLA_PHYS_PORT_NAME, b"")),
        pci_address=text_of(values.get(_IFLA_PARENT_DEV_NAME, b"")),
        kind=text_of(unpack_attributes(values.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND, b"")),
        peer=number(_IFLA_LINK) if has_peer_in_this_namespace else None,
    )
