"""From a topology to the namespaces, veth pairs, addresses and routes that stand for it. Pure."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from ipaddress import ip_address

import networkx

from pqslice.controller.protocol import Record
from pqslice.controller.topology.model import Link, Node, Topology

# Link-local, so that they cannot meet a topology's addresses.
SERVER_ADDRESS, FURTHER_SERVERS = ip_address("169.254.128.1"), ip_address("169.254.255.0")
MANAGEMENT_PREFIX, MANAGEMENT_PORT = 17, "pqs-mgmt"
_ROUTERS = {4: ip_address("169.254.0.0"), 6: ip_address("fe80::1:0")}
OVN_ADDRESS, OVERLAY_PORT = ip_address("169.254.255.254"), "overlay0"
OUTSIDE_PORT = "eth0"
OPEN_NETWORK_MTU, VM_MTU = 9000, 1400
# A faster link is left unshaped, since the machine could not fill it.
FASTEST_SHAPED = 2 * 10**9

# Places are nodes, switches, SLICE+ENDPOINT, and the lab's own, which start with @.
SERVER, NETWORK, HOSTS, OVN, OVERLAY = "@server", "@network", "@hosts", "@ovn", "@overlay"


class End(Record):
    place: str
    interface: str
    bridge: bool = False  # whether it joins its namespace's bridge


class Cable(Record):
    ends: tuple[End, End]
    mtu: int | None = None  # None leaves it to the controller and the tenant
    is_underlay: bool = False
    rate: int | None = None  # at which the first end may send
    mac: str | None = None  # of the second end


class Setting(Record):
    """`ip KIND replace TEXT`, in a place."""

    place: str
    kind: str
    text: str


class Tenant(Record):
    place: str
    interface: str
    addresses: tuple[str, ...]
    mtu: int


class Access(Record):
    """A tenant's untagged port on the host switch, which tags its frames toward a node's port."""

    trunk: str
    port: str
    vlan: int


class Vm(Record):
    """On a logical port."""

    port: str
    node: str
    mac: str
    ip: str | None

    @property
    def place(self) -> str:
        return f"{self.port}+@vm"

    @property
    def interface(self) -> str:
        return interface_for(self.place)


class Wiring(Record):
    cables: frozenset[Cable] = frozenset()
    settings: frozenset[Setting] = frozenset()
    accesses: frozenset[Access] = frozenset()
    routers: frozenset[str] = frozenset()
    uplinks: dict[str, str] = {}  # by node
    tenants: dict[str, Tenant] = {}  # by SLICE/ENDPOINT

    @property
    def places(self) -> set[str]:
        return {end.place for cable in self.cables for end in cable.ends}


def interface_for(*names: str) -> str:
    return "v" + hashlib.sha256("/".join(names).encode()).hexdigest()[:12]


def wire(topology: Topology, mtus: Mapping[str, int], numbers: Mapping[str, int], vms: Mapping[str, Vm]) -> Wiring:
    """`topology` is resolved, with real ports for `auto`. `numbers` gives each node one that it keeps."""
    uplinks = {name: node.uplink or "p0" for name, node in topology.nodes.items()}
    whole = _with_outsiders(topology)
    ways_out = dict.fromkeys(whole.nodes, OUTSIDE_PORT) | uplinks
    underlay = _Routed(whole, ways_out) if topology.links else None
    tenants: dict[str, Tenant] = {}
    parts = [
        *_management(topology, numbers),
        *(_address(name, ways_out[name], each) for name, node in whole.nodes.items() for each in _own_addresses(node)),
        *(underlay.parts() if underlay else _open_network(whole, ways_out)),
        *_far_sides(topology, tenants),
        *_endpoints(topology, mtus, uplinks, tenants),
        *(_chassis(topology, vms, tenants) if topology.ovn else ()),
    ]
    return Wiring(
        cables=frozenset(part for part in parts if isinstance(part, Cable)),
        settings=frozenset(part for part in parts if isinstance(part, Setting)),
        accesses=frozenset(part for part in parts if isinstance(part, Access)),
        routers=frozenset(underlay.routers if underlay else ()),
        uplinks=uplinks,
        tenants=tenants,
    )


def _address(place: str, interface: str, address: object) -> Setting:
    return Setting(place=place, kind="address", text=f"{address} dev {interface}" + " nodad" * (":" in str(address)))


def _own_addresses(node: Node) -> list[str]:
    return list(dict.fromkeys(str(each) for each in (node.address, node.control_address) if each))


def far_side(peer: object) -> str:
    """The place of the third party that has this address."""
    return f"far+{interface_for(str(peer))}"


def _with_outsiders(topology: Topology) -> Topology:
    """Machines that are not nodes are on the underlay as if they were, each next to the node that it talks to."""
    gateways = (gateway for entry in topology.slices.values() for gateway in (entry.gateways or {}).values())
    outsiders = {far_side(each.peer): (Node(address=each.peer), each.node) for each in gateways}
    links = list(topology.links)
    for place, (_, node) in outsiders.items() if links else ():
        near = (end for link in topology.links if node in link.between for end in link.between)
        beside = next((end for end in near if end in topology.switches), node)
        links.append(Link.model_construct(between=[beside, place]))
    nodes = topology.nodes | {place: machine for place, (machine, _) in outsiders.items()}
    return topology.model_copy(update={"nodes": nodes, "links": links})


def _far_sides(topology: Topology, tenants: dict[str, Tenant]) -> Iterator[Setting]:
    """Each answers on the first address of its subnets."""
    for slice_name, entry in topology.slices.items():
        for name, gateway in (entry.gateways or {}).items():
            place, addresses = (
                far_side(gateway.peer),
                [str(next(iter(each.hosts()))) for each in gateway.remote_subnets],
            )
            tenants[f"{slice_name}/{name}"] = Tenant(place=place, interface="lo", addresses=addresses, mtu=65536)
            yield from (_address(place, "lo", address) for address in addresses)


def _management(topology: Topology, numbers: Mapping[str, int]) -> Iterator[Cable | Setting]:
    for name in topology.nodes:
        at_server = End(place=SERVER, interface=interface_for(name), bridge=True)
        yield Cable(ends=(at_server, End(place=name, interface=MANAGEMENT_PORT)), mtu=1500)
        yield _address(name, MANAGEMENT_PORT, f"{SERVER_ADDRESS + numbers[name]}/{MANAGEMENT_PREFIX}")


def _open_network(topology: Topology, uplinks: Mapping[str, str]) -> Iterator[Cable | Setting]:
    for name, node in topology.nodes.items():
        ends = End(place=NETWORK, interface=interface_for(name), bridge=True), End(place=name, interface=uplinks[name])
        yield Cable(ends=ends, mtu=OPEN_NETWORK_MTU, is_underlay=True)
        for address in _own_addresses(node):
            everything = "::/0" if ":" in address else "0.0.0.0/0"
            yield Setting(place=name, kind="route", text=f"{everything} dev {uplinks[name]}")


class _Routed:
    """Switches are routers, so loops are no trouble. A node with several links gets one of its own."""

    def __init__(self, topology: Topology, uplinks: Mapping[str, str]) -> None:
        self._nodes, self._uplinks = topology.nodes, uplinks
        ends = [end for link in topology.links for end in link.between]
        fans = {name: f"@fan.{name}" for name in topology.nodes if ends.count(name) != 1}
        self.routers = sorted([*topology.switches, *fans.values()])
        self._links = {tuple(fans.get(end, end) for end in link.between): link for link in topology.links}
        for name, fan in fans.items():
            mtu = max((link.mtu for link in topology.links if name in link.between), default=OPEN_NETWORK_MTU)
            self._links[name, fan] = Link.model_construct(between=[], mtu=mtu)
        self._graph: networkx.Graph[str] = networkx.Graph([(one, other) for one, other in self._links])
        self._behind = {fan: name for name, fan in fans.items()}

    def parts(self) -> Iterator[Cable | Setting]:
        for (one, other), link in self._links.items():
            yield from self._cables(one, other, link)
        for router, version in itertools.product(self.routers, (4, 6)):
            for neighbour in self._graph.adj.get(router, ()):
                address = f"{self._router_address(router, version)}/{32 if version == 4 else 64}"
                if version == 4 or self._mtu(router, neighbour) >= 1280:
                    yield _address(router, self._end(router, neighbour).interface, address)
        for name in self._nodes:
            yield from self._routes_to(name)

    def _mtu(self, one: str, other: str) -> int:
        return (self._links.get((one, other)) or self._links[other, one]).mtu

    def _end(self, place: str, toward: str) -> End:
        return End(place=place, interface=self._uplinks.get(place) or interface_for(toward))

    def _cables(self, one: str, other: str, link: Link) -> Iterator[Cable]:
        if not link.capacity or link.capacity > FASTEST_SHAPED:
            yield Cable(ends=(self._end(one, other), self._end(other, one)), mtu=link.mtu, is_underlay=True)
            return
        # The rate is held in the middle of the link, because the ends' own queues belong to the nodes.
        for near, far in [(one, other), (other, one)]:
            middle = End(place=f"@link.{interface_for(one, other)}", interface=interface_for(near), bridge=True)
            yield Cable(ends=(middle, self._end(near, far)), mtu=link.mtu, is_underlay=True, rate=link.capacity)

    def _router_address(self, router: str, version: int) -> object:
        return _ROUTERS[version] + 1 + self.routers.index(router)

    def _routes_to(self, name: str) -> Iterator[Setting]:
        def forwards(place: str, _: str) -> bool:
            return place == name or (place not in self._nodes and self._behind.get(place, name) == name)

        node = self._nodes[name]
        outward = networkx.subgraph_view(self._graph.to_directed(as_view=True), filter_edge=forwards)
        steps = dict(networkx.bfs_predecessors(outward, name))
        steps |= {self._behind[fan]: fan for fan in steps if self._behind.get(fan, name) != name}
        for place, step in steps.items():
            pools = [str(node.tunnel_pool)] if node.tunnel_pool and place not in self._nodes else []
            for target in [*_own_addresses(node), *pools]:
                gateway = node.address if step == name else self._router_address(step, 6 if ":" in target else 4)
                via = "" if step == name and target not in pools else f" via {gateway} onlink"
                yield Setting(place=place, kind="route", text=f"{target} dev {self._end(place, step).interface}{via}")


def _chassis(topology: Topology, vms: Mapping[str, Vm], tenants: dict[str, Tenant]) -> Iterator[Cable]:
    for name in topology.nodes:
        ends = End(place=OVERLAY, interface=interface_for(name), bridge=True), End(place=name, interface=OVERLAY_PORT)
        yield Cable(ends=ends, mtu=OPEN_NETWORK_MTU)
    for key, vm in vms.items():
        tenants[key] = Tenant(place=vm.place, interface="eth0", addresses=(vm.ip,) if vm.ip else (), mtu=VM_MTU)
        yield Cable(
            ends=(End(place=vm.node, interface=vm.interface), End(place=vm.place, interface="eth0")), mac=vm.mac
        )


def _endpoints(
    topology: Topology, mtus: Mapping[str, int], uplinks: Mapping[str, str], tenants: dict[str, Tenant]
) -> Iterator[Cable | Setting | Access]:
    for slice_name, entry in topology.slices.items():
        for name, endpoint in entry.endpoints.items():
            addresses, is_internal = tuple(map(str, endpoint.ip or ())), endpoint.type == "internal"
            place, interface = (endpoint.node, endpoint.port) if is_internal else (f"{slice_name}+{name}", "eth0")
            if endpoint.port == uplinks[endpoint.node]:
                continue  # the controller refuses it, and says why
            tenants[f"{slice_name}/{name}"] = Tenant(
                place=place, interface=interface, addresses=addresses, mtu=mtus[slice_name]
            )
            if is_internal:
                continue
            near = End(place=endpoint.node, interface=endpoint.port)
            if endpoint.vlan:
                access = Access(
                    trunk=interface_for(endpoint.node, endpoint.port), port=interface_for(place), vlan=endpoint.vlan
                )
                yield from (access, Cable(ends=(near, End(place=HOSTS, interface=access.trunk))))
                near = End(place=HOSTS, interface=access.port)
            yield Cable(ends=(near, End(place=place, interface=interface)), mac=endpoint.mac)
            yield from (_address(place, interface, address) for address in addresses)
