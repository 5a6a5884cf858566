"""Encodes the entries of the classifier's maps. No I/O.

The map names and the layouts must match `bpf/maps.h`. A member is an endpoint, an edge client or a tunnel, and has the
same ID here as in the OpenFlow pipeline.
"""

import enum
import struct
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

NEVER = (1 << 64) - 1  # as an expiry time
BPF_F_INGRESS = 1  # a flag for `bpf_redirect`: the device receives the frame instead of sending it

# The maps that `classifier.py` treats specially.
MEMBERS_MAP = "places"
DEVICES_MAP = "devices"
COUNTERS_MAP = "counters"
DECLARED_MAP = "declared"
LEARNED_MAP = "learned"

_VLAN_VID_MASK = 0xFFF
_PREFIX_KEY_FIXED_BITS = 96  # the fields before the address in a key of the `prefixes` map, which must match exactly
_PRESENT = b"\1"  # the value in a map that is only a set of keys
_U32 = struct.Struct("=I")


class MemberFlag(enum.IntFlag):
    """The properties of a member."""

    IS_TUNNEL = 1 << 0
    IS_HOST = 1 << 1  # it is the node's own IP stack, behind an internal port
    FORWARDS = 1 << 2  # frames from it and to it may skip OVS
    CHECKS_MACS = 1 << 3  # it may send only from the MAC addresses in `source_macs`
    CHECKS_ADDRESSES = 1 << 4  # it may send only from its `AS_SOURCE` prefixes
    OVS_KEEPS_SEGMENTS = 1 << 5  # OVS would keep the size of a full-sized TCP segment, whichever port it sent it to


class PrefixUse(enum.IntEnum):
    """What an entry in the `prefixes` map allows."""

    AS_SOURCE = 0  # the member may send from the prefix
    TO_HOST_FROM = 1  # the node's own stack may receive packets from the prefix
    TO_HOST_AT = 2  # the node's own stack may receive packets for the prefix


class Key(NamedTuple):
    """A key, with the name of the map that it belongs in."""

    map: str
    packed: bytes


Entry = tuple[Key, bytes]  # a key and its value


class Member(NamedTuple):
    """A member of a slice, as the classifier knows it."""

    id: int
    vni: int
    ifindex: int  # of the device that its frames arrive and leave on
    tci: int  # its VLAN tag (priority and ID) on that device, or 0
    mtu: int
    flags: MemberFlag
    limit_class: int = 0  # the slice's class in the limiter, or 0 if the slice has no bandwidth limit
    expires: int = NEVER  # when a tunnel's keys expire, in nanoseconds on the monotonic clock

    def entries(self) -> list[Entry]:
        """The two entries that find the member: by its ID, and by the device and VLAN that a frame arrives on."""
        value = struct.pack(
            "=IIIHHIIQ", self.id, self.vni, self.ifindex, self.tci, self.mtu, self.flags, self.limit_class, self.expires
        )
        by_id = Key(MEMBERS_MAP, _U32.pack(self.id))
        by_ingress = Key("entrances", struct.pack("=II", self.ifindex, self.tci & _VLAN_VID_MASK))
        return [(by_id, value), (by_ingress, value)]


class Counters(NamedTuple):
    """The classifier's counters for one member."""

    too_big: int = 0  # packets that exceeded the slice's MTU
    mss_clamped: int = 0  # TCP SYNs whose maximum segment size was lowered

    @classmethod
    def unpack(cls, packed: bytes) -> "Counters":
        return cls(*struct.unpack("=QQ", packed))


def unpack_u32(packed: bytes) -> int:
    return int(_U32.unpack(packed)[0])


def _pack_mac_in_slice(vni: int, mac: str) -> bytes:
    return struct.pack("=I6sxx", vni, bytes.fromhex(mac.replace(":", "")))


def declared_mac(vni: int, mac: str, member_id: int) -> Entry:
    """The entry that maps a declared MAC address to the member that has it."""
    return Key(DECLARED_MAP, _pack_mac_in_slice(vni, mac)), _U32.pack(member_id)


def learned_mac(vni: int, mac: str, member_id: int, at: int) -> Entry:
    """The entry for a MAC address that OVS learned at the time `at`, in nanoseconds on the monotonic clock."""
    period = 0  # so far the address has not counted against its slice's limit on learning
    return Key(LEARNED_MAP, _pack_mac_in_slice(vni, mac)), struct.pack("=IIQ", member_id, period, at)


def source_mac(vni: int, member_id: int, mac: str) -> Entry:
    """The entry that allows a member to send from a MAC address."""
    return Key("source_macs", _U32.pack(member_id) + _pack_mac_in_slice(vni, mac)), _PRESENT


def prefix(vni: int, member_id: int, use: PrefixUse, network: IPv4Network | IPv6Network) -> Entry:
    """The entry that allows a member one use of an IP prefix."""
    matched_bits = _PREFIX_KEY_FIXED_BITS + network.prefixlen
    address = network.network_address.packed
    packed = struct.pack("=IIIHH16s", matched_bits, vni, member_id, use, network.version, address)
    return Key("prefixes", packed), _PRESENT


def device(ifindex: int) -> Entry:
    """The entry that allows the classifier to send to a device. The kernel removes it when the device is deleted."""
    return Key(DEVICES_MAP, _U32.pack(ifindex)), _U32.pack(ifindex)


def way_to_ovs(origin: int, ifindex: int, redirect_flags: int = 0, overflow: int = 0) -> Entry:
    """The entry that says how a frame from the device `origin` is handed to OVS: by a redirect to `ifindex`.

    A trunk also has the device `overflow`, which is a second way to OVS for slices that send OVS many frames.
    """
    return Key("ways_to_ovs", _U32.pack(origin)), struct.pack("=III", ifindex, redirect_flags, overflow)


def shadowed_port(shadow: int, port: int) -> Entry:
    """The entry that maps a shadow port to the tenant's port that it represents. Both are interface indexes."""
    return Key("shadowed_ports", _U32.pack(shadow)), _U32.pack(port)


def node_settings(whole: int, cut: int, limiter: int, has_kernel_datapath: bool) -> Entry:
    """The one entry with the node's settings. The first three are the interface indexes of the classifier's veths.

    - `whole` passes large frames that the engine can segment, and makes the kernel segment all others.
    - `cut` makes the kernel segment and checksum every frame.
    - `limiter` has a queue for each slice with a bandwidth limit.
    """
    return Key("node", _U32.pack(0)), struct.pack("=IIII", whole, cut, limiter, has_kernel_datapath)
