"""The one health model: intent and the nodes' reports in, status out. Pure.

A warning is raised for a cause and not for what follows from it: a node that is down hides its tunnels, and a
lost channel or path hides the slices that cross it.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from pqslice.common.errors import printable
from pqslice.controller.protocol import Report, SliceReport, State, TunnelReport
from pqslice.controller.server.status import (
    Alert,
    EndpointStatus,
    Guarantee,
    NodeStatus,
    SliceStatus,
    Status,
    TunnelStatus,
)
from pqslice.controller.server.view import View
from pqslice.controller.topology.units import format_duration, format_rate

CERTIFICATE_NOTICE = timedelta(days=30)
OVERDUE_FACTOR, OVERDUE_SECONDS = 1.5, 10
LONGEST_REASON = 500

FIXES = {
    "node_not_joined": "Run `pqslice node token {node}`, then `pqslice join` and `pqslice run` on the node.",
    "node_undeclared": "Add {node} to the topology, or run `pqslice node remove {node}`.",
    "node_unreachable": "Check that `pqslice run` is running on {node} and can reach the server.",
    "data_path": "Run `pqslice doctor` on {node}.",
    "backend": "Run `pqslice doctor` on {node}.",
    "hw_offload": "Turn OVS's hw-offload off on {node}, or give the node packet offload.",
    "intent_unsaved": "Free space in {node}'s state directory.",
    "plaintext_hazard": "Keep the underlay dropping that port toward {node} until `pqslice selftest` has passed.",
    "certificate_expiring": "Check {node}'s clock. If it has expired, join it again with `pqslice join --replace`.",
    "guarantee_not_enforced": "Remove the cause on {node}; until then the bandwidth is only booked.",
    "no_channel": "Let the two nodes reach each other's control addresses on the channel port.",
    "path_lost": "Let ESP and ESP in UDP pass between the tunnel addresses, and check the path's MTU.",
    "probe_lost": "Check that the path carries the slice's MTU and routes its tunnel addresses, or lower `mtu`.",
    "no_keys": "Read both nodes' logs; `pqslice node list` shows whether one is behind.",
    "expired": "Remove what stops the rekey; traffic then resumes by itself.",
    "rekey_overdue": "Remove what stops the rekey before `expire` passes.",
    "endpoint_down": "Free the port on {node}, or give the endpoint another.",
    "mtu_too_large": "Lower or remove the slice's `mtu`, or raise the uplink's.",
}


@dataclass(frozen=True)
class Presence:
    """A node's connection to this server."""

    report: Report | None
    certificate_expires: datetime | None = None
    lost: str = ""  # why it ended


@dataclass(frozen=True)
class _Verdict:
    state: State
    reason: str | None = None
    code: str | None = None  # of the warning that it needs; none if another one covers it


def assess(view: View, presences: Mapping[str, Presence], now: datetime, just_started: bool = False) -> Status:
    return _Assessment(view, presences, now, just_started).status()


