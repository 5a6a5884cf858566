"""The server's core: the store, the nodes' latest reports, and the status that follows from both.

Every change that a user, a node or OVN asks for goes through `Service.change`, which checks, stores and audits it.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from pqslice.common.notifications import ChangeNotifier, Trigger
from pqslice.controller.protocol.crypto_report import Handshake
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.protocol.warning_codes import WarningCode
from pqslice.controller.server.audit import entries as audit
from pqslice.controller.server.audit.values import changed_values
from pqslice.controller.server.auth.tokens import Caller
from pqslice.controller.server.health.monitor import HealthMonitor
from pqslice.controller.server.health.presences import AppliedRevisions, NodePresence, Presences
from pqslice.controller.server.health.readings import Readings
from pqslice.controller.server.health.status import Alert, Status
from pqslice.controller.server.health.warnings import make_warning
from pqslice.controller.server.intent import allocation, diff
from pqslice.controller.server.intent.diff import Change, Unreached
from pqslice.controller.server.intent.intent_cache import IntentCache
from pqslice.controller.server.intent.view import View
from pqslice.controller.server.store.database import Store
from pqslice.controller.server.store.integrity import ProgressNote
from pqslice.controller.server.store.state import State

log = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    """What a change did, or in a dry run what it would do."""

    result: Result  # what the edit returned
    changes: list[Change]
    unreached: list[Unreached]  # the slices that override a default that the change altered
    state: State  # after the change
    affected_nodes: set[str]  # the nodes of the changed slices, before and after the change


class Service:
    """The state that the API, the node connections, OVN synchronisation and the background tasks share."""

    def __init__(self, progress: ProgressNote) -> None:
        self._reassess = Trigger()
        self.send_intents = Trigger()
        self.store_changed = ChangeNotifier(self._on_store_change)  # of the store's state or availability
        self.store = Store(self.store_changed, progress)
        self.presences = Presences()  # each node's connection and latest report, by node
        self.health = HealthMonitor(self.presences, self._reassess, lambda: self.view, self._store_problem)
        self.status_assessed = self.health.assessed  # notified after each assessment of the status
        self.journal = self.health.journal
        self.relay_handshakes: dict[str, Handshake] = {}  # of the open subscription to each other server
        self._archive_problems: dict[str, str] = {}  # by archive
        self._view: View | None = None
        self._draft_view: View | None = None  # of the latest draft since `_view`
        self._intents: IntentCache | None = None

    def _on_store_change(self) -> None:
        self.send_intents()  # first, so that the nodes are at work while the server assesses the change
        self._reassess()

    @property
    def state(self) -> State:
        return self.store.state

    @property
    def view(self) -> View:
        """The view of the present state. It is cached, and built incrementally from the previous view."""
        if self._view is None or self._view.state is not self.state:
            draft_view = self._draft_view
            self._view = draft_view if draft_view and draft_view.state is self.state else View(self.state, self._view)
            self._draft_view = None
        return self._view

    def intent(self, node: str) -> Intent:
        """The node's whole intent at the present revision. Only what has changed since the last call is built anew."""
        if self._intents is None:
            self._intents = IntentCache(self.view)
        return self._intents.intent(self.view, node)

    def _view_of(self, state: State) -> View:
        """The view of the present state, or of a draft that holds the earlier changes of a batch."""
        stored_view = self.view
        if state is stored_view.state:
            return stored_view
        if self._draft_view is None or self._draft_view.state is not state:
            self._draft_view = View(state, self._draft_view or stored_view)
        return self._draft_view

    @property
    def status(self) -> Status:
        """The present status, without counters and key ages. `health` has quicker ways to get one node or slice."""
        return self.health.status

    def readings(self) -> Readings:
        """Adds the counters and key ages to entries of the present status."""
        return Readings(self.view, self.presences)

    def _store_problem(self) -> Alert | None:
        if not self.store.is_ready:
            return make_warning(WarningCode.STORE_UNAVAILABLE, "this server's store is not running, or has no quorum")
        if self.store.has_old_format:
            message = "the store keeps its old format for a server that is not upgraded"
            return make_warning(WarningCode.UPGRADE_PENDING, message)
        if self._archive_problems:
            return make_warning(WarningCode.NOT_ARCHIVING, "; ".join(self._archive_problems.values()))
        return None

    def set_presence(self, node: str, presence: NodePresence | None) -> None:
        """Records the latest report or the disconnection of one of this server's nodes. None forgets the node."""
        self.presences.set(node, presence)

    def away_nodes(self) -> set[str]:
        """The cordoned nodes that are not up. A request that asks to wait does not wait for them."""
        statuses = {name: self.health.node(name) for name in self.state.cordons}
        return {name for name, status in statuses.items() if status is None or status.is_away}

    def have_applied_unless_away(self, nodes: Iterable[str], revision: int) -> bool:
        """Like `have_applied`, for a request that waits. It is not fit for deciding that something is safe."""
        return self.have_applied(set(nodes) - self.away_nodes(), revision)

    def set_archive_problem(self, archive: str, problem: str) -> None:
        """Records why the audit trail's export or the evidence's history cannot be written. An empty text ends that."""
        if problem == self._archive_problems.get(archive, ""):
            return
        if problem:
            log.warning("%s", problem)
            self._archive_problems[archive] = problem
        else:
            del self._archive_problems[archive]
        self._reassess()

    def have_applied(self, nodes: Iterable[str], revision: int) -> bool:
        """Whether all of these nodes have applied `revision`. Nodes that have not joined are ignored."""
        applied = self._applied_revisions()
        return all(applied.get(node, 0) >= revision for node in nodes if node in self.state.members)

    def _applied_revisions(self) -> Mapping[str, int]:
        return AppliedRevisions(self.presences)

    async def change(
        self,
        caller: Caller,
        action: str,
        target: str,
        edit: Callable[[State], Result],
        dry_run: bool = False,
        in_any_format: bool = False,
        confirm: bool = False,
    ) -> Outcome[Result]:
        """Applies `edit` to a draft of the state, then checks, audits and stores the draft in one transaction.

        If any step raises, nothing is stored. `action` and `target` describe the change in the audit trail. `edit` may
        be called more than once; `Store.change` says when. The last three arguments are passed on to the store.
        """
        is_audited = False

        def edit_and_check(before: State, draft: State) -> Outcome[Result]:
            nonlocal is_audited
            result = edit(draft)
            if not draft.has_same_intent(before):
                checked_view = allocation.check_and_complete(
                    self._view_of(before),
                    draft,
                    self._applied_revisions(),
                    caller.confined_tenant,
                    is_attachment=caller.is_attaching,
                )
                if not dry_run:
                    self._draft_view = checked_view
            changes = diff.changes_between(before, draft)
            is_audited = _needs_audit_entry(before, draft)
            if is_audited and not dry_run:
                values = changed_values(before, draft, changes, caller.tenant)
                audit.record(draft, caller, action, target, changes, values)
            return Outcome(
                result=result,
                changes=changes,
                unreached=diff.unreached_slices(before, draft),
                state=draft,
                affected_nodes=_affected_nodes(before, draft, changes),
            )

        outcome, state = await self.store.change_from(
            edit_and_check, dry_run=dry_run, in_any_format=in_any_format, confirm=confirm
        )
        if is_audited and not dry_run:
            log.info("%s %s", action, target, extra={"actor": caller.name, "revision": state.revision})
            _log_change_counts(action, outcome)
        return outcome


def _log_change_counts(action: str, outcome: Outcome[Result]) -> None:
    if not log.isEnabledFor(logging.DEBUG):
        return
    counts = Counter(change.action for change in outcome.changes)
    log.debug(
        "change committed",
        extra={
            "revision": outcome.state.revision,
            "action": action,
            "creates": counts["create"],
            "updates": counts["update"],
            "deletes": counts["delete"],
            "affected_nodes": len(outcome.affected_nodes),
        },
    )


def _needs_audit_entry(before: State, after: State) -> bool:
    """Changes to these tables are audited too, although they make no new revision."""
    tables = ("tokens", "used_ports", "kubernetes")
    return after.revision != before.revision or any(getattr(after, name) != getattr(before, name) for name in tables)


def _affected_nodes(before: State, after: State, changes: list[Change]) -> set[str]:
    nodes: set[str] = set()
    names = [change.name for change in changes]
    names += (endpoint.slice_name for endpoint in diff.changed_attachments(before, after))
    for name in set(names):
        for state in (before, after):
            if record := state.slices.get(name):
                nodes |= record.members
    return nodes
