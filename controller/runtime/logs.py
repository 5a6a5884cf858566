"""Sets up a daemon's logging: records go to stderr, and each kind of record is limited to a rate.

Code logs through the standard library, as in `log.info("channel open", extra={"peer": name})`. `log_format.py` turns
each record into a line.
"""

import logging
from collections import Counter
from typing import NamedTuple

from pqslice.common.rate_limiter import RateLimiter
from pqslice.controller.runtime.settings import Settings


class _Rate(NamedTuple):
    lines_per_second: float
    burst: float


_NORMAL_RATE = _Rate(lines_per_second=5, burst=500)
# At debug level, one logging call may run several times for each of a node's thousands of tunnels.
_DEBUG_RATE = _Rate(lines_per_second=1000, burst=100_000)


class _CallSite(NamedTuple):
    file: str
    line: int


class RateLimitFilter(logging.Filter):
    """Limits the records of each logging call to a rate, so that no peer can fill the disk.

    After the filter has dropped some records, the next record from the same call has their number in `left_out`.
    An operator who turns debug on wants to see every step, so debug and info records then get a much higher rate.
    """

    def __init__(self, *, is_debugging: bool) -> None:
        super().__init__()
        self._is_debugging = is_debugging
        self._limiters: dict[_CallSite, RateLimiter] = {}
        self._dropped = Counter[_CallSite]()

    def filter(self, record: logging.LogRecord) -> bool:
        call_site = _CallSite(record.pathname, record.lineno)
        if call_site not in self._limiters:
            rate = _DEBUG_RATE if self._is_debugging and record.levelno <= logging.INFO else _NORMAL_RATE
            self._limiters[call_site] = RateLimiter(rate.lines_per_second, rate.burst)
        if not self._limiters[call_site].try_acquire():
            self._dropped[call_site] += 1
            return False
        if call_site in self._dropped:
            record.left_out = self._dropped.pop(call_site)
        return True


def configure_logging(settings: Settings) -> None:
    """Sends all log records to stderr, with the level and the format that the settings give."""
    # structlog is slow to import, and only the daemons need it.
    from pqslice.controller.runtime.log_format import JsonFormatter, TextFormatter

    handler = logging.StreamHandler()
    handler.addFilter(RateLimitFilter(is_debugging=settings.log_level == "debug"))
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # The level applies to pqslice's loggers only. A library's debug output may hold netlink messages with keys.
    logging.getLogger("pqslice").setLevel(settings.log_level.upper())
