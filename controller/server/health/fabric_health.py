"""Builds the status document from the intent and the nodes' reports, and keeps it up to date. No I/O.

A warning is raised for a cause, and not for what follows from it. A node that is down gets a warning and its tunnels do
not. A lost channel or path gets a warning, and the slices that cross it do not.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from pqslice.common.incremental import changed_keys
from pqslice.controller.protocol.report import Report, SliceReport
from pqslice.controller.protocol.warning_codes import WarningCode
from pqslice.controller.server.health import events, node_health, removal_health, server_health, tunnel_health
from pqslice.controller.server.health.events import PendingEvents
from pqslice.controller.server.health.inputs import StatusInputs
from pqslice.controller.server.health.presences import NodePresence
from pqslice.controller.server.health.quick_check import is_plainly_up
from pqslice.controller.server.health.revision_waits import PartRevisions, RevisionWaits
from pqslice.controller.server.health.slice_health import SliceAssessment, StaleParts, assess_slice, reassess_slice
from pqslice.controller.server.health.slice_reports import NodeEvidence, SliceReports
from pqslice.controller.server.health.status import Alert, DeletionStatus, NodeStatus, ServerStatus, SliceStatus, Status
from pqslice.controller.server.health.tunnel_health import NodePair
from pqslice.controller.server.health.warnings import list_names, make_warning
from pqslice.controller.server.intent.changes import changes_between
from pqslice.controller.server.intent.view import View
from pqslice.controller.server.pki import ca_rotation

NODE_REVIEW_SECONDS = 600  # all nodes are assessed this often, because their certificates age
# If one change creates more slices than this, they are left to come up before they are assessed unasked.
MAX_NEW_SLICES_ASSESSED_AT_ONCE = 16
SECONDS_TO_COME_UP = 2
CLOCK_JUMP_SECONDS = 2  # a larger change of a node's clock moves the times at which its rekeys are overdue


def reports_by_node(presences: Mapping[str, NodePresence]) -> dict[str, Report]:
    """The latest report of each connected node that has sent one."""
    return {node: presence.report for node, presence in presences.items() if presence.report}


def ca_rotation_progress(presences: Mapping[str, NodePresence]) -> dict[str, ca_rotation.NodeProgress]:
    """For each reporting node, how far it has come in a change of the root CA."""
    return {
        node: ca_rotation.NodeProgress(presence.fingerprint, presence.root, presence.report.roots)
        for node, presence in presences.items()
        if presence.report
    }


class Assessor:
    """Keeps the status, and assesses again only the nodes, slices, tunnels and endpoints whose inputs have changed.

    `update` assesses the nodes and marks what is stale in the slices. A slice is assessed when it is next asked for, or
    by `assess_slices`. A new assessor assesses everything, and the tests compare the two ways.
    """

    _inputs: StatusInputs

    def __init__(self, part_revisions: PartRevisions | None = None) -> None:
        self.part_revisions = part_revisions or PartRevisions()
        self._has_inputs = False
        self._evidence = NodeEvidence()
        self._waits = RevisionWaits(self.part_revisions)
        self._events = PendingEvents()

        self._node_warnings: dict[str, list[Alert]] = {}  # only for the nodes that have any
        self._servers_missed: dict[str, list[str]] = {}  # by node, the servers that it cannot reach, if any
        self._nodes_reviewed_at = -math.inf

        # These are by slice name.
        self._slices: dict[str, SliceAssessment] = {}
        self._stale: dict[str, StaleParts | None] = {}  # None if all of the slice is stale
        self._coming_up: set[str] = set()
        self._coming_up_until = -math.inf
        self._slices_with_warnings: dict[str, SliceAssessment] = {}
        self._overdue_at: dict[str, float] = {}
        self._next_overdue_at = math.inf  # no entry of `_overdue_at` is earlier
        self._names_by_id: dict[str, str] = {}
        self._tunnel_counts = Counter[NodePair]()

        # Each of these is None while it has to be put together again.
        self._slice_warnings: list[Alert] | None = None
        self._status: Status | None = None
        self._warnings_in_journal: list[Alert] = []

    def assess(self, inputs: StatusInputs, changed_nodes: Iterable[str] | None = None) -> Status:
        """Returns the status for new inputs. `update` explains the arguments."""
        self.update(inputs, changed_nodes)
        return self.status()

    def update(self, inputs: StatusInputs, changed_nodes: Iterable[str] | None = None) -> None:
        """Takes new inputs. `changed_nodes` are those whose presences may have changed, and None stands for all."""
        earlier = self._inputs if self._has_inputs else None
        self._inputs = inputs
        self._has_inputs = True
        self._waits.applied_revision = inputs.applied_revision or inputs.reported_revision

        nodes = set(changed_nodes or ())
        is_review_due = inputs.clock > self._nodes_reviewed_at + NODE_REVIEW_SECONDS
        if earlier is None or changed_nodes is None or is_review_due or inputs.just_started != earlier.just_started:
            self._nodes_reviewed_at = inputs.clock
            nodes.update(self._evidence.statuses, self._evidence.reports, inputs.presences)
            nodes.update(inputs.view.topology.nodes, inputs.view.state.members)
        if earlier is None:
            self._mark_new_slices()
        elif inputs.view is not earlier.view:
            nodes |= self._take_view_change(earlier.view, inputs.view)
        for name in sorted(nodes):
            self._assess_node(name)
        for name in self._waits.take_slices_with_progress():
            self._stale_parts(name)
        self._mark_overdue_slices()

    def assess_slices(self, until: float) -> bool:
        """Assesses stale slices until the monotonic clock reaches `until`. Returns whether none is due any more."""
        if self._inputs.clock > self._coming_up_until:
            self._coming_up = set()
        for name in list(self._stale):
            if name not in self._coming_up:
                self._assess_slice(name)
                if time.monotonic() > until:
                    return False
        return True

    def node(self, name: str) -> NodeStatus | None:
        return self._evidence.statuses.get(name)

    def assessment(self, name: str) -> SliceAssessment:
        if name in self._stale:
            self._assess_slice(name)
        return self._slices[name]

    def is_as_expected(self, name: str) -> bool:
        """Like `SliceStatus.is_as_expected`, but a new slice that is plainly up is left for `assess_slices`."""
        if name not in self._slices:
            reports = SliceReports(self._inputs.view, name, self._evidence, self._waits, self._inputs.clock)
            if is_plainly_up(reports):
                return True
        return self.assessment(name).status.is_as_expected

    def assess_in(self, view: View, name: str) -> SliceStatus:
        """Assesses one slice of another view, from the present reports. Nothing is kept."""
        inputs = self._inputs.with_view(view)
        statuses = {node: node_health.assess_node(node, inputs).status for node in view.topology.slices[name].nodes}
        evidence = NodeEvidence(statuses, self._evidence.reports, self._evidence.clock_offsets)
        waits = RevisionWaits(PartRevisions())
        waits.applied_revision = self._waits.applied_revision
        return assess_slice(SliceReports(view, name, evidence, waits, inputs.clock)).status

    def status(self) -> Status:
        for name in list(self._stale):
            self._assess_slice(name)
        servers = self._servers()
        deleting = self._deletions()
        warnings = self._warnings(servers, deleting)
        revision = self._inputs.view.state.revision
        kept = self._status
        if kept and (kept.revision, kept.servers, kept.deleting, kept.warnings) == (
            revision,
            servers,
            deleting,
            warnings,
        ):
            return kept
        nodes = self._evidence.statuses
        assessments = [self._slices[name] for name in sorted(self._slices)]
        self._status = Status.of(
            revision=revision,
            warnings=warnings,
            nodes=[nodes[name] for name in sorted(nodes)],
            slices=[assessment.status for assessment in assessments],
            tunnels=list(itertools.chain.from_iterable(assessment.tunnels.values() for assessment in assessments)),
            servers=servers,
            deleting=deleting,
        )
        return self._status

    def take_events(self) -> list[events.JournalEntry]:
        """The events since the last call."""
        warnings = self._warnings(self._servers(), self._deletions())
        if warnings != self._warnings_in_journal:
            self._events.add(events.warning_events(self._warnings_in_journal, warnings), self._inputs.view.state)
            self._warnings_in_journal = warnings
        return self._events.take()

    # What a change makes stale

    def _stale_parts(self, name: str) -> StaleParts:
        """Marks a slice as stale. The caller adds to the result which of its tunnels and endpoints are."""
        if name not in self._slices:
            return StaleParts()
        return self._stale.setdefault(name, StaleParts()) or StaleParts()

    def _mark_new_slices(self) -> None:
        for name, record in self._inputs.view.state.slices.items():
            self._names_by_id[record.id] = name
            self._stale[name] = None

    def _take_view_change(self, old: View, new: View) -> set[str]:
        """Marks the slices that differ between two views, and returns the nodes that do."""
        self._events.add(events.intent_events(old.state, new.state), new.state, old.state)
        change = changes_between(old, new)
        self._let_come_up([name for name in change.slices if name not in old.state.slices])
        for name, slice_change in change.slices.items():
            old_record = old.state.slices.get(name)
            record = new.state.slices.get(name)
            if old_record and (record is None or record.id != old_record.id):
                del self._names_by_id[old_record.id]
                self._stale.pop(name, None)
                self._store_assessment(name, None)
                self.part_revisions.on_slice_changed(name)
            if record is None:
                continue
            self._names_by_id[record.id] = name
            if old_record and slice_change and slice_change.only_endpoints:
                self.part_revisions.on_endpoints_changed(name, old_record, record, slice_change.endpoints)
                self._stale_parts(name).endpoints.update(slice_change.endpoints)
                continue
            self._stale[name] = None
            if old_record and old_record.revision != record.revision:
                self.part_revisions.on_slice_changed(name)
        for slice_id in changed_keys(old.state.switches, new.state.switches):
            self._stale_parts(self._names_by_id.get(slice_id, ""))
        for key in changed_keys(old.state.revoked_clients, new.state.revoked_clients):
            revoked = new.state.revoked_clients.get(key) or old.state.revoked_clients[key]
            self._stale_parts(self._names_by_id.get(revoked.slice_id, ""))
        if old.state.tokens != new.state.tokens:  # an edge client's reason says whether it has a token
            for token_id in changed_keys(old.state.tokens, new.state.tokens):
                token = new.state.tokens.get(token_id) or old.state.tokens[token_id]
                self._stale_parts(token.name.partition("/")[0] if token.role == "client" else "")
        return {*change.changed_nodes, *changed_keys(old.state.cordons, new.state.cordons)}

    def _let_come_up(self, new_slices: list[str]) -> None:
        """A slice changes with each report while it comes up, so most assessments would be out of date at once."""
        if len(new_slices) > MAX_NEW_SLICES_ASSESSED_AT_ONCE:
            self._coming_up = set(new_slices)
            self._coming_up_until = self._inputs.clock + SECONDS_TO_COME_UP

    def _mark_report_change(self, node: str, old: Report, new: Report) -> None:
        if changed_peers := changed_keys(old.channels, new.channels):
            pairs = [tunnel_health.pair_of(node, peer) for peer in changed_peers]
            for name in self._slices_on(node):
                tunnels = self._slices[name].tunnels if name in self._slices else {}
                if affected := [pair for pair in pairs if pair in tunnels]:
                    self._stale_parts(name).tunnels.update(affected)

        own_slices = self._slices_on(node)
        for slice_id in changed_keys(old.slices, new.slices):
            name = self._names_by_id.get(slice_id, "")
            if name in own_slices:
                self._mark_slice_report_change(name, node, old.slices.get(slice_id), new.slices.get(slice_id))

    def _mark_slice_report_change(self, name: str, node: str, old: SliceReport | None, new: SliceReport | None) -> None:
        if old is None or new is None or old.refusal != new.refusal:
            self._stale[name] = None
            return
        stale = self._stale_parts(name)
        stale.endpoints.update(changed_keys(old.endpoints, new.endpoints))
        stale.tunnels.update(tunnel_health.pair_of(node, peer) for peer in changed_keys(old.tunnels, new.tunnels))

    def _mark_overdue_slices(self) -> None:
        clock = self._inputs.clock
        if clock < self._next_overdue_at:
            return
        for name in [name for name, overdue_at in self._overdue_at.items() if overdue_at <= clock]:
            del self._overdue_at[name]
            self._stale[name] = None
        # The search visits every slice, so it is made at most once a second.
        self._next_overdue_at = max(clock + 1, min(self._overdue_at.values(), default=math.inf))

    def _slices_on(self, node: str) -> Mapping[str, object]:
        return self._inputs.view.slices_on.get(node, {})

    # Assessing

    def _assess_node(self, name: str) -> None:
        evidence = self._evidence
        old_status = evidence.statuses.pop(name, None)
        old_report = evidence.reports.pop(name, None)
        old_offset = evidence.clock_offsets.pop(name, 0)
        self._node_warnings.pop(name, None)
        self._servers_missed.pop(name, None)

        presence = self._inputs.presences.get(name)
        report = presence.report if presence else None
        if presence and report:
            evidence.reports[name] = report
            evidence.clock_offsets[name] = presence.clock_offset
            if report.unreachable:
                self._servers_missed[name] = report.unreachable
        status = None
        if name in self._inputs.view.topology.nodes:
            assessment = node_health.assess_node(name, self._inputs)
            status = assessment.status
            evidence.statuses[name] = status
            if assessment.warnings:
                self._node_warnings[name] = assessment.warnings
        elif name in self._inputs.view.state.members:
            self._node_warnings[name] = [node_health.undeclared_warning(name)]
        if status != old_status:
            self._status = None
            self._events.add(events.node_events(name, old_status, status), self._inputs.view.state)

        has_regressed = self._waits.take_regression(name)
        has_clock_jumped = abs(evidence.clock_offsets.get(name, 0) - old_offset) > CLOCK_JUMP_SECONDS
        if has_regressed or has_clock_jumped or _summary(old_status, old_report) != _summary(status, report):
            self._stale.update(dict.fromkeys(self._slices_on(name)))
        elif old_report and report:
            self._mark_report_change(name, old_report, report)

    def _assess_slice(self, name: str) -> None:
        inputs = self._inputs
        stale_parts = self._stale.pop(name)
        self._coming_up.discard(name)
        old = self._slices.get(name)
        reports = SliceReports(inputs.view, name, self._evidence, self._waits, inputs.clock)
        new = reassess_slice(reports, old, stale_parts) if old and stale_parts else assess_slice(reports)
        self._events.add(events.tunnel_events(old.tunnels if old else {}, new.tunnels), inputs.view.state)
        self._events.add(events.slice_events(old.status if old else None, new.status), inputs.view.state)
        self._store_assessment(name, new)

    def _store_assessment(self, name: str, new: SliceAssessment | None) -> None:
        """Replaces a slice's assessment, or with None forgets the slice."""
        self._status = None
        old = self._slices.pop(name, None)
        old_tunnels = old.tunnels if old else {}
        new_tunnels = new.tunnels if new else {}
        for pair in changed_keys(old_tunnels, new_tunnels):
            if difference := (pair in new_tunnels) - (pair in old_tunnels):
                self._tunnel_counts[pair] += difference
                self._slice_warnings = None
        if self._slices_with_warnings.pop(name, None):
            self._slice_warnings = None
        self._overdue_at.pop(name, None)
        if new is None:
            return
        self._slices[name] = new
        if new.has_warnings:
            self._slices_with_warnings[name] = new
            self._slice_warnings = None
        self._overdue_at[name] = new.overdue_at
        self._next_overdue_at = min(self._next_overdue_at, new.overdue_at)

    # The parts of the status that concern the whole fabric

    def _servers(self) -> list[ServerStatus]:
        inputs = self._inputs
        return server_health.assess_servers(inputs.view.state, self._servers_missed, inputs.unreachable_servers)

    def _deletions(self) -> list[DeletionStatus]:
        return removal_health.assess_deletions(self._inputs.view.state, self._waits.applied_revision)

    def _warnings(self, servers: list[ServerStatus], deletions: list[DeletionStatus]) -> list[Alert]:
        """Errors come first. Among equals, nodes come before servers and slices, whose problems they may cause."""
        inputs = self._inputs
        nodes = self._evidence.statuses
        warnings = [warning for name in sorted(self._node_warnings) for warning in self._node_warnings[name]]
        # Where two nodes are cabled to each other, one loses its carrier when the other's uplink is set down.
        warnings.sort(key=lambda warning: warning.code == WarningCode.UPLINK_NO_CARRIER)
        if inputs.store_problem:
            warnings.append(inputs.store_problem)
        warnings += server_health.deployment_warnings(inputs.view.state, self._waits.applied_revision, servers)
        warnings += _ca_rotation_warnings(inputs)
        warnings += removal_health.deletion_warnings(deletions, nodes)
        warnings += removal_health.revocation_warnings(
            inputs.view.state, self._waits.applied_revision, nodes, self._names_by_id
        )
        if self._slice_warnings is None:
            assessments = dict(sorted(self._slices_with_warnings.items()))
            problems = {name: assessment.tunnel_problems for name, assessment in assessments.items()}
            self._slice_warnings = [warning for assessment in assessments.values() for warning in assessment.warnings]
            self._slice_warnings += tunnel_health.pair_warnings(problems, self._tunnel_counts)
        warnings += self._slice_warnings
        warnings.sort(key=lambda warning: warning.severity != "error")
        return warnings


def _summary(status: NodeStatus | None, report: Report | None) -> list[object]:
    """The facts about a node as a whole that the health of all of its slices depends on."""
    of_status = (
        [status.state, status.summary, status.is_away, status.unknown_since, status.uplink_state] if status else []
    )
    return [*of_status, report.guarantee_problem if report else None]


def _ca_rotation_warnings(inputs: StatusInputs) -> Iterator[Alert]:
    state = inputs.view.state
    for node in state.nodes_left_behind:
        yield make_warning(WarningCode.CA_LEFT_BEHIND, f"{node} was away while the CA changed", [node])
    rotation = state.head.rotation
    if not rotation:
        return
    message = f"the change of CA is {'being undone' if rotation.is_aborted else rotation.phase}"
    awaited = ca_rotation.waiting_for(state, ca_rotation_progress(inputs.presences))
    if awaited:
        message += f", and waits for {list_names(awaited)}"
    yield make_warning(WarningCode.CA_ROTATION, message)
