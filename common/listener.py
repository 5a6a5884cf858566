"""A TCP listener that strangers cannot exhaust, and that takes its connections with it when it stops."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from pqslice.common.errors import PqsliceError, cause
from pqslice.common.tasks import EXPECTED

log = logging.getLogger(__name__)

MOST_STRANGERS = 256
SECONDS_BETWEEN_COMPLAINTS = 1.0

# Its third argument is to be called once the caller has proved who it is.
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter, Callable[[], None]], Awaitable[None]]


async def listen(
    host: str | None, port: int, handler: Handler, whom: str, listening: Callable[[], None] = lambda: None
) -> NoReturn:
    loop = asyncio.get_running_loop()
    connections: set[asyncio.Task[None]] = set()
    strangers: dict[asyncio.StreamWriter, None] = {}
    crashed: asyncio.Future[NoReturn] = loop.create_future()
    quiet_until = 0.0

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal quiet_until
        try:
            await handler(reader, writer, lambda: strangers.pop(writer, None))
        except EXPECTED as error:
            if loop.time() >= quiet_until:
                quiet_until = loop.time() + SECONDS_BETWEEN_COMPLAINTS
                log.warning("connection from %s: %s", (writer.get_extra_info("peername") or "?")[0], cause(error))
        except Exception as bug:
            if writer in strangers:  # what a stranger can cause must not stop us
                log.exception("connection from a stranger")
            elif not crashed.done():
                crashed.set_exception(bug)
        finally:
            strangers.pop(writer, None)
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest goes, so that idle connections cannot lock a real caller out.
        if len(strangers) >= MOST_STRANGERS:
            oldest = next(iter(strangers))
            del strangers[oldest]
            oldest.transport.abort()
        strangers[writer] = None
        task = loop.create_task(serve(reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)

    try:
        server = await asyncio.start_server(accept, host, port)
    except OSError as error:
        raise PqsliceError(f"cannot listen for {whom} on {host or 'any address'} port {port}: {cause(error)}") from None
    try:
        listening()
        await crashed
    finally:
        server.close()
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)
