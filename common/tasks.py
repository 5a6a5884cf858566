"""Retries asyncio tasks, and runs several of them together."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NoReturn

from pqslice.common.errors import Fatal, PqsliceError, describe_error

log = logging.getLogger(__name__)

# The errors that peers, the network and the machine can cause. Any other exception is a bug, and ends the process.
EXPECTED_ERRORS = (PqsliceError, OSError, EOFError)
MIN_RETRY_DELAY = 0.05  # seconds
MAX_RETRY_DELAY = 2.0  # seconds
_STABLE_SECONDS = 5 * MAX_RETRY_DELAY  # an attempt that lasted this long resets the delay


async def retry_forever(
    what: str, attempt: Callable[[], Awaitable[object]], failed: Callable[[str], object] | None = None
) -> NoReturn:
    """Runs `attempt` again whenever it ends, with exponential backoff.

    A failure is logged under the label `what`, unless the previous failure had the same reason. `failed` is called with
    the reason of every failure.
    """
    clock = asyncio.get_running_loop().time
    delay = MIN_RETRY_DELAY
    last_reason = None
    while True:
        started = clock()
        try:
            await attempt()
        except Fatal:
            raise
        except EXPECTED_ERRORS as error:
            reason = describe_error(error)
            if reason != last_reason:
                log.warning("%s: %s", what, reason)
            last_reason = reason
            if failed:
                failed(reason)
        was_stable = clock() - started > _STABLE_SECONDS
        delay = MIN_RETRY_DELAY if was_stable else min(2 * delay, MAX_RETRY_DELAY)
        await asyncio.sleep(delay * random.uniform(0.5, 1))


async def cancel_and_wait(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_until_first_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until one ends, then cancels the rest. If that job failed, raises its exception."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await cancel_and_wait(tasks)


async def run_concurrently(jobs: Sequence[Coroutine[Any, Any, object]]) -> None:
    """Runs all jobs at once, so that their requests are sent in batches. The first exception cancels the rest."""
    if len(jobs) == 1:
        await jobs[0]
        return
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        await cancel_and_wait(tasks)
        raise
