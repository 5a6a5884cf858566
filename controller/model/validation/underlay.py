"""The physical network as a graph: which links a tunnel may cross, and the MTU that is left for a tenant."""

from collections import defaultdict
from collections.abc import Iterable

from pqslice.common.incremental import changed_keys
from pqslice.controller.model.topology import Fabric, Link, Shape, Slice

# The bytes outside the ciphertext: UDP, ESP's header with its IV, and the ICV. UDP is always counted, so that a slice's
# MTU does not change with a node's backend.
_OVERHEAD_OUTSIDE_CIPHERTEXT = 8 + 16 + 16
# The bytes inside the ciphertext: ESP's trailer, UDP, VXLAN, Ethernet, and one VLAN tag of the tenant's own.
_OVERHEAD_INSIDE_CIPHERTEXT = 2 + 8 + 8 + 14 + 4
_ESP_ALIGNMENT = 4  # ESP pads the ciphertext to a multiple of this
_IP_HEADER_BYTES = {4: 20, 6: 40}  # by IP version
_MAX_TENANT_MTU = 65000
_MAX_CACHED_SHAPES = 1024

Hop = tuple[str, str]  # one direction of a link: the sender and the receiver


def tenant_mtu(path_mtu: int, ip_version: int) -> int:
    """The largest MTU inside a slice whose tunnels cross an underlay path with this MTU and IP version."""
    room = path_mtu - _IP_HEADER_BYTES[ip_version] - _OVERHEAD_OUTSIDE_CIPHERTEXT
    ciphertext_bytes = room - room % _ESP_ALIGNMENT
    return min(_MAX_TENANT_MTU, ciphertext_bytes - _OVERHEAD_INSIDE_CIPHERTEXT)


class Underlay:
    """The topology's nodes, switches and links as a graph, in which only the switches forward.

    The underlay may use any shortest path between two nodes, so every shortest path counts.
    """

    def __init__(self, fabric: Fabric) -> None:
        self.links: dict[Hop, Link] = {}  # each link appears under both of its directions
        for link in fabric.links:
            one, other = link.between
            self.links[one, other] = link
            self.links[other, one] = link
        self._switches = set(fabric.switches)
        self._links_by_end: dict[str, list[Link]] = defaultdict(list)
        self._adjacent_switches: dict[str, list[str]] = defaultdict(list)
        for (sender, receiver), link in self.links.items():
            self._links_by_end[sender].append(link)
            if receiver in self._switches:
                self._adjacent_switches[sender].append(receiver)
        self._distances_by_source: dict[str, dict[str, int]] = {}
        self._smallest_mtu_links: dict[Shape, Link | None] = {}  # a cache

    def links_of(self, node: str) -> list[Link]:
        return self._links_by_end.get(node, [])

    def nodes_with_other_paths(self, earlier: "Underlay") -> set[str] | None:
        """The nodes whose links differ from those in `earlier`. None if paths between other nodes may differ too."""
        if self._switches != earlier._switches:
            return None
        nodes: set[str] = set()
        for hop in changed_keys(earlier.links, self.links):
            if self._switches.issuperset(hop):
                return None
            nodes.update(end for end in hop if end not in self._switches)
        return nodes

    def _distances(self, source: str) -> dict[str, int]:
        """The number of links from `source` to each switch that it reaches. The many nodes are left out."""
        if source not in self._distances_by_source:
            distances = {source: 0}
            queue = [source]
            for sender in queue:  # breadth first; the queue grows during the loop
                for switch in self._adjacent_switches.get(sender, ()):
                    if switch not in distances:
                        distances[switch] = distances[sender] + 1
                        queue.append(switch)
            self._distances_by_source[source] = distances
        return self._distances_by_source[source]

    def previous_hops(self, source: str, receiver: str) -> list[str]:
        """The neighbours of a node or switch through which the shortest paths from `source` arrive."""
        if receiver == source:
            return []
        if (source, receiver) in self.links:
            return [source]
        distances = self._distances(source)
        reached = [switch for switch in self._adjacent_switches.get(receiver, ()) if switch in distances]
        shortest = min((distances[switch] for switch in reached), default=None)
        return [switch for switch in reached if distances[switch] == shortest]

    def has_path(self, source: str, peer: str) -> bool:
        """Whether `source` can reach `peer`. If the topology declares no links, every node reaches every other."""
        return not self.links or source == peer or bool(self.previous_hops(source, peer))

    def hops(self, source: str, peers: Iterable[str]) -> set[Hop]:
        """Each link, with its direction, that traffic from `source` to any of the peers may cross."""
        if not self.links:
            return set()
        hops = set[Hop]()
        # Walk back from the peers toward the source, one step in each round.
        receivers = set(peers)
        while receivers:
            new_hops = set[Hop]()
            for receiver in receivers:
                new_hops.update((sender, receiver) for sender in self.previous_hops(source, receiver))
            new_hops -= hops
            hops |= new_hops
            receivers = {sender for sender, _ in new_hops}
        return hops

    def link_with_smallest_mtu(self, slice_: Slice) -> Link | None:
        """Among the links that the slice's tunnels may cross, the one with the smallest MTU. None if there are none."""
        shape = slice_.shape
        if shape not in self._smallest_mtu_links:
            if len(self._smallest_mtu_links) >= _MAX_CACHED_SHAPES:
                self._smallest_mtu_links.clear()
            self._smallest_mtu_links[shape] = self._find_link_with_smallest_mtu(slice_)
        return self._smallest_mtu_links[shape]

    def _find_link_with_smallest_mtu(self, slice_: Slice) -> Link | None:
        members = slice_.members
        hops = set[Hop]()
        for node in members:
            hops |= self.hops(node, slice_.peers(node, members))
        links = [self.links[hop] for hop in sorted(hops)]
        return min(links, key=lambda link: link.mtu, default=None)
