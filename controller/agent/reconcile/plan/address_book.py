"""Decides for which of a slice's addresses the node answers ARP and neighbour discovery. No I/O.

An answer from the node is right only if the address cannot be anywhere but behind its endpoint's MAC address. In a
slice with a `subnet`, an address belongs to its endpoint unless an `allow` names it or a part of the subnet around it.
A slice without one promises less, so there an address is left to the guests if any other endpoint may send from it.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network

from pqslice.common.incremental import with_changes
from pqslice.controller.model.topology import Endpoint
from pqslice.controller.protocol.intent import RemoteEndpoint
from pqslice.dpu.backend import Address, Network
from pqslice.ovs.pipeline.layout import Neighbour
from pqslice.ovs.pipeline.matches import LINK_LOCAL

AnyEndpoint = Endpoint | RemoteEndpoint

_ALL_ADDRESSES: frozenset[Network] = frozenset([IPv4Network("0.0.0.0/0"), IPv6Network("::/0")])
_LINK_LOCAL = IPv6Network(LINK_LOCAL)


@dataclass(frozen=True, slots=True)
class AddressBook:
    """The addresses of those of a slice's endpoints that the node can reach, whether they are local or on a peer."""

    subnets: tuple[Network, ...] = ()
    # Each address has one MAC address for each endpoint that declares it. An endpoint that is moving counts twice.
    declared: Mapping[Address, tuple[str, ...]] = field(default_factory=dict)
    allowed: Mapping[Network, int] = field(default_factory=dict)  # how many endpoints have each prefix in `allow`
    unchecked_count: int = 0  # how many endpoints may send from any address

    # These follow from the fields above.
    neighbours: Mapping[Address, str] = field(default_factory=dict)  # the addresses that have only one MAC address
    movable: frozenset[Network] = frozenset()  # the allowed prefixes within which an endpoint may take an address over
    has_own_router: bool = False  # whether an endpoint's `allow` marks it as a sender of router advertisements

    @property
    def shared_prefixes(self) -> frozenset[Network]:
        """The addresses for which the node must not answer, even if they are in `neighbours`."""
        if not self.neighbours:
            return frozenset()
        return _ALL_ADDRESSES if self.unchecked_count and not self.subnets else self.movable

    def updated(
        self, subnets: tuple[Network, ...], *, removed: Sequence[AnyEndpoint], added: Sequence[AnyEndpoint]
    ) -> "AddressBook":
        """Returns the book after these endpoints have gone and come. An endpoint that has changed does both."""
        if subnets == self.subnets and not removed and not added:
            return self
        declared = self._changed_declarations(removed, added)
        neighbours = {address: macs[0] if macs and len(set(macs)) == 1 else None for address, macs in declared.items()}
        allowed = with_changes(self.allowed, self._changed_allowances(removed, added))
        unchecked_change = sum(map(_is_unchecked, added)) - sum(map(_is_unchecked, removed))

        movable = self.movable
        has_own_router = self.has_own_router
        if allowed is not self.allowed or subnets != self.subnets:
            movable = frozenset(prefix for prefix in allowed if not _is_for_routing(prefix, subnets))
            has_own_router = any(prefix.version == 6 and prefix.overlaps(_LINK_LOCAL) for prefix in allowed)
        return AddressBook(
            subnets=subnets,
            declared=with_changes(self.declared, declared),
            allowed=allowed,
            unchecked_count=self.unchecked_count + unchecked_change,
            neighbours=with_changes(self.neighbours, neighbours),
            movable=movable,
            has_own_router=has_own_router,
        )

    def _changed_declarations(
        self, removed: Sequence[AnyEndpoint], added: Sequence[AnyEndpoint]
    ) -> dict[Address, tuple[str, ...] | None]:
        changed: dict[Address, list[str]] = {}
        for endpoint in removed:
            for address, mac in _neighbours_of(endpoint):
                changed.setdefault(address, list(self.declared[address])).remove(mac)
        for endpoint in added:
            for address, mac in _neighbours_of(endpoint):
                changed.setdefault(address, list(self.declared.get(address, ()))).append(mac)
        return {address: tuple(sorted(macs)) or None for address, macs in changed.items()}

    def _changed_allowances(
        self, removed: Sequence[AnyEndpoint], added: Sequence[AnyEndpoint]
    ) -> dict[Network, int | None]:
        changes: Counter[Network] = Counter()
        for endpoint in removed:
            changes.subtract(_allowed_prefixes(endpoint))
        for endpoint in added:
            changes.update(_allowed_prefixes(endpoint))
        return {prefix: self.allowed.get(prefix, 0) + change or None for prefix, change in changes.items() if change}


def _neighbours_of(endpoint: AnyEndpoint) -> list[Neighbour]:
    """Returns an endpoint's addresses, unless it may use them with more than one MAC address."""
    has_other_macs = any(isinstance(source, str) for source in endpoint.allow or ())
    if not endpoint.mac or has_other_macs or _is_unchecked(endpoint):
        return []
    return [Neighbour(interface.ip, endpoint.mac) for interface in endpoint.ip or ()]


def _allowed_prefixes(endpoint: AnyEndpoint) -> list[Network]:
    return [source for source in endpoint.allow or () if not isinstance(source, str)]


def _is_unchecked(endpoint: AnyEndpoint) -> bool:
    if isinstance(endpoint, Endpoint) and not endpoint.port_security:
        return True
    return not endpoint.ip and not _allowed_prefixes(endpoint)


def _is_for_routing(prefix: Network, subnets: Collection[Network]) -> bool:
    """Whether a prefix is wider than a subnet, like 0.0.0.0/0. A router needs that for the packets that it forwards."""
    return any(prefix.prefixlen < subnet.prefixlen and subnet.network_address in prefix for subnet in subnets)
