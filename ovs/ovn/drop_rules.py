"""The matches of our ACLs and router policies, by which OVN itself keeps a slice's frames from a way out. Pure.

Each names what is allowed and drops the rest, so a new chassis or route is closed before anyone has seen it. They only
ever drop, and so never let pass what an operator's own rules would stop.
"""

import functools
import json
from collections.abc import Collection, Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network, summarize_address_range

EVERYTHING = "1"

Address = IPv4Address | IPv6Address
# No router forwards these, and a host uses them before it has an address.
_UNROUTED = [ip_network(prefix) for prefix in ("0.0.0.0/8", "::/16", "fe80::/10")]
_MAC_BITS, _BROADCAST = 48, "ff:ff:ff:ff:ff:ff"


def off_these_chassis(marker_ports: Iterable[str]) -> str:
    """Each marker is a logical port that only one chassis can claim."""
    return " && ".join(f"!is_chassis_resident({json.dumps(port)})" for port in sorted(marker_ports)) or EVERYTHING


@functools.lru_cache(maxsize=4096)
def with_strangers(macs: frozenset[str], addresses: frozenset[Address]) -> tuple[str, ...]:
    """IP to or from something that has neither one of these MACs nor one of these addresses, as a new router would.

    The way back matters too, because OVN lets a reply pass whatever the ACLs say.
    """
    other_macs, matches = _other_macs(macs), []
    for version in (4, 6):
        other_addresses = _other_addresses(addresses, version)
        matches.append(f"!eth.mcast && eth.dst == {other_macs} && ip{version}.dst == {other_addresses}")
        matches.append(f"eth.src == {other_macs} && ip{version}.src == {other_addresses}")
    return tuple(matches)


def leaving_by_another_port(macs: Collection[str], closed_ports: Collection[str]) -> str:
    """For a router. OVN cannot test a port for inequality, but a routed packet has its port's MAC as its source."""
    ways = [f"eth.src == {_other_macs(macs)}"]
    if closed_ports:  # one may share its MAC with an open port
        ways.append(f"outport == {_set(map(json.dumps, sorted(closed_ports)))}")
    return f"!eth.mcast && ({' || '.join(ways)})"


def _other_macs(macs: Collection[str]) -> str:
    numbers = [int(mac.replace(":", ""), 16) for mac in macs or [_BROADCAST]]  # OVN takes no empty mask
    masked = []
    for first, last in _gaps([(number, number) for number in numbers], _MAC_BITS):
        for block in summarize_address_range(IPv6Address(first), IPv6Address(last)):
            masked.append(f"{block.network_address.packed[-6:].hex(':')}/{block.netmask.packed[-6:].hex(':')}")
    return _set(masked)


def _other_addresses(addresses: Collection[Address], version: int) -> str:
    """Spelled out as prefixes, since OVN takes very long to negate a set."""
    unspecified = ip_address("0.0.0.0" if version == 4 else "::")
    known = [(int(address), int(address)) for address in addresses if address.version == version]
    known += [(int(prefix[0]), int(prefix[-1])) for prefix in _UNROUTED if prefix.version == version]
    gaps = _gaps(known, unspecified.max_prefixlen)
    return _set(
        block for first, last in gaps for block in summarize_address_range(unspecified + first, unspecified + last)
    )


def _gaps(ranges: list[tuple[int, int]], bits: int) -> Iterator[tuple[int, int]]:
    """All numbers of that width outside the ranges. Both ends of a range are in it."""
    start = 0
    for first, last in [*sorted(ranges), (1 << bits, 1 << bits)]:
        if start < first:
            yield start, first - 1
        start = max(start, last + 1)


def _set(members: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, members)) + "}"
