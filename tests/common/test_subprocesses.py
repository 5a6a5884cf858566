"""How tools get their input: all of it or none, whenever the caller dies."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually

from pqslice.common.errors import PqsliceError
from pqslice.common.subprocesses import StandbyTool

INPUT_BYTES = 4 << 20


def test_a_tool_gets_its_whole_input_even_if_the_caller_is_killed(tmp_path):
    result = tmp_path / "bytes"
    tool = f"kill -KILL $PPID; wc -c > {result}.new; mv {result}.new {result}"
    caller = f"""
import asyncio
from pqslice.common.subprocesses import run_tool
asyncio.run(run_tool("sh", "-c", {tool!r}, stdin="x" * {INPUT_BYTES}))
"""
    assert subprocess.run([sys.executable, "-c", caller]).returncode == -signal.SIGKILL
    eventually(result.exists)
    assert int(result.read_text()) == INPUT_BYTES


@contextlib.asynccontextmanager
async def standing_by(directory):
    """The tool writes its process id to `pid` when it starts, and appends its input to `input`. `fail` is an error."""
    script = 'echo $$ > pid.new; mv pid.new pid; read -r line; echo "$line" >> input; [ "$line" != fail ]'
    tool = StandbyTool("sh", "-c", f"cd {directory}; {script}")
    task = asyncio.create_task(tool.keep_ready())
    try:
        yield tool
    finally:
        task.cancel()
        await asyncio.wait([task])


async def next_process(directory):
    file = directory / "pid"
    async with asyncio.timeout(30):
        while not file.exists():
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)  # for the event loop to take the process over
    pid = int(file.read_text())
    file.unlink()
    return pid


def test_a_standby_tool_runs_once_for_each_input_and_leaves_no_process(tmp_path):
    async def scenario():
        async with standing_by(tmp_path) as tool:
            assert not await tool.try_run("too early")
            await next_process(tmp_path)
            assert not await tool.try_run("x" * INPUT_BYTES)
            assert await tool.try_run("first")
            await next_process(tmp_path)
            with pytest.raises(PqsliceError, match="sh failed"):
                await tool.try_run("fail")
            return await next_process(tmp_path)

    last_pid = asyncio.run(scenario())
    assert (tmp_path / "input").read_text() == "first\nfail\n"
    with pytest.raises(ProcessLookupError):
        os.kill(last_pid, 0)


def test_a_standby_process_that_was_killed_is_replaced(tmp_path):
    async def scenario():
        async with standing_by(tmp_path) as tool:
            pid = await next_process(tmp_path)
            os.kill(pid, signal.SIGKILL)
            while Path("/proc", str(pid)).exists():
                await asyncio.sleep(0.01)
            assert not await tool.try_run("lost")
            await next_process(tmp_path)
            assert await tool.try_run("second")

    asyncio.run(scenario())
    assert (tmp_path / "input").read_text() == "second\n"
