"""The one health model: intent and the nodes' reports in, status out. Pure.

A warning is raised for a cause and not for what follows from it: a node that is down hides its tunnels, and a
lost channel or path hides the slices that cross it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from pqslice.common.derived import changed_keys
from pqslice.controller.protocol import Report, State
from pqslice.controller.server import rotation
from pqslice.controller.server.alerts import Verdict, alert, clean, some_of
from pqslice.controller.server.slice_health import Judge, Judged
from pqslice.controller.server.state import REVOKED
from pqslice.controller.server.status import Alert, NodeStatus, ServerStatus, Status
from pqslice.controller.server.view import View
from pqslice.controller.topology.units import format_duration

CERTIFICATE_NOTICE = timedelta(days=30)
MOST_SKEW = 300  # seconds; a new certificate is refused by a clock that is an hour behind


@dataclass(frozen=True)
class Presence:
    """A node's connection to this server."""

    report: Report | None
    certificate_expires: datetime | None = None
    lost: str = ""  # why it ended
    code: str = "node_unreachable"
    skew: float = 0  # how far its clock is ahead of ours
    fingerprint: str = ""
    root: str = ""  # the fingerprint of the one that its certificate is under


@dataclass(frozen=True)
class Evidence:
    view: View
    presences: Mapping[str, Presence]
    now: datetime
    just_started: bool = False
    store_problem: Alert | None = None

    @property
    def reports(self) -> dict[str, Report]:
        return {name: presence.report for name, presence in self.presences.items() if presence.report}


class Assessor:
    """Judges again only the slices that are not up, or of which there is news. A new one judges them all."""

    def __init__(self) -> None:
        self._judged: dict[str, Judged] = {}
        self._last: tuple[View, Mapping[str, Report], Mapping[str, object]] | None = None

    def assess(self, evidence: Evidence) -> Status:
        view, reports = evidence.view, evidence.reports
        warnings: list[Alert] = []
        nodes = {name: _node(name, evidence, warnings) for name in sorted(view.topology.nodes)}
        judge = Judge(view, nodes, reports)
        for name in self._in_doubt(view, reports, nodes):
            self._judged.pop(name, None)
            self._judged |= {name: judge(name)} if name in view.topology.slices else {}
        judged = [self._judged[name] for name in sorted(self._judged)]
        servers = _servers(view, reports)
        warnings += [*_of_the_fabric(evidence, servers), *(warning for each in judged for warning in each.warnings)]
        warnings += _of_pairs(judged, reports) if any(each.status.state != "up" for each in judged) else ()
        return Status.of(
            view.state.revision,
            sorted(warnings, key=lambda warning: warning.severity),
            list(nodes.values()),
            [each.status for each in judged],
            [tunnel for each in judged for tunnel in each.tunnels],
            servers,
        )

    def _in_doubt(self, view: View, reports: Mapping[str, Report], nodes: Mapping[str, NodeStatus]) -> Iterable[str]:
        def condition(node: NodeStatus) -> object:
            report = reports.get(node.name)
            return node.state, node.reason, report and (report.channels, report.guarantee_problem)

        conditions = {name: condition(node) for name, node in nodes.items()}
        last, self._last = self._last, (view, reports, conditions)
        if not last or not view.has_the_ground_of(last[0]) or view.facts != last[0].facts:
            return {*self._judged, *view.topology.slices}
        last_view, last_reports, last_conditions = last
        names = {name for name, each in self._judged.items() if each.status.state != "up"}
        names.update(changed_keys(last_view.state.slices, view.state.slices))
        names.update(*(view.slices_on.get(node, ()) for node in changed_keys(last_conditions, conditions)))
        pairs = ((last_reports[node], report) for node, report in reports.items() if node in last_reports)
        if ids := {each for before, after in pairs for each in changed_keys(before.slices, after.slices)}:
            names.update(name for name, record in view.state.slices.items() if record.id in ids)
        return names


def _node(name: str, evidence: Evidence, warnings: list[Alert]) -> NodeStatus:
    presence, facts = evidence.presences.get(name, Presence(None)), evidence.view.facts.get(name)
    report, verdict, expires = presence.report, _judge_node(name, evidence), presence.certificate_expires
    if verdict.code:
        warnings.append(alert(verdict.code, f"{name}: {verdict.reason}", [name], verdict.severity))
    if expires and expires - evidence.now < CERTIFICATE_NOTICE and verdict.code != "clock":
        warnings.append(alert("certificate_expiring", f"{name}'s certificate ends on {expires:%Y-%m-%d}", [name]))
    if abs(presence.skew) > MOST_SKEW:
        gap = f"{format_duration(round(abs(presence.skew) / 60) * 60)} {'ahead of' if presence.skew > 0 else 'behind'}"
        warnings.append(alert("clock", f"{name}: its clock is {gap} the server's", [name]))
    for warning in report.warnings if report else ():
        warnings.append(alert(warning.code, f"{name}: {warning.message}", [name]))
    if report and report.guarantee_problem:
        warnings.append(alert("guarantee_not_enforced", f"{name}: {report.guarantee_problem}", [name]))
    stored = ("backend", "mode", "uplink", "uplink_mtu", "max_tunnels", "vfs")
    reported = ("version", "applied_revision", "offload", "drops", "sas", "counted_at")
    return NodeStatus(
        name=name,
        state=verdict.state,
        reason=clean(verdict.reason) or None,
        address=str(evidence.view.topology.nodes[name].address),
        certificate_expires=expires,
        **{key: getattr(facts, key) for key in stored if facts},
        **{key: getattr(report, key) for key in reported if report},
        tunnels=sum(len(part.tunnels) for part in report.slices.values()) if report else 0,
        offload_reason=clean(report.why_not_better if report else "") or None,
    )


