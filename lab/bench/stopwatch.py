"""Times an operation, in seconds and in the processor's cycles."""

import contextlib
import ctypes
import os
import platform
import re
import statistics
import struct
import time
from collections.abc import Callable
from pathlib import Path

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
CPU_CYCLES = (0, 0)  # a perf event's type and config
_USER_ONLY = 1 << 5 | 1 << 6  # exclude_kernel and exclude_hv, so that it needs no root


class Stopwatch:
    """Counts cycles where the kernel lets it. Most VMs do not, and there they are time times the nominal clock."""

    def __init__(self, seconds: float, rounds: int, event: tuple[int, int] = CPU_CYCLES) -> None:
        self._seconds, self._rounds = seconds, rounds
        self._counter, self._hertz = _open_counter(event), _nominal_hertz()

    @property
    def cycles_are(self) -> str:
        if self._counter is not None:
            return "counted"
        return f"estimated at {self._hertz / 1e6:.0f} MHz" if self._hertz else "unknown"

    def close(self) -> None:
        if self._counter is not None:
            os.close(self._counter)

    def cost(self, operation: Callable[[], object]) -> tuple[float, float]:
        """Seconds and cycles for one call: the median of the rounds' means. Unknown cycles are 0."""
        seconds, cycles = zip(*(self._round(operation) for _ in range(self._rounds)), strict=True)
        return statistics.median(seconds), statistics.median(cycles)

    def _round(self, operation: Callable[[], object]) -> tuple[float, float]:
        calls, deadline = 0, time.perf_counter() + self._seconds
        # The thread's own time, so that a busy neighbour does not count.
        first, started = self._count(), time.thread_time()
        while not calls or time.perf_counter() < deadline:
            operation()
            calls += 1
        seconds = time.thread_time() - started
        cycles = seconds * self._hertz if self._counter is None else self._count() - first
        return seconds / calls, cycles / calls

    def _count(self) -> int:
        return 0 if self._counter is None else int(struct.unpack("Q", os.read(self._counter, 8))[0])


def _open_counter(event: tuple[int, int]) -> int | None:
    if not (number := _PERF_EVENT_OPEN.get(platform.machine())):
        return None
    attributes = struct.pack("IIQ24xQ16x", event[0], 64, event[1], _USER_ONLY)  # the first perf_event_attr
    this_thread, any_core, no_group, no_flags = map(ctypes.c_long, (0, -1, -1, 0))
    descriptor: int = ctypes.CDLL(None).syscall(number, attributes, this_thread, any_core, no_group, no_flags)
    return descriptor if descriptor >= 0 else None


def _nominal_hertz() -> float:
    with contextlib.suppress(OSError, ValueError):
        return 1e3 * int(Path("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq").read_text())
    return 1e6 * float(cpu_fact("cpu MHz") or 0)


def cpu_fact(key: str) -> str:
    found = re.search(rf"^{key}\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""
