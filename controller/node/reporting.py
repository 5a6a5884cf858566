"""A node's status, from what its data path has read back."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from pqslice.common.derived import Derived
from pqslice.controller.gateways import reports
from pqslice.controller.node.data_path import DataPath
from pqslice.controller.node.wanted import LOCALNET, TunnelId, WantedTunnel
from pqslice.controller.protocol import EndpointReport, SliceIntent, SliceReport, Trouble, TunnelReport
from pqslice.controller.topology.gateways import port_of
from pqslice.controller.topology.units import format_duration


class Reporter:
    """A slice's report is made again when there is news of it, and whenever the backend's counters are read."""

    def __init__(self, path: DataPath, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._path, self._slices = path, Derived[str, SliceIntent, SliceReport]()
        self._gateways: object = {}
        self._drops: tuple[object, dict[int, dict[str, int]]] = None, {}

    def findings(self) -> dict[str, Any]:
        """The fields of a `Report`."""
        path = self._path
        applied, channels, state = path.applied, path.channels.problems, path.tunnels.state
        drops, news, path.news = self._drops_by_vni(), path.news, set()
        gateways = reports.read(self._run_dir)
        if gateways != self._gateways:
            self._gateways = gateways
            news.update(key for key, part in applied.intent.slices.items() if part.gateways)

        def of_slice(slice_id: str, part: SliceIntent) -> SliceReport:
            metered = path.meter_drops.get(applied.memory.slices.given[slice_id])
            ids = [TunnelId(slice_id, peer) for peer in part.tunnels]
            return SliceReport(
                endpoints={name: _endpoint(path, each.port) for name, each in part.endpoints.items()},
                tunnels={
                    each.peer: _tunnel(path, each, applied.tunnels[each], channels.get(each.peer, "")) for each in ids
                },
                localnet=_localnet(path, slice_id) if part.localnet else None,
                gateways={name: found for name in part.gateways if (found := gateways.get(port_of(slice_id, name)))},
                drops=drops.get(part.vni, {}) | ({} if metered is None else {"over_max": metered}),
            )

        functions = applied.machine and applied.machine.functions
        context = path.trouble, channels, path.tunnels.read_at, applied.port_problems, path.chassis.trouble, functions
        self._slices.update(applied.intent.slices, of_slice, context, news)
        warnings = [Trouble(code=code, message=message) for code, message in path.capability.warnings]
        return {
            "applied_generation": applied.intent.generation,
            "applied_revision": applied.intent.revision,
            "facts": applied.facts,
            "trouble": path.trouble,
            "warnings": [*warnings, *path.repairs.warnings, *filter(None, [path.chassis.trouble])],
            "offload": "none" if path.trouble else path.capability.offload,
            "why_not_better": path.capability.why_not_better,
            "guarantee_problem": path.guarantees.problem,
            "channels": channels,
            "slices": self._slices.values,
            "tunnels": len(applied.tunnels),
            "sas": path.tunnels.sas,
            "counted_at": path.tunnels.read_at,
            "drops": drops.get(0, {}) | dict(state.drops),
        }

    def _drops_by_vni(self) -> dict[int, dict[str, int]]:
        if self._drops[0] is not self._path.flow_drops:
            self._drops = self._path.flow_drops, defaultdict(dict)
            for (vni, cause), packets in self._path.flow_drops.items():
                self._drops[1][vni][cause] = packets
        return self._drops[1]


def _endpoint(path: DataPath, port: str) -> EndpointReport:
    applied = path.applied
    if port in applied.placement.unplaced:
        return applied.placement.unplaced[port]
    interface = applied.placement.interfaces[port]
    if problem := applied.port_problems.get(interface):
        return EndpointReport(state="down", reason=problem, interface=interface)
    function = applied.machine.functions.get(interface) if applied.machine else None
    pci, mac = (function.pci, function.mac) if function else ("", "")
    return EndpointReport(state="up", interface=interface, pci=pci, mac=mac)


def _localnet(path: DataPath, slice_id: str) -> EndpointReport:
    if path.chassis.trouble:
        return EndpointReport(state="down", reason=path.chassis.trouble.message)
    if LOCALNET not in path.applied.laid[slice_id].endpoints:
        return EndpointReport(state="waiting", reason="ovn-controller has not joined the switch to our bridge yet")
    return EndpointReport(state="up")


def _tunnel(path: DataPath, tunnel_id: TunnelId, wanted: WantedTunnel, channel_problem: str) -> TunnelReport:
    tunnel, history = wanted.tunnel, path.tunnels.history[tunnel_id]
    keyed, exchange = path.tunnels.keyed.get(tunnel.tag), path.tunnels.exchange_of(tunnel_id)
    state, probe = path.tunnels.state.tunnels.get(tunnel.tag), path.prober.probes.get(tunnel.tag)
    obstacle = path.tunnels.refused.get(tunnel_id) or (exchange.problem if exchange else "")
    obstacle = f"no channel to {tunnel_id.peer}: {channel_problem}" if channel_problem else obstacle
    trouble = None
    if path.trouble:
        trouble = path.trouble
    elif keyed is None:
        trouble = Trouble(code="no_keys" if obstacle else "starting", message=obstacle or "exchanging keys")
    elif time.monotonic() >= keyed.since + wanted.expire:
        late = f"no rekey succeeded for {format_duration(wanted.expire)}"
        trouble = Trouble(code="expired", message=f"{late}: {obstacle}" if obstacle else late)
    elif not probe or not (probe.answered or probe.is_lost):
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
        psk_file=(exchange and exchange.last_terms and exchange.last_terms.psk_file) or "",
        epoch=exchange.epoch if exchange else history.epoch,
        inbound_spi=exchange.peer_sending if exchange else None,
        outbound_spi=keyed.spi if keyed else None,
        demand_met=exchange.demand_met if exchange else 0,
        keyed_at=round(keyed.since, 3) if keyed else None,
        rekey_after=exchange.jitter * wanted.policy.rekey if exchange else None,
        rekey_problem=obstacle,
        rekeys=history.rekeys,
        exchange_seconds=history.exchange_seconds,
        offload=state.offload if state else "none",
        traffic=dict(state.traffic) if state else {},
        drops=dict(state.drops) if state else {},
    )
