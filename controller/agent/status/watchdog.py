"""Notices that ovs-vswitchd or the engine is running but does not answer.

A pass that waits for such a process publishes no snapshot, and takes 10 to 30 seconds to give up. Meanwhile the node's
probes are lost, and status would blame the underlay.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from pqslice.common.errors import PqsliceError
from pqslice.controller.protocol.report import Condition
from pqslice.controller.protocol.warning_codes import WarningCode
from pqslice.dpu.userspace.engine_control import EngineControl
from pqslice.ovs.client.openflow import OpenFlow

SECONDS_BETWEEN_QUESTIONS = 1
# The wait for an answer is counted in steps, so that time in which the controller itself did not run hardly counts.
# It is shorter than the time that a tunnel takes to go down.
STEP_SECONDS = 0.25
MAX_STEPS = 4

_OVS_STALLED = Condition(code=WarningCode.DATA_PATH, message="ovs-vswitchd does not answer; restart it")
_ENGINE_STALLED = Condition(code=WarningCode.BACKEND, message="the engine does not answer; restart pqslice-engine")


class Watchdog:
    """Keeps asking the processes of the data path a trivial question. `on_change` is called when `stall` changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._stalls: list[Condition] = []

    @property
    def stall(self) -> Condition | None:
        """Names a process that has left a question unanswered. It may only be busy."""
        return self._stalls[0] if self._stalls else None

    async def watch_ovs(self, openflow: OpenFlow) -> NoReturn:
        await self._watch(openflow.ping, _OVS_STALLED)

    async def watch_engine(self, run_dir: Path) -> NoReturn:
        with contextlib.closing(EngineControl(run_dir)) as engine:
            await self._watch(lambda: engine.request("hello"), _ENGINE_STALLED)

    async def _watch(self, ask: Callable[[], Awaitable[object]], condition: Condition) -> NoReturn:
        async def ask_quietly() -> None:
            with contextlib.suppress(PqsliceError, OSError):  # the reconciler reports a process that has failed
                await ask()

        while True:
            question = asyncio.create_task(ask_quietly())
            try:
                for _ in range(MAX_STEPS):
                    await asyncio.wait([question], timeout=STEP_SECONDS)
                self._set_stalled(condition, is_stalled=not question.done())
                await question
            finally:
                question.cancel()
            await asyncio.sleep(0 if condition in self._stalls else SECONDS_BETWEEN_QUESTIONS)

    def _set_stalled(self, condition: Condition, *, is_stalled: bool) -> None:
        if is_stalled == (condition in self._stalls):
            return
        if is_stalled:
            self._stalls.append(condition)
        else:
            self._stalls.remove(condition)
        self._on_change()
