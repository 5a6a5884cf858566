"""Moves Python's collections of reference cycles out of a daemon's busy moments.

A large change creates some hundred thousand objects that stay, and hardly any cycles. Collecting on the way would add
a fifth to the time that the change takes, and would free nothing.
"""

import asyncio
import gc
import time
from typing import NoReturn

# A collection starts when this many more objects have been created than freed.
THRESHOLD_WHEN_IDLE = 50_000
THRESHOLD_WHEN_BUSY = 1_000_000  # bounds the garbage of a process that is never idle
CHECK_INTERVAL = 10  # seconds
RECHECK_SECONDS = 0.2  # a burst that has only just begun hardly shows in the whole interval
MAX_IDLE_CPU_SHARE = 0.25


async def collect_when_idle() -> NoReturn:
    gc.freeze()  # otherwise each full collection would walk every imported module
    while True:
        gc.set_threshold(THRESHOLD_WHEN_BUSY)
        if await _stays_idle_for(CHECK_INTERVAL) and await _stays_idle_for(RECHECK_SECONDS):
            # Unlike `gc.collect`, this leaves it to Python whether a collection is due, and of which generations.
            gc.set_threshold(THRESHOLD_WHEN_IDLE)
            await asyncio.sleep(0)


async def _stays_idle_for(seconds: float) -> bool:
    cpu_at_start = time.process_time()
    await asyncio.sleep(seconds)
    return time.process_time() - cpu_at_start < MAX_IDLE_CPU_SHARE * seconds
