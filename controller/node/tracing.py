"""Follows an imagined ping through the bridge, with Open vSwitch's own tracer."""

from pqslice.common.errors import PqsliceError
from pqslice.controller.node.data_path import DataPath
from pqslice.controller.node.wanted import LOCALNET
from pqslice.controller.protocol import TraceReply, TraceRequest
from pqslice.controller.topology.model import Endpoint
from pqslice.ovs import layout
from pqslice.ovs import trace as ovs_trace

_CAUSES = {
    "forged_source": "the source checks drop it",
    "tagged": "the source checks drop tagged frames",
    "no_key": "the tunnel has no send flow, because its keys have expired",
    "not_for_node": "an internal port takes only what is for its `ip`, from the same subnet",
    "no_slice": "no flow takes it into a slice",
    "tunnel_to_tunnel": "nothing goes from one tunnel into another",
}


async def trace(path: DataPath, request: TraceRequest) -> TraceReply:
    applied = path.applied
    laid = applied.laid.get(request.slice)
    entry = laid and (
        laid.endpoints.get(LOCALNET if request.from_ovn else request.endpoint or "")
        or laid.clients.get(request.endpoint or "")
        or laid.tunnels.get(request.peer or "")
    )
    if not laid or not entry:
        missing = "the endpoint's port is not attached" if not request.peer else "the tunnel has no keys"
        return TraceReply(id=request.id, dropped=missing)
    vni = applied.intent.slices[request.slice].vni
    try:
        found = await ovs_trace.follow(path.switch.run_dir, vni, entry, _ping(request.source, request.destination))
    except PqsliceError as error:
        return TraceReply(id=request.id, dropped=f"it cannot be traced: {error}")
    local: dict[str, layout.Endpoint | layout.Client] = {**laid.endpoints, **laid.clients}
    endpoints = [name for name, place in local.items() if place.id in found.places]
    peers = [peer for peer, place in laid.tunnels.items() if place.id in found.places]
    causes = [_CAUSES[cause] for cause in path.switch.flows.drop_causes(found.cookies) if cause in _CAUSES]
    named, into_ovn = [name for name in endpoints if name != LOCALNET], LOCALNET in endpoints
    return TraceReply(
        id=request.id, endpoints=named, peers=peers, into_ovn=into_ovn, dropped="".join(causes[:1]), detail=found.text
    )


def _ping(source: Endpoint, destination: Endpoint) -> str:
    """To a MAC that is not declared it is flooded, as the first frame would be."""
    macs = f"dl_src={source.mac or '02:00:00:00:00:fe'},dl_dst={destination.mac or '02:00:00:00:00:ff'}"
    pairs = [(one.ip, other.ip) for one in source.ip or () for other in destination.ip or ()]
    own = source.ip[0].ip if source.ip else "192.0.2.1"
    sender, receiver = next(((one, other) for one, other in pairs if one.version == other.version), (own, own))
    if ":" in str(sender):
        return f"{macs},icmp6,ipv6_src={sender},ipv6_dst={receiver},icmp_type=128,nw_ttl=64"
    return f"{macs},icmp,nw_src={sender},nw_dst={receiver},icmp_type=8,nw_ttl=64"
