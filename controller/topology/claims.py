"""What slices take from each other: ports, room on nodes, and bandwidth on links.

It is a running total, so that a change is checked against it and not against every other slice.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pqslice.common.errors import Clash, Problem
from pqslice.controller.topology.model import AUTO, MOST_TUNNELS, Node, Slice
from pqslice.controller.topology.underlay import Hop

Port = tuple[str, str]  # a node, and its port


@dataclass
class Claims:
    owners: dict[tuple[Port, int | None], tuple[str, str]] = field(default_factory=dict)  # by VLAN: slice, endpoint
    users: Counter[Port] = field(default_factory=Counter)
    tunnels: Counter[str] = field(default_factory=Counter)  # by node
    addresses: Counter[str] = field(default_factory=Counter)
    booked: Counter[Hop] = field(default_factory=Counter)

    def copy(self) -> "Claims":
        return Claims(*(table.copy() for table in vars(self).values()))

    def take(self, name: str, entry: Slice, nodes: Mapping[str, Node]) -> list[Problem]:
        """All but the bandwidth, which `admission` books."""
        return [*self._take_ports(name, entry), *self._take_room(name, entry, nodes)]

    def release(self, entry: Slice, booking: Counter[Hop]) -> None:
        for endpoint in entry.endpoints.values():
            if self.owners.pop(((endpoint.node, endpoint.port), endpoint.vlan), None):
                self.users[endpoint.node, endpoint.port] -= 1
        self.tunnels.subtract(tunnels := _tunnels_by_node(entry))
        self.addresses.subtract(tunnels.keys())
        self.booked.subtract(booking)

    def _take_ports(self, name: str, entry: Slice) -> Iterator[Problem]:
        for key, endpoint in entry.endpoints.items():
            if endpoint.port == AUTO:
                continue
            port = endpoint.node, endpoint.port
            other = self.owners.get((port, endpoint.vlan)) or self.owners.get((port, None))
            if not other and not endpoint.vlan and self.users[port]:
                other = next(owner for (each, _), owner in self.owners.items() if each == port)
            if other:
                taken = f"{endpoint.port} on {endpoint.node} is taken"
                cure = "use another port, or give each its own `vlan`"
                path = ("slices", name, "endpoints", key, "port")
                yield Clash(path, f"{taken} by {'/'.join(other)}; {cure}", discreet=f"{taken}; {cure}")
            else:
                self.owners[port, endpoint.vlan] = name, key
                self.users[port] += 1

    def _take_room(self, name: str, entry: Slice, nodes: Mapping[str, Node]) -> Iterator[Problem]:
        for member, count in _tunnels_by_node(entry).items():
            self.tunnels[member] += count
            self.addresses[member] += 1
            if self.tunnels[member] - count <= MOST_TUNNELS < self.tunnels[member]:
                yield Clash(("slices", name), f"takes {member} over the limit of {MOST_TUNNELS:,} tunnels a node")
            pool = member in nodes and nodes[member].tunnel_pool
            if pool and self.addresses[member] == len(usable_addresses(pool.num_addresses)) + 1:
                yield Clash(("slices", name), f"the `tunnel_pool` of {member} has no address left; widen it")


def _tunnels_by_node(entry: Slice) -> dict[str, int]:
    members = entry.members
    is_hub = entry.connectivity == "hub"
    return {each: 1 if is_hub and each != entry.hub else len(members) - 1 for each in members if len(members) > 1}


def usable_addresses(size: int) -> range:
    """As offsets into a pool. The first and last are left out, because some routers will not forward them."""
    return range(size) if size <= 2 else range(1, min(size - 1, 1 << 24))
