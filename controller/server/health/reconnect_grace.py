"""The time after a server's start in which a node that has not connected is not yet down. No I/O."""

import math

# It lasts for the first of these times, and up to the second while nodes keep arriving.
MIN_SECONDS = 6
MAX_SECONDS = 60
SECONDS_BETWEEN_ARRIVALS = 3
# If more nodes than this are missing, they come as a storm. Some handshakes then time out, and are tried again.
STORM_NODES = 16
SECONDS_BETWEEN_ARRIVALS_IN_STORM = 15


class ReconnectGrace:
    """All times are on the monotonic clock."""

    def __init__(self) -> None:
        self.is_over = False
        self._began_at = math.inf
        self._last_arrival_at = -math.inf
        self._missing_nodes = 0

    @property
    def is_storm(self) -> bool:
        """Whether many nodes are still expected."""
        return not self.is_over and self._missing_nodes > STORM_NODES

    def begin(self, now: float) -> None:
        """Starts the count, once the server is free to accept nodes."""
        self._began_at = now
        self._last_arrival_at = now

    def update(self, now: float, missing_nodes: int) -> None:
        """An arrival counts even if a busy server notices it late. Once the grace is over, it stays over."""
        if missing_nodes < self._missing_nodes:
            self._last_arrival_at = now
        self._missing_nodes = missing_nodes
        patience = SECONDS_BETWEEN_ARRIVALS_IN_STORM if self.is_storm else SECONDS_BETWEEN_ARRIVALS
        have_arrivals_stopped = now >= self._last_arrival_at + patience
        age = now - self._began_at
        if age >= MAX_SECONDS or (age >= MIN_SECONDS and have_arrivals_stopped):
            self.is_over = True
