"""Sends each change of the store to the nodes that it concerns, and a heartbeat to all of this server's nodes."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from pqslice.common import codec
from pqslice.common.errors import PqsliceError
from pqslice.common.pacing import Pacer
from pqslice.common.tasks import run_until_first_ends
from pqslice.controller.protocol.base import Position
from pqslice.controller.protocol.server_messages import HEARTBEAT_SECONDS, Ping
from pqslice.controller.server.intent.changes import changes_between
from pqslice.controller.server.service import Service
from pqslice.controller.server.southbound.node_session import NodeSession

# Nodes leave a server whose store has been unavailable or behind for this long. An election takes less.
CUT_OFF_SECONDS = 6
# All nodes together send about this many `Counters` a second, unless each would then send more often than the minimum.
COUNTER_MESSAGES_PER_SECOND = 100
MIN_COUNTER_INTERVAL = 0.5  # seconds


class IntentSender:
    """Works in rounds. A round visits only the nodes that may be affected, and then counts its revision as checked."""

    def __init__(
        self, service: Service, sessions: Mapping[str, NodeSession], check_credentials: Callable[[NodeSession], None]
    ) -> None:
        """`sessions` changes as nodes come and go. `check_credentials` renews them, or raises to end a session."""
        self._service = service
        self._sessions = sessions
        self._check_credentials = check_credentials
        self._wake_up = service.send_intents
        self._new: set[str] = set()  # the nodes that have just sent their first report
        self._unfinished: set[str] = set()  # the nodes that the next round must visit, whatever has changed
        self._checked = Position()
        self._store_ready_at = -math.inf
        self._revision_to_reach = 0  # the highest that any server had when the store was last found ready

    def add(self, node: str) -> None:
        """Has a node sent its first intent. It must have reported, which shows whether it is ahead of the store."""
        self._new.add(node)
        self._wake_up()

    async def run(self) -> None:
        await run_until_first_ends(self._send_changes(), self._send_heartbeats())

    async def _send_changes(self) -> NoReturn:
        service = self._service
        checked_view = service.view
        checked_doubts = self._doubts()
        self._wake_up()
        while True:
            await self._wake_up.wait(None)
            view = service.view
            doubts = self._doubts()
            change = changes_between(checked_view, view)
            new_nodes = self._new
            due = {*change.nodes, *change.changed_nodes, *new_nodes, *self._unfinished}
            if doubts != checked_doubts:
                due.update(self._sessions)
            self._new = set()
            self._unfinished = set()

            pacer = Pacer()
            for name in due:
                if session := self._sessions.get(name):
                    self._update(session, is_new=name in new_nodes)
                    if service.view is not view:  # the node got a later intent, which yet another change may undo
                        self._unfinished.add(name)
                    await pacer.pause_if_due()

            checked_view = view
            checked_doubts = doubts
            head = view.state.head
            self._checked = Position(generation=head.generation, revision=head.revision, run=head.run)
            service.presences.set_checked_revision(head.revision)

    def _doubts(self) -> object:
        """What decides whether nodes may be sent their intents."""
        head = self._service.state.head
        return head.in_doubt, head.nodes_ahead, self._service.store.has_lost_changes

    def _update(self, session: NodeSession, *, is_new: bool) -> None:
        if not session.has_reported or session.end_reason:
            return
        try:
            self._check_credentials(session)
            if session.may_have_intent():
                session.send_intent(self._service.intent(session.name))
            elif not session.is_outdated:
                session.withhold_intent()
                self._unfinished.add(session.name)
            if is_new:
                session.send(self._ping(position=None))
        except PqsliceError as error:
            session.end(error)

    async def _send_heartbeats(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with_position = codec.encode(self._ping(self._checked))
            without_position = codec.encode(self._ping(position=None))
            pacer = Pacer()
            for session in list(self._sessions.values()):
                if not session.has_reported or session.end_reason:
                    continue
                try:
                    self._check_credentials(session)
                    session.channel.send(with_position if session.has_latest_intent else without_position)
                except PqsliceError as error:
                    session.end(error)
                await pacer.pause_if_due()

    def _ping(self, position: Position | None) -> Ping:
        node_count = len(self._service.state.members)
        return Ping(
            position=position,
            is_cut_off=self._is_cut_off(),
            counter_interval=max(MIN_COUNTER_INTERVAL, node_count / COUNTER_MESSAGES_PER_SECOND),
        )

    def _is_cut_off(self) -> bool:
        """Whether this server's nodes would miss changes. A store that hangs is noticed by its falling behind."""
        store = self._service.store
        highest_revision = self._service.presences.highest_checked_revision()
        keeps_up = store.state.revision >= min(self._revision_to_reach, highest_revision)
        if store.is_ready and not store.has_lost_changes and keeps_up:
            self._store_ready_at = time.monotonic()
            self._revision_to_reach = highest_revision
        return time.monotonic() - self._store_ready_at > CUT_OFF_SECONDS
