"""The connection to the engine's control socket."""

import asyncio
import logging
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from pqslice.common.errors import describe_error
from pqslice.common.silence import silence_timeout
from pqslice.dpu.backend import BackendError

log = logging.getLogger(__name__)

REPLY_TIMEOUT_SECONDS = 10
_MAX_REPLY_BYTES = 64 << 20
# These are sent about once a second and change nothing, so they are left out of the debug log.
_READ_BACK_REQUESTS = frozenset({"hello", "attach", "attach_roaming", "attach_trunk", "hold", "dump"})


class _Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class _Request(NamedTuple):
    line: bytes
    reply: asyncio.Future[Any]


class EngineControl:
    """A client of the engine's control socket. It connects on first use, and again after an error.

    Each request and each reply is one line of JSON. Concurrent requests are sent together, without waiting for each
    other's replies. The engine replies in the order of the requests.
    """

    def __init__(self, run_dir: Path) -> None:
        self.socket = run_dir / "engine.sock"
        self._connection: _Connection | None = None
        self._unsent: list[_Request] = []
        self._sent: list[_Request] = []
        self._sender: asyncio.Task[None] | None = None  # runs while there are requests

    def close(self, cause: str = "it stopped") -> None:
        """Closes the connection. Requests that are in progress fail."""
        if self._sender:
            self._sender.cancel()
        if self._connection:
            self._connection.writer.close()
        message = f"the engine does not answer at {self.socket} ({cause}); start pqslice-engine"
        for request in self._sent + self._unsent:
            if not request.reply.done():
                request.reply.set_exception(BackendError(message))
        self._sender = None
        self._connection = None
        self._sent = []
        self._unsent = []

    async def request(self, request: str, **arguments: object) -> Any:
        """Sends one request, and returns the content of the reply. Raises `BackendError` if the request fails."""
        return await self.submit(request, **arguments)

    def submit(self, request: str, **arguments: object) -> asyncio.Future[Any]:
        """Like `request`, for a caller that makes many requests at once."""
        if request not in _READ_BACK_REQUESTS:
            # The arguments may hold a key, so they must not be logged.
            log.debug("sending a request to the engine", extra={"request": request})
        reply = asyncio.get_running_loop().create_future()
        self._unsent.append(_Request(to_json({request: arguments}) + b"\n", reply))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return reply

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                async with silence_timeout(REPLY_TIMEOUT_SECONDS):
                    await self._send_batch()
        except EOFError:
            self.close()
        except (OSError, ValueError, asyncio.LimitOverrunError) as error:
            self.close(describe_error(error))

    async def _send_batch(self) -> None:
        if self._connection is None:
            self._connection = _Connection(*await asyncio.open_unix_connection(self.socket, limit=_MAX_REPLY_BYTES))
        reader, writer = self._connection
        self._sent = [request for request in self._unsent if not request.reply.cancelled()]
        self._unsent = []
        writer.write(b"".join(request.line for request in self._sent))
        for request in self._sent:
            line = await reader.readuntil()
            if not request.reply.cancelled():
                _resolve(request.reply, from_json(line))
        self._sent = []  # so that their keys are not kept


def _resolve(future: asyncio.Future[Any], reply: dict[str, Any]) -> None:
    if "error" in reply:
        future.set_exception(BackendError(f"the engine refused: {reply['error']}"))
    else:
        future.set_result(reply["ok"])
