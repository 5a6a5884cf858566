"""Tracks the tunnels that are waiting for keys, so that one pass and one report can cover many exchanges."""

import math
import time
from collections.abc import Container

from pqslice.common.notifications import ChangeNotifier
from pqslice.controller.keying.tunnel_spec import TunnelId

# The exchanges count as stalled when none has finished for this long.
STALL_SECONDS = 0.3
MAX_EXTENSIONS = 3


class PendingKeys:
    """The tunnels that need new keys because the intent changed. Routine rekeys are not tracked."""

    def __init__(self) -> None:
        self._pending: set[TunnelId] = set()
        self._not_yet_awaited: set[TunnelId] = set()  # what the next call to `wait` waits for
        self._last_exchange_at = -math.inf
        self._exchange_finished = ChangeNotifier()

    def __contains__(self, tunnel_id: TunnelId) -> bool:
        return tunnel_id in self._pending

    @property
    def backlog(self) -> int:
        """How many tunnels are about to get keys. It is 0 while the exchanges are stalled."""
        is_progressing = time.monotonic() < self._last_exchange_at + STALL_SECONDS
        return len(self._pending) if is_progressing else 0

    def add(self, tunnel_id: TunnelId) -> None:
        self._pending.add(tunnel_id)
        self._not_yet_awaited.add(tunnel_id)

    def discard(self, tunnel_id: TunnelId) -> None:
        self._pending.discard(tunnel_id)
        self._not_yet_awaited.discard(tunnel_id)

    def record_finished_exchange(self) -> None:
        self._last_exchange_at = time.monotonic()
        self._exchange_finished.notify()

    async def wait(self, connected_peers: Container[str], timeout: float) -> bool:
        """Waits until the tunnels that were added since the last call have keys. Returns whether there were any.

        Without a channel to its peer no exchange can start, so such a tunnel is not waited for. While the exchanges
        are making progress, the wait is extended by `timeout` a few times.
        """
        awaited = {tunnel_id for tunnel_id in self._not_yet_awaited if tunnel_id.peer in connected_peers}
        self._not_yet_awaited = set()
        remaining = awaited
        for _ in range(1 + MAX_EXTENSIONS):
            await self._exchange_finished.wait_until(lambda: awaited.isdisjoint(self._pending), timeout)
            still_pending = awaited & self._pending
            if not still_pending or len(still_pending) == len(remaining):
                break
            remaining = still_pending
        return bool(awaited)
