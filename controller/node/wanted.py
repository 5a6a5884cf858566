"""From intent to the tunnels and the pipeline's layout that a node should have. Pure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_network
from typing import NamedTuple

from pqslice.controller.node.disk import Memory
from pqslice.controller.protocol import Intent, SliceIntent
from pqslice.controller.topology.model import Endpoint
from pqslice.dpu import shaping
from pqslice.dpu.backend import TAGS, Route, Tunnel, mark_of
from pqslice.dpu.engine_client import TRUNK, TRUNK_MTU
from pqslice.ovs import layout
from pqslice.ovs.bridge import Port
from pqslice.pqc.exchange import Policy
from pqslice.pqc.messages import Terms

VXLAN = "pqs-vxlan"
SLICE_NUMBERS = range(1, 0x8000)  # each is a slice's meter and its queue
HIGHEST_VNI = (1 << 24) - 1
# A flow's timeout may be shorter than `expire`, so a living controller renews it this often.
RENEW_SECONDS = 3600


class TunnelId(NamedTuple):
    slice: str
    peer: str


@dataclass(frozen=True)
class WantedTunnel:
    tunnel: Tunnel
    policy: Policy
    expire: int
    slice_name: str


@dataclass(frozen=True)
class Keyed:
    """A tunnel's outbound SA, as far as the flows care."""

    spi: int
    age: float


def _routes(intent: Intent) -> Iterator[tuple[str, TunnelId, SliceIntent, Route]]:
    for slice_id, part in intent.slices.items():
        for peer, remote in part.tunnels.items():
            route = Route(part.address, remote.address, intent.peers[peer].encapsulation)
            # All that SAs are bound to. If any of it changes, this is another tunnel with another tag.
            name = f"{slice_id} {peer} {intent.peers[peer].fingerprint[:16]} {part.vni} "
            yield name + " ".join(map(str, vars(route).values())), TunnelId(slice_id, peer), part, route


def remember(intent: Intent, memory: Memory) -> Memory:
    tags = memory.tags.assign(dict.fromkeys(name for name, *_ in _routes(intent)), TAGS)
    return memory.model_copy(update={"tags": tags, "slices": memory.slices.assign(intent.slices, SLICE_NUMBERS)})


def tunnels(name: str, intent: Intent, memory: Memory, queued: bool) -> dict[TunnelId, WantedTunnel]:
    wanted = {}
    for tunnel_name, tunnel_id, part, route in _routes(intent):
        first, second = (route.local, route.remote) if name < tunnel_id.peer else (route.remote, route.local)
        security = part.security
        terms = Terms(
            kem=security.kem,
            ecdh=security.ecdh,
            vni=part.vni,
            initiator_address=str(first),
            responder_address=str(second),
            encapsulation=route.encapsulation,
        )
        priority = shaping.priority_of(memory.slices.given[tunnel_id.slice]) if queued else 0
        tunnel = Tunnel(memory.tags.given[tunnel_name], part.vni, route, part.mtu, part.dscp, priority)
        policy = Policy(terms, security.rekey, security.rekey_bytes, part.rekey_demand)
        wanted[tunnel_id] = WantedTunnel(tunnel, policy, security.expire, part.name)
    return wanted


def carrier_ports(intent: Intent, memory: Memory) -> dict[str, Port]:
    """The bridge's ports toward the backend."""
    if memory.backend == "engine":
        return {TRUNK: Port("internal", mtu=TRUNK_MTU)}
    by_flow = {"remote_ip": "flow", "local_ip": "flow", "dst_port": str(intent.ports.vxlan)}
    ports = {VXLAN: Port("vxlan", by_flow | {"key": "flow"})}
    # OpenFlow cannot set the outer DSCP, so each value has a port that only sends. OVS wants such ports to differ
    # in what they would receive; no slice has these VNIs.
    for dscp in {part.dscp for part in intent.slices.values()} - {0}:
        only_sends = {"in_key": str(HIGHEST_VNI - dscp), "out_key": "flow", "tos": str(dscp << 2)}
        ports[_sending_port(dscp)] = Port("vxlan", by_flow | only_sends)
    return ports


def _sending_port(dscp: int) -> str:
    return f"pqs-dscp{dscp}" if dscp else VXLAN


def endpoint_layout(endpoint: Endpoint, port: int) -> layout.Endpoint:
    if not endpoint.port_security:
        return layout.Endpoint(port, endpoint.vlan)
    allowed = endpoint.allow or ()
    macs = (*filter(None, [endpoint.mac]), *(each for each in allowed if isinstance(each, str)))
    prefixes = (
        *(ip_network(each.ip) for each in endpoint.ip or ()),
        *(a for a in allowed if not isinstance(a, str)),
    )
    return layout.Endpoint(port, endpoint.vlan, macs, prefixes)


def tunnel_layout(wanted: WantedTunnel, keyed: Keyed, memory: Memory, ports: Mapping[str, int]) -> layout.Tunnel:
    tunnel = wanted.tunnel
    carrier: layout.Trunk | layout.Vxlan
    if memory.backend == "engine":
        carrier = layout.Trunk(ports[TRUNK])
    else:
        carrier = layout.Vxlan(
            ports[VXLAN],
            ports[_sending_port(tunnel.dscp)],
            tunnel.route.local,
            tunnel.route.remote,
            mark=None if memory.node and memory.node.tunnel_pool else mark_of(tunnel.tag),
            queue=tunnel.priority - shaping.priority_of(0) if tunnel.priority else None,
        )
    left = wanted.expire - keyed.age
    renewal = f"{keyed.spi} {wanted.expire} {keyed.age // RENEW_SECONDS}"
    return layout.Tunnel(tunnel.tag, carrier, renewal, may_send=left > 0, seconds_left=round(left))


def slice_layout(
    part: SliceIntent,
    endpoints: Mapping[str, layout.Endpoint],
    by_peer: Mapping[str, layout.Tunnel],
    number: int,
) -> layout.Slice:
    known = [(mac, endpoints[name].id) for name in endpoints if (mac := part.endpoints[name].mac)]
    known += [(mac, tunnel.id) for peer, tunnel in by_peer.items() for mac in part.tunnels[peer].macs]
    meter = number if part.bandwidth.max else None
    return layout.Slice(part.vni, tuple(endpoints.values()), tuple(by_peer.values()), tuple(known), meter)


def meters(intent: Intent, memory: Memory) -> dict[int, int]:
    """In kbit/s, by id."""
    limits = {slice_id: part.bandwidth.max for slice_id, part in intent.slices.items()}
    return {memory.slices.given[each]: min(limit // 1000, 0xFFFFFFFF) for each, limit in limits.items() if limit}
