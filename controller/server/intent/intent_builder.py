"""Builds a node's intent, which is the part of the state that the node needs. No I/O.

`whole_intent` shows how the parts fit together. `intent_cache.py` rebuilds only those parts that a change concerns.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from pqslice.controller.model.gateways import gateway_port_name
from pqslice.controller.model.topology import Bandwidth, Clients, Endpoint, Slice, Topology
from pqslice.controller.model.validation.underlay import Underlay
from pqslice.controller.protocol.attachments import Attachment
from pqslice.controller.protocol.intent import (
    ClientGatewayIntent,
    ClientIntent,
    ClientRoute,
    Intent,
    Localnet,
    Peer,
    RemoteEnd,
    RemoteEndpoint,
    SliceIntent,
    SteeredClient,
)
from pqslice.controller.protocol.report import NodeFacts
from pqslice.controller.server.intent import client_records
from pqslice.controller.server.store.records import SliceRecord
from pqslice.controller.server.store.state import State
from pqslice.dpu.backend import Address

_NO_BANDWIDTH = Bandwidth()


@dataclass(frozen=True)
class IntentBuilder:
    """Builds intents from one view's state, topology and node facts."""

    state: State
    topology: Topology
    underlay: Underlay
    facts: Mapping[str, NodeFacts]

    def whole_intent(self, node: str, mtus: Mapping[str, int]) -> Intent:
        """The node's intent. `mtus` has the MTU of each of the node's slices, by name."""
        intent = self.without_slices(node)
        if self.is_steering(node):  # such a node has no keys or slices, and only passes on its guests' traffic
            guests = [guest for name in sorted(mtus) for guest in self._guests(name, node)]
            return intent.model_copy(update={"guests": guests})

        slices = {}
        peers: dict[str, Peer] = {}
        for name, mtu in mtus.items():
            tunnels = {
                peer: self.tunnel_end(name, peer, self.local_endpoints(name, peer))
                for peer in self.peer_names(name, node)
            }
            part = self.slice_part(name, node, mtu, self.local_endpoints(name, node), tunnels)
            slices[self.state.slices[name].id] = part
            peers |= {peer: self.peer(peer, local_node=node) for peer in tunnels if peer not in peers}
        return intent.model_copy(update={"slices": slices, "peers": peers})

    def is_steering(self, node: str) -> bool:
        return node in self.topology.nodes and self.topology.nodes[node].offload == "steer"

    def peer_names(self, slice_name: str, node: str) -> list[str]:
        """The nodes that this node has one of the slice's tunnels to.

        A tunnel's encapsulation depends on both nodes' backends, so the tunnel waits until both have reported.
        """
        if node not in self.facts:
            return []
        spec = self.topology.slices[slice_name]
        return [peer for peer in spec.peers(node, spec.members) if peer in self.facts]

    def local_endpoints(self, slice_name: str, node: str) -> dict[str, Endpoint]:
        """The slice's endpoints on the node, including those that stand for its IKEv2 gateways."""
        spec = self.topology.slices[slice_name]
        return spec.endpoints.on_node(node) | _ike_gateway_endpoints(spec, self.state.slices[slice_name], node)

    def attached(self, slice_name: str, node: str) -> dict[str, Attachment]:
        """The containers behind the endpoints that the node has attached to the slice, by the endpoint's name."""
        endpoints = self.state.slices[slice_name].endpoints
        if not endpoints.attached:
            return {}
        on_node = endpoints.effective.names_on_node(node)
        return {name: endpoints.attached[name] for name in on_node if name in endpoints.attached}

    def tunnel_end(self, slice_name: str, node: str, endpoints: Mapping[str, Endpoint]) -> RemoteEnd:
        """What the node's peers are told: its tunnel address in the slice, and its `local_endpoints`."""
        remote_endpoints = {name: RemoteEndpoint.of(endpoint) for name, endpoint in endpoints.items()}
        return RemoteEnd.model_construct(address=self.tunnel_address(slice_name, node), endpoints=remote_endpoints)

    def tunnel_address(self, slice_name: str, node: str) -> Address:
        return self.state.slices[slice_name].addresses.get(node, self.topology.nodes[node].address)

    def slice_part(
        self, name: str, node: str, mtu: int, endpoints: Mapping[str, Endpoint], tunnels: Mapping[str, RemoteEnd]
    ) -> SliceIntent:
        """One member node's part of a slice."""
        spec = self.topology.slices[name]
        record = self.state.slices[name]
        client_gateway = None
        if spec.clients and spec.clients.gateway == node:
            client_gateway = self._client_gateway(name, spec.clients)
        # Validation is skipped, because it would take time for every entry, and would replace the mappings.
        return SliceIntent.model_construct(
            name=name,
            vni=record.vni,
            mtu=mtu,
            dscp=spec.dscp,
            bandwidth=spec.bandwidth or _NO_BANDWIDTH,
            security=spec.security,
            rekey_demand=record.rekey_demand,
            address=self.tunnel_address(name, node),
            endpoints=cast(dict[str, Endpoint], endpoints),
            gateways={key: gateway for key, gateway in (spec.gateways or {}).items() if gateway.node == node},
            tunnels=cast(dict[str, RemoteEnd], tunnels),
            edge=client_gateway,
            localnet=Localnet.of(record.id, record.vni) if spec.ovn and node in record.chassis else None,
            subnets=spec.subnet or (),
            dhcp=spec.dhcp,
            attached=self.attached(name, node),
        )

    def without_slices(self, node: str) -> Intent:
        """The node's intent without its slices, peers and guests. `changes.py` must know what this reads."""
        meta = self.state.head
        node_spec = self.topology.nodes.get(node)
        if node_spec:
            node_spec = node_spec.model_copy(update={"chassis": None})  # only the server uses `chassis`
        return Intent(
            generation=meta.generation,
            revision=meta.revision,
            run=meta.run,
            node=node_spec,
            ports=self.topology.ports,
            servers=meta.servers,
            roots=self.state.roots_for_node(node),
            fence=self.state.ovn_record.fence,
            uplink_capacity=self._uplink_capacity(node),
        )

    def _uplink_capacity(self, node: str) -> int | None:
        """The total capacity of the node's links, or None unless each of them declares a capacity."""
        capacities = [link.capacity or 0 for link in self.underlay.links_of(node)]
        return sum(capacities) if capacities and all(capacities) else None

    def peer(self, name: str, local_node: str) -> Peer:
        """What `local_node` is told about a node that it has a tunnel to."""
        node_spec = self.topology.nodes[name]
        backend = self.facts[name].backend
        both_use_kernel = backend == "kernel" and self.facts[local_node].backend == "kernel"
        return Peer(
            address=node_spec.address,
            control_address=node_spec.control_address or node_spec.address,
            pool=node_spec.tunnel_pool,
            fingerprint=self.state.members[name].fingerprint,
            encapsulation="raw" if both_use_kernel else "udp",
            is_engine=backend == "engine",
        )

    def _guests(self, slice_name: str, node: str) -> Iterator[SteeredClient]:
        spec = self.topology.slices[slice_name]
        if not spec.clients:
            return
        client_gateway = self.topology.nodes[spec.clients.gateway]
        for name, guest in spec.guests.items():
            if guest.node == node:
                yield SteeredClient.model_validate(
                    {
                        "slice": self.state.slices[slice_name].id,
                        "name": name,
                        "port": guest.port,
                        "mac": guest.mac,
                        "address": guest.address,
                        "gateway": client_gateway.address,
                        "gateway_control": client_gateway.control_address,
                    }
                )

    def _client_gateway(self, slice_name: str, settings: Clients) -> ClientGatewayIntent:
        """What the slice's client gateway needs: the enrolled clients, and the routes to give them."""
        record = self.state.slices[slice_name]
        clients = {
            name: ClientIntent(ip=client.ip, fingerprint=client.fingerprint, address=settings.members[name].address)
            for name, client in record.seats.items()
            if client.fingerprint and client_records.is_enrolled(self.state, record, client)
        }
        routes = []
        for ike_gateway in (self.topology.slices[slice_name].gateways or {}).values():
            routes += [ClientRoute(subnet=subnet, via=ike_gateway.ip.ip) for subnet in ike_gateway.remote_subnets]
        public_address = settings.public_address or str(self.topology.nodes[settings.gateway].address)
        return ClientGatewayIntent(public_address=public_address, clients=clients, routes=routes)


def _ike_gateway_endpoints(spec: Slice, record: SliceRecord, node: str) -> dict[str, Endpoint]:
    """To the bridge, an IKEv2 gateway is an endpoint that may also send from its remote peer's subnets."""
    endpoints = {}
    for name, gateway in (spec.gateways or {}).items():
        if gateway.node == node:
            port = gateway_port_name(record.id, name)
            endpoints[port] = Endpoint(node=gateway.node, port=port, ip=(gateway.ip,), allow=gateway.remote_subnets)
    return endpoints
