"""A node's status, from what its data path has read back."""

from collections import defaultdict
from typing import Any

from pqslice.controller.node.data_path import DataPath
from pqslice.controller.node.placement import EndpointId
from pqslice.controller.node.wanted import TunnelId, WantedTunnel
from pqslice.controller.protocol import EndpointReport, SliceReport, Trouble, TunnelReport
from pqslice.controller.topology.units import format_duration

# Unanswered probes before a tunnel that was never up counts as down rather than pending: some seconds' worth.
PATIENCE = 14


def findings(path: DataPath) -> dict[str, Any]:
    """The fields of a `Report`."""
    applied, channels = path.applied, path.channels.problems
    drops: dict[int, dict[str, int]] = defaultdict(dict)
    for (vni, cause), packets in path.flow_drops.items():
        drops[vni][cause] = packets
    slices = {}
    for slice_id, part in applied.intent.slices.items():
        metered = path.meter_drops.get(path.memory.slices.given.get(slice_id, 0))
        ids = [TunnelId(slice_id, peer) for peer in part.tunnels]
        slices[slice_id] = SliceReport(
            endpoints={name: _endpoint(path, EndpointId(slice_id, name)) for name in part.endpoints},
            tunnels={
                each.peer: _tunnel(path, each, applied.tunnels[each], channels.get(each.peer, "")) for each in ids
            },
            drops=drops[part.vni] | ({} if metered is None else {"over_max": metered}),
        )
    return {
        "applied_revision": applied.intent.revision,
        "facts": applied.facts,
        "trouble": path.trouble,
        "warnings": [Trouble(code=code, message=message) for code, message in path.capability.warnings],
        "offload": "none" if path.trouble else path.capability.offload,
        "why_not_better": path.capability.why_not_better,
        "guarantee_problem": path.guarantees.problem,
        "channels": channels,
        "slices": slices,
        "sas": sum(len(each.inbound) + bool(each.outbound) for each in path.tunnels.state.tunnels.values()),
        "counted_at": path.tunnels.read_at,
        "drops": drops[0] | dict(path.tunnels.state.drops),
    }


def _endpoint(path: DataPath, endpoint: EndpointId) -> EndpointReport:
    applied = path.applied
    if endpoint in applied.placement.unplaced:
        return applied.placement.unplaced[endpoint]
    interface = applied.placement.interfaces[endpoint]
    if problem := applied.port_problems.get(interface):
        return EndpointReport(state="down", reason=problem, interface=interface)
    function = applied.machine.functions.get(interface) if applied.machine else None
    pci, mac = (function.pci, function.mac) if function else ("", "")
    return EndpointReport(state="up", interface=interface, pci=pci, mac=mac)


def _tunnel(path: DataPath, tunnel_id: TunnelId, wanted: WantedTunnel, channel_problem: str) -> TunnelReport:
    tunnel, history = wanted.tunnel, path.tunnels.history[tunnel_id]
    keyed, exchange = path.tunnels.keyed(tunnel), path.tunnels.exchange_of(tunnel_id)
    state, probe = path.tunnels.state.tunnels.get(tunnel.tag), path.prober.probes.get(tunnel.tag)
    obstacle = path.tunnels.refused.get(tunnel_id) or (exchange.problem if exchange else "")
    obstacle = f"no channel to {tunnel_id.peer}: {channel_problem}" if channel_problem else obstacle
    trouble = None
    if path.trouble:
        trouble = path.trouble
    elif keyed is None:
        trouble = Trouble(code="no_keys" if obstacle else "starting", message=obstacle or "exchanging keys")
    elif keyed.age >= wanted.expire:
        late = f"no rekey succeeded for {format_duration(wanted.expire)}"
        trouble = Trouble(code="expired", message=f"{late}: {obstacle}" if obstacle else late)
    elif not probe or (not probe.answered and probe.misses < PATIENCE):
        trouble = Trouble(code="starting", message="waiting for the first probe")
    elif not probe.passes:
        trouble = Trouble(code="probe_lost", message=f"probes of {tunnel.mtu} bytes do not come back")
    history.ever_up |= trouble is None
    terms = (exchange and exchange.last_terms) or wanted.policy.terms
    return TunnelReport(
        trouble=trouble,
        ever_up=history.ever_up,
        mtu=tunnel.mtu,
        kem=terms.kem,
        ecdh=terms.ecdh,
        epoch=exchange.epoch if exchange else history.epoch,
        inbound_spi=exchange.peer_sending if exchange else None,
        outbound_spi=keyed.spi if keyed else None,
        demand_met=exchange.demand_met if exchange else 0,
        key_age=round(keyed.age, 3) if keyed else None,
        rekey_after=exchange.jitter * wanted.policy.rekey if exchange else None,
        rekey_problem=obstacle,
        rekeys=history.rekeys,
        exchange_seconds=history.exchange_seconds,
        offload=state.offload if state else "none",
        traffic=dict(state.traffic) if state else {},
        drops=dict(state.drops) if state else {},
    )
