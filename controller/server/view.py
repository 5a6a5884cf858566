"""What follows from one revision of the state: resolved slices, their MTUs, and each node's intent. Pure."""

from collections import defaultdict
from functools import cached_property

from pqslice.controller.protocol import Facts, Intent, Peer, RemoteEnd, SliceIntent
from pqslice.controller.server.state import SliceRecord, State
from pqslice.controller.topology.admission import Fit, fit
from pqslice.controller.topology.model import Bandwidth, Defaults, Slice, Topology
from pqslice.controller.topology.underlay import Underlay, tenant_mtu

USUAL_MTU = 1500
LEAST_MTU = 68


def placed(record: SliceRecord, defaults: Defaults) -> Slice:
    """Resolved, and with the ports that `auto` took."""
    entry = record.spec.resolved(defaults)
    taken = {name: entry.endpoints[name].model_copy(update={"port": port}) for name, port in record.ports.items()}
    return entry.model_copy(update={"endpoints": entry.endpoints | taken}) if taken else entry


class View:
    def __init__(self, state: State) -> None:
        self.state = state
        shared = state.shared.spec
        self.topology = Topology.model_construct(
            name="",
            nodes={name: record.spec.resolved() for name, record in state.nodes.items()},
            slices={name: placed(record, shared.defaults) for name, record in state.slices.items()},
            **dict(shared),
        )
        self.facts: dict[str, Facts] = {name: each.facts for name, each in state.members.items() if each.facts}
        self._fits: dict[str, Fit | None] = {}
        self._intents: dict[str, Intent] = {}

    @cached_property
    def underlay(self) -> Underlay:
        return Underlay(self.topology)

    @cached_property
    def uplink_mtus(self) -> dict[str, int]:
        return {name: facts.uplink_mtu for name, facts in self.facts.items()}

    @cached_property
    def slices_on(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name, entry in self.topology.slices.items():
            for member in entry.members:
                names[member].append(name)
        return names

    def fit(self, name: str) -> Fit | None:
        if name not in self._fits:
            self._fits[name] = fit(self.topology.slices[name], self.topology, self.underlay, self.uplink_mtus)
        return self._fits[name]

    def mtu(self, name: str) -> int:
        entry = self.topology.slices[name]
        if entry.mtu:
            return entry.mtu
        if fits := self.fit(name):
            return max(LEAST_MTU, fits.mtu)
        version = next((self.topology.nodes[node].address.version for node in entry.members), 4)
        return tenant_mtu(USUAL_MTU, version)

    def capacity(self, node: str) -> int | None:
        """Of the node's links together, if each has one."""
        capacities = [link.capacity or 0 for link in self.topology.links if node in link.between]
        return sum(capacities) if capacities and all(capacities) else None

    def intent(self, node: str) -> Intent:
        if node not in self._intents:
            self._intents[node] = self._compile(node)
        return self._intents[node]

    def _compile(self, node: str) -> Intent:
        head, nodes = self.state.head, self.topology.nodes
        slices = {self.state.slices[name].id: self._part(name, node) for name in self.slices_on.get(node, ())}
        peers = {peer: self._peer(peer, node) for peer in {peer for part in slices.values() for peer in part.tunnels}}
        return Intent(
            generation=head.generation,
            revision=head.revision,
            node=nodes.get(node),
            ports=self.topology.ports,
            uplink_capacity=self.capacity(node),
            peers=peers,
            slices=slices,
        )

    def _peer(self, name: str, of: str) -> Peer:
        node = self.topology.nodes[name]
        both_kernels = self.facts[name].backend == self.facts[of].backend == "kernel"
        return Peer(
            address=node.address,
            control_address=node.control_address or node.address,
            pool=node.tunnel_pool,
            fingerprint=self.state.members[name].fingerprint,
            encapsulation="raw" if both_kernels else "udp",
        )

    def _part(self, name: str, node: str) -> SliceIntent:
        entry, record, nodes = self.topology.slices[name], self.state.slices[name], self.topology.nodes
        macs = defaultdict(list)
        for endpoint in entry.endpoints.values():
            if endpoint.mac and endpoint.port_security:
                macs[endpoint.node].append(endpoint.mac)
        # A tunnel's encapsulation depends on both backends, so it waits until both nodes have reported theirs.
        peers = [peer for peer in entry.peers(node, entry.members) if peer in self.facts and node in self.facts]
        return SliceIntent(
            name=name,
            vni=record.vni,
            mtu=self.mtu(name),
            dscp=entry.dscp,
            bandwidth=entry.bandwidth or Bandwidth(),
            security=entry.security,
            rekey_demand=record.rekey_demand,
            address=record.addresses.get(node, nodes[node].address),
            endpoints={key: endpoint for key, endpoint in entry.endpoints.items() if endpoint.node == node},
            tunnels={
                peer: RemoteEnd(address=record.addresses.get(peer, nodes[peer].address), macs=macs[peer])
                for peer in peers
            },
        )
