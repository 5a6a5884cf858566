"""Makes the layout of one member of a slice: an endpoint, a tunnel or an edge client. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Network, IPv6Network, ip_network

from pqslice.controller.agent.reconcile.plan.desired_state import VXLAN_PORT, vxlan_send_port
from pqslice.controller.agent.reconcile.plan.port_users import LOCALNET
from pqslice.controller.keying.tunnel_spec import DesiredTunnel, OutboundKey, TunnelId
from pqslice.controller.model.topology import Endpoint
from pqslice.controller.protocol.intent import ClientIntent, Intent, SliceIntent
from pqslice.controller.runtime.state_directory import PersistentState
from pqslice.dpu.backend import TunnelConfig, packet_mark
from pqslice.dpu.host import shaping
from pqslice.dpu.host.links import Interface
from pqslice.dpu.userspace import trunks
from pqslice.ovs.pipeline import layout


@dataclass(frozen=True)
class CompilerInputs:
    """Everything that the layouts depend on. The compiler keeps these values, so they must not change afterwards."""

    intent: Intent = field(default_factory=Intent)
    state: PersistentState = field(default_factory=PersistentState)
    tunnels: Mapping[TunnelId, DesiredTunnel] = field(default_factory=dict)
    outbound_keys: Mapping[int, OutboundKey] = field(default_factory=dict)  # by tag
    # The OpenFlow numbers of the usable ports, by the endpoint's `port`, and of the carrier ports, by name.
    endpoint_ports: Mapping[str, int] = field(default_factory=dict)
    carrier_ports: Mapping[str, int] = field(default_factory=dict)
    host_addresses: Mapping[str, tuple[Interface, ...]] = field(default_factory=dict)  # by internal port
    software_only_ports: frozenset[str] = frozenset()  # those whose flows into tunnels no NIC may carry out


def endpoint_layout(slice_intent: SliceIntent, name: str, inputs: CompilerInputs) -> layout.EndpointLayout | None:
    """Returns None if the slice has no such endpoint, or if the endpoint's port is not usable."""
    if name == LOCALNET:
        localnet = slice_intent.localnet
        if localnet is None or localnet.name not in inputs.endpoint_ports:
            return None
        # The patch port needs no source checks, because OVN has already made them. Its frames stay in software,
        # because OVN may have routed them here from another slice's tunnel, and so from the uplink.
        return layout.EndpointLayout(inputs.endpoint_ports[localnet.name], localnet.tag, stays_in_software=True)
    endpoint = slice_intent.endpoints.get(name)
    if endpoint is None or endpoint.port not in inputs.endpoint_ports:
        return None
    return _bound_endpoint_layout(endpoint, inputs)


def _bound_endpoint_layout(endpoint: Endpoint, inputs: CompilerInputs) -> layout.EndpointLayout:
    host_addresses = inputs.host_addresses.get(endpoint.port, ())
    allowed = endpoint.allow or ()
    allowed_macs = tuple(source for source in allowed if isinstance(source, str))
    allowed_prefixes = tuple(source for source in allowed if not isinstance(source, str))
    host = layout.HostPort(host_addresses, allowed_prefixes) if endpoint.type == "internal" else None
    unchecked = layout.EndpointLayout(
        inputs.endpoint_ports[endpoint.port],
        endpoint.vlan,
        host=host,
        stays_in_software=endpoint.port in inputs.software_only_ports,
    )
    if not endpoint.port_security or not (endpoint.mac or endpoint.ip or allowed):
        return unchecked
    own_macs = (endpoint.mac,) if endpoint.mac else ()
    own_prefixes = tuple(_host_prefix(address) for address in endpoint.ip or ())
    return replace(unchecked, macs=own_macs + allowed_macs, prefixes=own_prefixes + allowed_prefixes)


def tunnel_layout(tunnel: DesiredTunnel, timeout_key: OutboundKey, inputs: CompilerInputs) -> layout.TunnelLayout:
    config = tunnel.config
    carrier: layout.Trunk | layout.Vxlan
    is_roaming = config.route.encapsulation == "roaming"
    if is_roaming or inputs.state.backend == "engine":
        port = inputs.carrier_ports[trunks.trunk_name(config.tag, is_roaming=is_roaming)]
        carrier = layout.Trunk(port, vlan=trunks.vlan_id(config.tag), priority=tunnel.engine_queue)
    else:
        carrier = _vxlan_carrier(config, inputs)
    renewal = f"{timeout_key.spi} {tunnel.expire}"  # the send flow is installed again whenever this text changes
    return layout.TunnelLayout(config.tag, carrier, renewal, expires_at=timeout_key.since + tunnel.expire)


def _vxlan_carrier(config: TunnelConfig, inputs: CompilerInputs) -> layout.Vxlan:
    # With a pool, each slice has its own address, which selects its XFRM policy. Otherwise a packet mark does that.
    node = inputs.state.node
    has_pool = bool(node and node.tunnel_pool)
    return layout.Vxlan(
        receive_port=inputs.carrier_ports[VXLAN_PORT],
        send_port=inputs.carrier_ports[vxlan_send_port(config.dscp)],
        local=config.route.local,
        remote=config.route.remote,
        mark=None if has_pool else packet_mark(config.tag),
        queue=config.priority - shaping.skb_priority(0) if config.priority else None,
    )


def client_layout(client: ClientIntent, tunnel: layout.TunnelLayout) -> layout.ClientLayout:
    return layout.ClientLayout(
        tag=tunnel.tag,
        carrier=tunnel.carrier,
        renewal=tunnel.renewal,
        expires_at=tunnel.expires_at,
        macs=(client.mac,),
        prefixes=(_host_prefix(client.ip),),
    )


def _host_prefix(address: Interface) -> IPv4Network | IPv6Network:
    """Returns the /32 or /128 of an address."""
    return ip_network(address.packed)  # from any other form, `ip_network` would print the address and parse it again
