"""Keeps the status up to date as the store and the nodes' reports change, and records the events."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NoReturn

from pqslice.common.notifications import ChangeNotifier, Trigger
from pqslice.common.rate_limiter import RateLimiter
from pqslice.controller.server.health.events import Journal
from pqslice.controller.server.health.fabric_health import Assessor
from pqslice.controller.server.health.inputs import StatusInputs
from pqslice.controller.server.health.presences import Presences
from pqslice.controller.server.health.readings import Readings
from pqslice.controller.server.health.reconnect_grace import ReconnectGrace
from pqslice.controller.server.health.status import Alert, NodeStatus, SliceStatus, Status, TunnelStatus
from pqslice.controller.server.intent.view import View

ASSESSMENT_INTERVAL = 1  # the longest wait between two assessments, in seconds
ASSESSMENT_TIME_SLICE = 0.01  # seconds; the slices that are left over wait for the next assessment
# Assessing slices that nobody has asked for may take this share of the server's time.
BACKGROUND_CPU_SHARE = 0.25
BACKGROUND_BURST_SECONDS = 0.01


class HealthMonitor:
    """Every answer reflects the present state and reports. Only what is asked for is brought up to date at once."""

    def __init__(
        self,
        presences: Presences,
        reassess: Trigger,
        current_view: Callable[[], View],
        store_problem: Callable[[], Alert | None],
    ) -> None:
        """`reassess` must be called when the store changes."""
        self.assessed = ChangeNotifier()
        self.journal = Journal()
        self._presences = presences
        self._reassess = reassess
        self._current_view = current_view
        self._store_problem = store_problem
        self._watch = presences.watch(reassess)
        self._assessor = Assessor()
        self._created_at = datetime.now(UTC)
        self._grace = ReconnectGrace()

    @property
    def status(self) -> Status:
        """The whole status, without what `Readings` adds. The time that this takes grows with the fabric."""
        return self._updated().status()

    def node(self, name: str) -> NodeStatus | None:
        return self._updated().node(name)

    def slice(self, name: str) -> SliceStatus:
        """The status of a slice that exists, without what `Readings` adds."""
        return self._updated().assessment(name).status

    def is_as_expected(self, slice_name: str) -> bool:
        return self._updated().is_as_expected(slice_name)

    def tunnels(self, slice_name: str) -> list[TunnelStatus]:
        return list(self._updated().assessment(slice_name).tunnels.values())

    def slice_in(self, view: View, name: str) -> SliceStatus:
        """A slice's status with its readings, in the present view or in another, such as a dry run's."""
        is_present = view.state is self._current_view().state
        status = self.slice(name) if is_present else self._updated().assess_in(view, name)
        return Readings(view, self._presences).slice(status)

    async def keep_assessing(self) -> NoReturn:
        """Assesses after each change or report, records the events, and wakes the tasks that wait for status."""
        self._updated().status()
        self._assessor.take_events()  # what the server finds at its start has not just happened
        self._grace.begin(time.monotonic())  # no node could connect during that assessment
        cpu_limiter = RateLimiter(BACKGROUND_CPU_SHARE, BACKGROUND_BURST_SECONDS)
        slices_due_at = 0.0
        is_complete = True
        while True:
            await self._reassess.wait(ASSESSMENT_INTERVAL if is_complete else slices_due_at - time.monotonic())
            started = time.thread_time()
            assessor = self._updated()
            is_complete = False
            if self._grace.is_storm:  # each node that returns makes its slices stale again, and handshakes come first
                slices_due_at = time.monotonic() + ASSESSMENT_INTERVAL
            elif time.monotonic() >= slices_due_at:
                slices_started = time.thread_time()
                is_complete = assessor.assess_slices(until=time.monotonic() + ASSESSMENT_TIME_SLICE)
                slices_due_at = time.monotonic() + cpu_limiter.spend(time.thread_time() - slices_started)
            self.journal.record(assessor.take_events())
            self.assessed.notify()
            # Pause for as long as the assessment took, so that assessing uses at most half of the server's time.
            await asyncio.sleep(min(ASSESSMENT_INTERVAL, time.thread_time() - started))

    def _updated(self) -> Assessor:
        clock = time.monotonic()
        view = self._current_view()
        self._grace.update(clock, missing_nodes=len(view.state.members) - len(self._presences))
        inputs = StatusInputs(
            view=view,
            presences=self._presences,
            now=datetime.now(UTC),
            just_started=not self._grace.is_over,
            started_at=self._created_at,
            store_problem=self._store_problem(),
            clock=clock,
            applied_revision=self._presences.applied_revision,
            unreachable_servers=self._presences.unreachable_servers,
        )
        self._assessor.update(inputs, self._watch.take())
        return self._assessor