def _judge_node(name: str, evidence: Evidence) -> Verdict:
    view, presence = evidence.view, evidence.presences.get(name)
    report = presence.report if presence else None
    if name not in view.state.members:
        return Verdict("pending", "it has not joined", "node_not_joined")
    if report is None and presence and presence.lost:
        return Verdict("down", f"its controller is not connected: {presence.lost}", presence.code)
    if report is None and (presence or evidence.just_started):
        return Verdict("pending", "its controller has not reported yet")
    if report is None:
        state: State = "down" if name in view.facts else "pending"
        return Verdict(state, "its controller has not connected", "node_unreachable")
    if report.trouble and report.trouble.code != "starting":
        return Verdict("down", report.trouble.message, report.trouble.code)
    if report.trouble or name not in view.facts:
        return Verdict("pending", "its controller is starting")
    return Verdict("up")


def _servers(view: View, reports: Mapping[str, Report]) -> list[ServerStatus]:
    """As the nodes find them."""
    servers = []
    for address, server in sorted(view.state.servers.items()):
        cut_off = sorted(node for node, report in reports.items() if address in report.unreachable)
        state: State = "up" if not cut_off else "down" if len(cut_off) == len(reports) else "degraded"
        reason = f"it cannot be reached from {some_of(cut_off)}" if cut_off else None
        details = {"version": server.version, "store_address": server.store_address}
        servers.append(ServerStatus(address=address, state=state, reason=reason, **details))
    return servers


def _of_the_fabric(evidence: Evidence, servers: list[ServerStatus]) -> Iterator[Alert]:
    state, reports = evidence.view.state, evidence.reports
    yield from filter(None, [evidence.store_problem])
    for name in sorted(state.members.keys() - state.nodes.keys()):
        yield alert("node_undeclared", f"{name} has joined, but the topology does not have it", [name])
    if lost := [f"{server.address}: {server.reason}" for server in servers if server.reason]:
        yield alert("server_unreachable", f"the server at {'; '.join(lost)}")
    for key, hold in state.holds.items():
        applied = {node: reports[node].applied_revision if node in reports else 0 for node in hold.nodes}
        behind = [node for node in hold.nodes if node in state.members and applied[node] < hold.revision]
        if key.startswith(REVOKED) and behind:
            yield alert("removal_pending", f"the old {key} is still trusted by {some_of(behind)}", behind)
    if under_way := state.head.rotation:
        awaited = some_of(rotation.awaited(state, standings(evidence.presences)))
        yield alert(
            "ca_rotation", f"the change of CA is {under_way.phase}" + f", and waits for {awaited}" * bool(awaited)
        )


def standings(presences: Mapping[str, Presence]) -> dict[str, rotation.Standing]:
    return {
        name: rotation.Standing(each.fingerprint, each.root, each.report.roots)
        for name, each in presences.items()
        if each.report
    }


def _of_pairs(judged: list[Judged], reports: Mapping[str, Report]) -> Iterator[Alert]:
    by_pair: dict[tuple[str, str], dict[str, Verdict]] = defaultdict(dict)
    for each in judged:
        for pair, verdict in each.verdicts.items():
            by_pair[pair][each.status.name] = verdict
    for pair, verdicts in by_pair.items():
        between, codes = " and ".join(pair), {verdict.code for verdict in verdicts.values()}
        if codes == {"probe_lost"} and len(verdicts) > 1:
            yield alert("path_lost", f"no slice's probes pass between {between}", pair, "error")
            continue
        if "no_channel" in codes:
            why = reports[pair[0]].channels.get(pair[1]) or reports[pair[1]].channels.get(pair[0])
            severity = min(verdict.severity for verdict in verdicts.values())
            yield alert("no_channel", f"no channel between {between}: {why}", pair, severity)
        for name, verdict in verdicts.items():
            if verdict.code and verdict.code != "no_channel":
                yield alert(verdict.code, f"{name} between {between}: {verdict.reason}", pair, verdict.severity, name)
