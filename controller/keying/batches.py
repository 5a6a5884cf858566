"""Runs many requests to the backend concurrently, a limited number at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from pqslice.common.tasks import cancel_and_wait, run_concurrently
from pqslice.dpu.backend import BackendError

BATCH_SIZE = 64  # the replies to one batch must fit in a netlink socket's buffer

Item = TypeVar("Item")


async def run_in_batches(items: Sequence[Item], job: Callable[[Item], Coroutine[Any, Any, object]]) -> None:
    """Runs `job` for each item. The first exception cancels the rest."""
    for start in range(0, len(items), BATCH_SIZE):
        batch = items[start : start + BATCH_SIZE]
        await run_concurrently([job(item) for item in batch])


async def try_in_batches(
    items: Sequence[Item], request: Callable[[Item], Awaitable[None]]
) -> list[BackendError | None]:
    """Makes one request for each item, and returns the error of each. Any other exception cancels the rest."""
    errors: list[BackendError | None] = []
    for start in range(0, len(items), BATCH_SIZE):
        replies = [asyncio.ensure_future(request(item)) for item in items[start : start + BATCH_SIZE]]
        for reply in replies:
            try:
                await reply
                errors.append(None)
            except BackendError as error:
                errors.append(error)
            except BaseException:
                await cancel_and_wait(replies)
                raise
    return errors
