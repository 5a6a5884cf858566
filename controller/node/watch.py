"""When a node reads its flows and SAs back, and what it has had to repair. Pure, but for the clock."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator

from pqslice.controller.protocol import Trouble

log = logging.getLogger(__name__)

READING_SHARE = 0.01  # of a core, however slow it is
LONGEST_UNREAD = 60.0
REPAIR_NOTICE = 600.0


class Rhythm:
    """The more there is to read, the less often it is read."""

    def __init__(self, shortest: float, per_second: float) -> None:
        self._shortest, self._per_second = shortest, per_second
        self._last, self._cost = -math.inf, math.inf
        self.due = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def hurry(self, at_once: bool = False) -> None:
        self.due = min(self.due, 0 if at_once else self._last + self._shortest)

    @contextlib.contextmanager
    def reading(self, size: int) -> Iterator[None]:
        started, self._last, self.due = time.process_time(), time.monotonic(), math.inf
        try:
            yield
        finally:
            # The lower of two, since other work may have run in between. A `hurry` in the meantime stands.
            cost, self._cost = min(self._cost, spent := time.process_time() - started), spent
            rest = max(self._shortest, size / self._per_second, cost / READING_SHARE)
            self.due = min(self.due, time.monotonic() + min(LONGEST_UNREAD, rest))


class Repairs:
    def __init__(self) -> None:
        self._recent: dict[str, tuple[int, float]] = {}  # by kind: how many, and when last

    def note(self, kind: str, count: int) -> None:
        if count:
            log.warning("%s changed by something else, and put right: %d", kind, count)
            self._recent[kind] = self._standing().get(kind, 0) + count, time.monotonic()

    def _standing(self) -> dict[str, int]:
        return {kind: count for kind, (count, when) in self._recent.items() if time.monotonic() < when + REPAIR_NOTICE}

    @property
    def warnings(self) -> list[Trouble]:
        counts = ", ".join(f"{kind}: {count}" for kind, count in sorted(self._standing().items()))
        return (
            [Trouble(code="repaired", message=f"it has put right what something else changed ({counts})")]
            if counts
            else []
        )