class _Assessment:
    def __init__(self, view: View, presences: Mapping[str, Presence], now: datetime, just_started: bool) -> None:
        self._view, self._presences, self._now, self._just_started = view, presences, now, just_started
        self._reports = {name: presence.report for name, presence in presences.items() if presence.report}
        self._warnings: list[Alert] = []
        self._nodes: dict[str, NodeStatus] = {}
        self._by_pair: dict[tuple[str, str], list[tuple[str, _Verdict]]] = defaultdict(list)

    def status(self) -> Status:
        view = self._view
        self._nodes = {name: self._node(name) for name in sorted(view.topology.nodes)}
        for name in sorted(view.state.members.keys() - self._nodes.keys()):
            self._warn("node_undeclared", "warning", f"{name} has joined, but the topology does not have it", [name])
        slices, tunnels = [], []
        for name, entry in sorted(view.topology.slices.items()):
            own = [self._tunnel(name, pair) for pair in entry.tunnels()]
            slices.append(self._slice(name, own))
            tunnels += own
        for pair, verdicts in self._by_pair.items():
            self._warn_of_pair(pair, verdicts)
        warnings = sorted(self._warnings, key=lambda warning: warning.severity)
        return Status.of(view.state.revision, warnings, list(self._nodes.values()), slices, tunnels)

    def _warn(
        self, code: str, severity: Literal["warning", "error"], message: str, nodes: list[str], of: str | None = None
    ) -> None:
        fix = FIXES.get(code, FIXES["data_path"]).format(node=nodes[0] if nodes else "")
        self._warnings.append(
            Alert(code=code, severity=severity, message=_clean(message), fix=fix, nodes=nodes, slice=of)
        )

    def _node(self, name: str) -> NodeStatus:
        presence, facts = self._presences.get(name, Presence(None)), self._view.facts.get(name)
        report, verdict, expires = presence.report, self._judge_node(name), presence.certificate_expires
        if verdict.code:
            self._warn(
                verdict.code, "error" if verdict.state == "down" else "warning", f"{name}: {verdict.reason}", [name]
            )
        if expires and expires - self._now < CERTIFICATE_NOTICE:
            self._warn("certificate_expiring", "warning", f"{name}'s certificate ends on {expires:%Y-%m-%d}", [name])
        for warning in report.warnings if report else ():
            self._warn(warning.code, "warning", f"{name}: {warning.message}", [name])
        if report and report.guarantee_problem:
            self._warn("guarantee_not_enforced", "warning", f"{name}: {report.guarantee_problem}", [name])
        return NodeStatus(
            name=name,
            state=verdict.state,
            reason=_clean(verdict.reason) or None,
            address=str(self._view.topology.nodes[name].address),
            certificate_expires=expires,
            **facts.model_dump(include={"backend", "mode", "uplink", "uplink_mtu", "max_tunnels", "vfs"})
            if facts
            else {},
            **report.model_dump(include={"version", "applied_revision", "offload", "drops", "sas", "counted_at"})
            if report
            else {},
            tunnels=sum(len(part.tunnels) for part in report.slices.values()) if report else 0,
            offload_reason=_clean(report.why_not_better if report else "") or None,
        )

    def _judge_node(self, name: str) -> _Verdict:
        report, presence = self._reports.get(name), self._presences.get(name)
        if name not in self._view.state.members:
            return _Verdict("pending", "it has not joined", "node_not_joined")
        if report is None and presence and presence.lost:
            return _Verdict("down", f"its controller is not connected: {presence.lost}", "node_unreachable")
        if report is None and (presence or self._just_started):
            return _Verdict("pending", "its controller has not reported yet")
        if report is None:
            state: State = "down" if name in self._view.facts else "pending"
            return _Verdict(state, "its controller has not connected", "node_unreachable")
        if report.trouble and report.trouble.code != "starting":
            return _Verdict("down", report.trouble.message, report.trouble.code)
        if report.trouble or name not in self._view.facts:
            return _Verdict("pending", "its controller is starting")
        return _Verdict("up")

    def _part(self, name: str, node: str) -> SliceReport | None:
        """None until the node has applied the slice as it is now."""
        record, report = self._view.state.slices[name], self._reports.get(node)
        return report.slices.get(record.id) if report and report.applied_revision >= record.revision else None

    def _last_word(self, name: str, node: str) -> SliceReport:
        report = self._reports.get(node)
        return (report and report.slices.get(self._view.state.slices[name].id)) or SliceReport()

    def _tunnel(self, name: str, pair: tuple[str, str]) -> TunnelStatus:
        view = self._view
        ends = {
            node: end for node, peer in (pair, pair[::-1]) if (end := self._last_word(name, node).tunnels.get(peer))
        }
        verdict, security = self._judge_tunnel(name, pair, ends), view.topology.slices[name].security
        self._by_pair[pair].append((name, verdict))
        first = next(iter(ends.values()), TunnelReport())
        spis = [ends[node].outbound_spi if node in ends else first.inbound_spi for node in pair]
        ages, modes = (
            [end.key_age for end in ends.values() if end.key_age is not None],
            {e.offload for e in ends.values()},
        )
        return TunnelStatus(
            slice=name,
            nodes=list(pair),
            state=verdict.state,
            reason=_clean(verdict.reason) or None,
            kem=first.kem or security.kem,
            ecdh=first.ecdh or security.ecdh,
            epoch=min((end.epoch for end in ends.values()), default=0),
            spis=[f"{spi:#010x}" for spi in spis] if all(spis) else [],
            addresses=[str(view.state.slices[name].addresses.get(n, view.topology.nodes[n].address)) for n in pair],
            key_age=max(ages, default=None),
            next_rekey=min(
                (e.rekey_after - e.key_age for e in ends.values() if e.rekey_after and e.key_age is not None),
                default=None,
            ),
            offload="packet" if modes == {"packet"} else "crypto" if modes and "none" not in modes else "none",
            bytes=[ends[node].traffic.get("tx_bytes", 0) if node in ends else 0 for node in pair],
            drops=sum((Counter(end.drops) for end in ends.values()), Counter[str]()),
        )

    def _judge_tunnel(self, name: str, pair: tuple[str, str], ends: Mapping[str, TunnelReport]) -> _Verdict:
        security = self._view.topology.slices[name].security
        troubles = [(node, end, end.trouble) for node, end in ends.items() if end.trouble]
        failing = [(node, end, trouble) for node, end, trouble in troubles if trouble.code != "starting"]
        for host in sorted((self._nodes[each] for each in pair), key=lambda host: host.state):
            if host.state != "up":
                # A controller that is away stops no traffic, so only a report can say that the tunnel is down.
                state = host.state if failing or host.state == "pending" or host.name in self._reports else "degraded"
                return _Verdict(state, f"{host.name}: {host.reason}")
        if behind := next((node for node in pair if node not in ends or not self._part(name, node)), None):
            return _Verdict("pending", f"waiting for {behind} to apply it")
        is_cut_off = any(self._reports[node].channels.get(peer) for node, peer in (pair, pair[::-1]))
        for node, end, trouble in failing:
            state = "pending" if trouble.code == "no_keys" and not end.ever_up else "down"
            code = "no_channel" if is_cut_off and trouble.code != "probe_lost" else trouble.code
            return _Verdict(state, f"{node}: {trouble.message}", code)
        if troubles:
            return _Verdict("pending", troubles[0][2].message)
        if any((e.mtu, e.kem, e.ecdh) != (self._view.mtu(name), security.kem, security.ecdh) for e in ends.values()):
            return _Verdict("pending", "changing to its new MTU or algorithms", "no_channel" if is_cut_off else None)
        obstacle = next((end.rekey_problem for end in ends.values() if end.rekey_problem), "")
        if is_cut_off:
            return _Verdict("degraded", f"it carries traffic, but cannot rekey: {obstacle}", "no_channel")
        if max(end.key_age or 0 for end in ends.values()) > OVERDUE_FACTOR * security.rekey + OVERDUE_SECONDS:
            late = f"its keys are older than `rekey`, {format_duration(security.rekey)}"
            return _Verdict("degraded", f"{late}: {obstacle}" if obstacle else late, "rekey_overdue")
        return _Verdict("up")

    def _warn_of_pair(self, pair: tuple[str, str], verdicts: list[tuple[str, _Verdict]]) -> None:
        between, codes = " and ".join(pair), {verdict.code for _, verdict in verdicts}
        if codes == {"probe_lost"} and len(verdicts) > 1:
            self._warn("path_lost", "error", f"no slice's probes pass between {between}", list(pair))
            return
        if "no_channel" in codes:
            why = self._reports[pair[0]].channels.get(pair[1]) or self._reports[pair[1]].channels.get(pair[0])
            is_down = any(verdict.state == "down" for _, verdict in verdicts)
            self._warn(
                "no_channel", "error" if is_down else "warning", f"no channel between {between}: {why}", list(pair)
            )
        for name, verdict in verdicts:
            if verdict.code not in (None, "no_channel"):
                message = f"{name} between {between}: {verdict.reason}"
                self._warn(
                    verdict.code or "", "error" if verdict.state == "down" else "warning", message, list(pair), name
                )

    def _slice(self, name: str, tunnels: list[TunnelStatus]) -> SliceStatus:
        view = self._view
        entry, record, fits = view.topology.slices[name], view.state.slices[name], view.fit(name)
        endpoints = {key: self._endpoint(name, key) for key in entry.endpoints}
        if entry.mtu and fits and entry.mtu > fits.mtu and tunnels:
            self._warn("mtu_too_large", "warning", f"{name}: {fits.bottleneck}, which leaves {fits.mtu}", [], name)
        parts: list[tuple[str, str]] = [(t.state, f"{' to '.join(t.nodes)}: {t.reason}") for t in tunnels]
        parts += [(e.state, f"endpoint {key}: {e.reason}") for key, e in endpoints.items() if e.state != "waiting"]
        states = {state for state, _ in parts}
        state: State = "degraded" if states & {"down", "degraded"} else "pending" if "pending" in states else "up"
        if {tunnel.state for tunnel in tunnels} == {"down"} or {each.state for each in endpoints.values()} == {"down"}:
            state = "down"
        worst_first = (why for level in ("down", "degraded", "pending") for each, why in parts if each == level)
        return SliceStatus(
            name=name,
            state=state,
            reason=next(worst_first, None),
            tenant=entry.tenant,
            managed_by=record.managed_by,
            mtu=view.mtu(name),
            vni=record.vni,
            guarantee=self._guarantee(name) if entry.guaranteed else None,
            endpoints=endpoints,
            drops=sum((Counter(self._last_word(name, node).drops) for node in entry.members), Counter[str]()),
        )

    def _endpoint(self, name: str, key: str) -> EndpointStatus:
        endpoint = self._view.topology.slices[name].endpoints[key]
        node, part = self._nodes[endpoint.node], self._part(name, endpoint.node)
        if not part or key not in part.endpoints:
            state: State = "pending" if node.state != "down" else "down" if node.name in self._reports else "degraded"
            reason = f"{node.name}: {node.reason}" if node.reason else f"waiting for {node.name} to apply it"
            return EndpointStatus(state=state, reason=reason, node=node.name, port=endpoint.port)
        found = part.endpoints[key]
        if found.state == "down":
            self._warn("endpoint_down", "error", f"{name}/{key} on {node.name}: {found.reason}", [node.name], name)
        details = {field: _clean(getattr(found, field)) or None for field in ("reason", "interface", "pci", "mac")}
        return EndpointStatus(state=found.state, node=node.name, port=endpoint.port, **details)

    def _guarantee(self, name: str) -> Guarantee:
        entry = self._view.topology.slices[name]
        for node in entry.members:
            problem = (
                self._reports[node].guarantee_problem if self._part(name, node) else "it has not applied the slice"
            )
            if problem:
                return Guarantee(
                    rate=format_rate(entry.guaranteed), state="booked", reason=_clean(f"{node}: {problem}")
                )
        return Guarantee(rate=format_rate(entry.guaranteed), state="enforced")


def _clean(text: str | None) -> str:
    """A node's words reach terminals and pages."""
    return printable(text or "", LONGEST_REASON)
