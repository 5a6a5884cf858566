"""Runs command-line tools, such as `ip` and `ovs-ofctl`, from asyncio."""

import asyncio
import contextlib
import fcntl
import os
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple, NoReturn

from pqslice.common.errors import PqsliceError
from pqslice.common.notifications import Trigger
from pqslice.common.silence import silence_timeout

_MAX_STDERR_LENGTH = 500  # in the error about a failed program
_DEFAULT_TIMEOUT = 60  # seconds
_STANDBY_DELAY = 0.1  # seconds until the next process starts, so that it does not compete with the one in use
_STANDBY_PIPE_BYTES = 1 << 20


async def run_tool(*command: str, stdin: str = "", timeout: float = _DEFAULT_TIMEOUT) -> str:
    """Runs a program without a shell and returns its output, or raises an error that quotes its stderr."""
    # The input is complete before the program starts. From a pipe, the program would get only the first part if this
    # process were killed meanwhile, and would apply half of a firewall or of a flow.
    with os.fdopen(os.memfd_create("stdin"), "w+b") as input_file:
        input_file.write(stdin.encode())
        input_file.seek(0)
        process = await _start(command, input_file.fileno())
    return await _finish(command[0], process, timeout)


class _WaitingProcess(NamedTuple):
    process: Process
    stdin: BinaryIO
    max_input_bytes: int


class StandbyTool:
    """Starts a program before it is needed, and leaves it waiting for its input. That saves milliseconds in each run.

    The program must do nothing until its input ends, and nothing at all for an empty input.
    """

    def __init__(self, *command: str) -> None:
        self._command = command
        self._waiting: _WaitingProcess | None = None
        self._needs_process = Trigger()

    async def keep_ready(self) -> NoReturn:
        try:
            while True:
                self._waiting = await self._start_waiting()
                await self._needs_process.wait(None)
                await asyncio.sleep(_STANDBY_DELAY)
        finally:
            await self._dismiss()

    async def try_run(self, stdin: str) -> bool:
        """Like `run_tool`, but returns False, and does nothing, if no process can take this input."""
        waiting = self._waiting
        content = stdin.encode()
        # What fits into the pipe is written in one step, so the program cannot get only a part.
        if waiting is None or len(content) > waiting.max_input_bytes:
            return False
        self._waiting = None
        self._needs_process()
        try:
            with waiting.stdin:
                waiting.stdin.write(content)
        except BrokenPipeError:  # someone has ended the process
            return False
        await _finish(self._command[0], waiting.process, _DEFAULT_TIMEOUT)
        return True

    async def _start_waiting(self) -> _WaitingProcess:
        read_end, write_end = os.pipe()
        with contextlib.ExitStack() as on_failure, os.fdopen(read_end, "rb"):
            stdin = on_failure.enter_context(os.fdopen(write_end, "wb", buffering=0))
            with contextlib.suppress(PermissionError):  # the machine allows only smaller pipes
                fcntl.fcntl(stdin, fcntl.F_SETPIPE_SZ, _STANDBY_PIPE_BYTES)
            process = await _start(self._command, read_end)
            on_failure.pop_all()
        return _WaitingProcess(process, stdin, max_input_bytes=fcntl.fcntl(stdin, fcntl.F_GETPIPE_SZ))

    async def _dismiss(self) -> None:
        if waiting := self._waiting:
            self._waiting = None
            with waiting.stdin, contextlib.suppress(ProcessLookupError):
                waiting.process.kill()
            await waiting.process.communicate()


async def _start(command: Sequence[str], stdin: int) -> Process:
    try:
        return await asyncio.create_subprocess_exec(*command, stdin=stdin, stdout=PIPE, stderr=PIPE)
    except FileNotFoundError:
        raise PqsliceError(f"{command[0]} is not installed; `pqslice doctor` names the package") from None


async def _finish(name: str, process: Process, timeout: float) -> str:
    try:
        async with silence_timeout(timeout):
            stdout, stderr = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        one_line = " ".join(stderr.decode(errors="replace").split())
        raise PqsliceError(f"{name} failed: {one_line[:_MAX_STDERR_LENGTH]}")
    return stdout.decode(errors="replace")


async def run_batch(*command: str, lines: Sequence[str]) -> None:
    """Runs many `ip` or `tc` commands, one for each of `lines`, in a single process."""
    if lines:
        await run_tool(*command, "-batch", "-", stdin="\n".join(lines) + "\n")
