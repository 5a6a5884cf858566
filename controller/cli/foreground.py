"""Runs a daemon in the foreground."""

import contextlib
import logging
from collections.abc import Coroutine
from typing import Any

from pqslice.common.errors import PqsliceError
from pqslice.controller.cli.output import print_json

log = logging.getLogger(__name__)


def run_until_signalled(daemon: Coroutine[Any, Any, None]) -> None:
    """Runs the daemon until it returns, or until SIGINT or SIGTERM cancels it."""
    import asyncio
    import signal

    from pqslice.common.tasks import run_until_first_ends
    from pqslice.controller.runtime.garbage_collection import collect_when_idle

    async def run_cancellably() -> None:
        task = asyncio.ensure_future(run_until_first_ends(collect_when_idle(), daemon))
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(run_cancellably())
    except (PqsliceError, OSError):
        raise
    except Exception:
        log.exception("stopping because of a bug")
        raise
    print_json({"stopped": True})
