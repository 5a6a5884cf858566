"""The client of the engine's control socket, against a server that echoes, fails or hangs on request."""

import asyncio
import contextlib
import json

import pytest

from pqslice.dpu.backend import BackendError
from pqslice.dpu.userspace import engine_control
from pqslice.dpu.userspace.engine_control import EngineControl


@contextlib.asynccontextmanager
async def control_with_server(directory):
    async def serve(reader, writer):
        with contextlib.closing(writer):
            async for line in reader:
                ((name, arguments),) = json.loads(line).items()
                if name == "exit":
                    return
                if name == "hang":
                    await reader.read()
                    return
                await asyncio.sleep(arguments.get("delay", 0))
                reply = {"error": "no"} if name == "refuse" else {"ok": arguments["number"]}
                writer.write(json.dumps(reply).encode() + b"\n")

    async with await asyncio.start_unix_server(serve, directory / "engine.sock"):
        with contextlib.closing(EngineControl(directory)) as control:
            yield control


def test_each_caller_gets_its_own_reply_although_others_are_refused_or_cancelled(tmp_path):
    async def scenario():
        async with control_with_server(tmp_path) as control:
            cancelled = asyncio.create_task(control.request("echo", number=-1, delay=0.2))
            await asyncio.sleep(0.05)
            cancelled.cancel()
            requests = [control.request("echo" if number % 7 else "refuse", number=number) for number in range(500)]
            return await asyncio.gather(*requests, return_exceptions=True)

    for number, reply in enumerate(asyncio.run(scenario())):
        assert reply == number if number % 7 else str(reply) == "the engine refused: no"


@pytest.mark.parametrize("fault", ["exit", "hang"])
def test_a_fault_fails_the_unanswered_requests_and_the_next_request_connects_again(tmp_path, monkeypatch, fault):
    async def scenario():
        async with control_with_server(tmp_path) as control:
            requests = [control.request("echo", number=1), control.request(fault), control.request("echo", number=2)]
            answered, *failed = await asyncio.gather(*requests, return_exceptions=True)
            assert answered == 1
            assert [type(error) for error in failed] == [BackendError, BackendError]
            assert await control.request("echo", number=3) == 3

    monkeypatch.setattr(engine_control, "REPLY_TIMEOUT_SECONDS", 1)
    asyncio.run(scenario())
