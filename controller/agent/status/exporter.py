"""Serves a node's own `/metrics`, so that the node can be monitored while the servers are unreachable.

The page asks for no token, so it is served only if the setting `metrics_listen` gives an address.
"""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import NoReturn

import h11

from pqslice.common.listener import listen
from pqslice.controller.runtime.addresses import parse_host_and_port
from pqslice.controller.runtime.metrics import CONTENT_TYPE

DEFAULT_PORT = 9471
REQUEST_TIMEOUT_SECONDS = 10
READ_SIZE = 4096


async def serve_metrics(address: str, render_page: Callable[[], bytes]) -> NoReturn:
    """Answers one HTTP GET request on each connection."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, _: Callable[[], object]) -> None:
        connection = h11.Connection(h11.SERVER)
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            request = await _read_request(connection, reader)
            if request is None or request.method != b"GET":
                return
            if request.target == b"/metrics":
                status = HTTPStatus.OK
                body = render_page()
            else:
                status = HTTPStatus.NOT_FOUND
                body = b"Try /metrics\n"
            headers = [("Content-Type", CONTENT_TYPE), ("Content-Length", str(len(body))), ("Connection", "close")]
            head = connection.send(h11.Response(status_code=status, headers=headers))
            writer.write(head + connection.send(h11.Data(body)))
            await writer.drain()

    host, port = parse_host_and_port(address, DEFAULT_PORT)
    await listen(host, port, answer, "metrics", serve_half_closed=True)


async def _read_request(connection: h11.Connection, reader: asyncio.StreamReader) -> h11.Request | None:
    """Returns None if the client closes the connection or does not speak HTTP."""
    try:
        event = connection.next_event()
        while event is h11.NEED_DATA:
            connection.receive_data(await reader.read(READ_SIZE))
            event = connection.next_event()
    except h11.RemoteProtocolError:
        return None
    return event if isinstance(event, h11.Request) else None
