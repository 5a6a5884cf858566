"""Standing nftables rules that drop a slice's frames if OVN puts them into Geneve.

They match bytes at fixed places, which OVN's packets have: no IP options, and one Geneve option with the logical ports.
"""

from collections.abc import Collection, Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

GENEVE_PORT = 6081
TABLES = ("inet pqslice-ovn", "netdev pqslice-ovn")
# In bytes from the start of the UDP header.
_VNI, _INGRESS_PORT, _FRAME = 12, 20, 24
_SOURCE_AT = {4: (0x0800, 14 + 12, 32), 6: (0x86DD, 14 + 8, 128)}  # the EtherType, the place in the frame, the bits

Key = Annotated[int, Field(ge=0, lt=1 << 24)]


class Fence(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    datapaths: list[Key] = []  # the slices' switches, and the routers that they reach
    router_ports: list[tuple[Key, Key]] = []  # by which they would enter other switches
    # For a route that was made a moment ago: the slices' own addresses, unless another switch may use them too.
    sources: list[IPv4Address | IPv6Address] = []
    overlapping: list[Key] = []

    def joined_with(self, other: "Fence") -> "Fence":
        return Fence(
            **{key: [*dict.fromkeys([*getattr(other, key), *getattr(self, key)])] for key in Fence.model_fields}
        )


def chains(fence: Fence, ports: Collection[int], devices: Collection[str]) -> list[str]:
    """The kernel's tunnels pass the output hook. The userspace datapath's pass only its `devices`' egress."""
    lines = _chain(TABLES[0], "output", [f"udp dport {_set(ports)} {rule}" for rule in _rules(fence, "th", 0)])
    if devices:
        names = _set(f'"{name}"' for name in sorted(devices))
        rules = [f"{head} {rule}" for head, udp in _framings(ports) for rule in _rules(fence, "ll", udp)]
        lines += _chain(TABLES[1], f"egress devices = {names}", rules)
    return lines


def _chain(table: str, hook: str, rules: list[str]) -> list[str]:
    head = f"add chain {table} fence {{ type filter hook {hook} priority -500; }}"
    return [head, *(f"add rule {table} fence {rule} counter drop" for rule in rules)]


def _framings(ports: Collection[int]) -> Iterator[tuple[str, int]]:
    """What a Geneve packet starts with on an Ethernet, tagged or not, and where its UDP header is."""
    for ip, tag in [(14, ""), (18, "@ll,96,16 0x8100 ")]:
        for kind, protocol, length in [(0x0800, 9, 20), (0x86DD, 6, 40)]:
            is_udp = f"{tag}@ll,{8 * (ip - 2)},16 {kind} @ll,{8 * (ip + protocol)},8 17"
            yield f"{is_udp} @ll,{8 * (ip + length + 2)},16 {_set(ports)}", ip + length


def _rules(fence: Fence, base: str, udp: int) -> Iterator[str]:
    def field(at: int, bits: int) -> str:
        return f"@{base},{8 * (udp + at)},{bits}"

    if fence.datapaths:
        yield f"{field(_VNI, 24)} {_set(fence.datapaths)}"
    if fence.router_ports:
        yield f"{field(_VNI, 24)} . {field(_INGRESS_PORT, 16)} {_set(f'{a} . {b}' for a, b in fence.router_ports)}"
    elsewhere = f"{field(_VNI, 24)} != {_set(fence.overlapping)} " if fence.overlapping else ""
    for version, (kind, at, bits) in _SOURCE_AT.items():
        if sources := [f"{int(each):#x}" for each in fence.sources if each.version == version]:
            yield f"{elsewhere}{field(_FRAME + 12, 16)} {kind} {field(_FRAME + at, bits)} {_set(sources)}"


def _set(members: Iterable[object]) -> str:
    return "{ " + ", ".join(map(str, members)) + " }"
