"""A TCP listener that unauthenticated clients cannot exhaust, and that closes its connections when it stops."""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import select
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn

from pqslice.common.errors import PqsliceError, describe_error
from pqslice.common.pacing import Pacer
from pqslice.common.rate_limiter import RateLimiter
from pqslice.common.tasks import EXPECTED_ERRORS, run_until_first_ends

log = logging.getLogger(__name__)

MAX_UNAUTHENTICATED_CONNECTIONS = 256  # the most connections that may be open without having authenticated
CONNECTIONS_PER_SECOND = 20  # from one address, because each connection costs a handshake
MAX_RATE_LIMITED_ADDRESSES = 4096
BACKLOG = 4096  # the connections that may wait in the kernel, as when all nodes reconnect at once
HANDSHAKE_GRACE = 2.0  # seconds for which an address's only connection is not closed to make room for another
_POLL_SECONDS = 0.01
SECONDS_BETWEEN_WARNINGS = 1.0

# Serves one connection. The handler must call its third argument as soon as the client has authenticated.
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter, Callable[[], object]], Awaitable[None]]


async def listen(
    host: str | None,
    port: int,
    handler: Handler,
    whom: str,
    listening: Callable[[], None] = lambda: None,
    *,
    serve_half_closed: bool = False,
) -> NoReturn:
    """Runs `handler` for each connection until cancelled, and calls `listening` once the port is open.

    `whom` says what the port is for, in the error if it cannot be opened. If the handler of an authenticated
    connection raises an unexpected exception, this function raises it too. A client that has closed its end before it
    is accepted cannot finish a handshake, and is dropped. `serve_half_closed` is for a protocol that has no handshake.
    """
    connections = _Connections(handler, serve_half_closed)
    with contextlib.ExitStack() as stack:
        try:
            sockets = await _open_sockets(stack, host, port)
        except OSError as error:
            address = f"{host or 'any address'} port {port}"
            raise PqsliceError(f"cannot listen for {whom} on {address}: {describe_error(error)}") from None
        try:
            listening()
            await run_until_first_ends(connections.until_crashed(), *map(connections.accept_forever, sockets))
        finally:
            stack.close()
            await connections.close_all()
    raise AssertionError("the tasks end only by raising")


async def _open_sockets(stack: contextlib.ExitStack, host: str | None, port: int) -> list[socket.socket]:
    """Listens on each of the host's addresses, in every address family that this machine has."""
    found = await asyncio.get_running_loop().getaddrinfo(
        host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    sockets = []
    for family, _, _, _, address in dict.fromkeys(found):
        try:
            listening = stack.enter_context(socket.create_server(address, family=family, backlog=BACKLOG))
        except OSError as error:
            if error.errno == errno.EAFNOSUPPORT and len(found) > 1:
                continue
            raise OSError(error.errno, os.strerror(error.errno or 0)) from None
        listening.setblocking(False)
        sockets.append(listening)
    return sockets


def _has_hung_up(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(0))


class _Stranger(NamedTuple):
    """A client that has not authenticated yet."""

    address: str
    accepted_at: float


class _Connections:
    """The open connections of one listener, and the limits on new ones."""

    def __init__(self, handler: Handler, serve_half_closed: bool) -> None:
        self._handler = handler
        self._serve_half_closed = serve_half_closed
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._unauthenticated: dict[asyncio.StreamWriter, _Stranger] = {}  # oldest first
        self._rate_limiters: dict[str, RateLimiter] = {}  # by address, least recently used first
        self._next_warning_at = 0.0
        self._crashed: asyncio.Future[NoReturn] = self._loop.create_future()

    async def until_crashed(self) -> NoReturn:
        await self._crashed

    async def accept_forever(self, listening: socket.socket) -> NoReturn:
        """Accepts one connection at a time, and lets other tasks run in between.

        A storm of connections thus waits in the kernel's backlog, and its handshakes do not hold up the daemon. Those
        whose clients have given up there get no turn, or the clients behind them would time out as well.
        """
        pacer = Pacer()
        while True:
            try:
                accepted, (address, *_) = await self._loop.sock_accept(listening)
            except OSError:  # the client has gone already, or the process has run out of files for now
                await asyncio.sleep(_POLL_SECONDS)
                continue
            if not self._serve_half_closed and _has_hung_up(accepted):
                accepted.close()
                await pacer.pause_if_due()
                continue
            with contextlib.ExitStack() as unless_served, contextlib.suppress(OSError):
                unless_served.enter_context(accepted)
                if self._rate_limiter_of(address).try_acquire():
                    await self._make_room()
                    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    await self._open_streams(accepted, address)
                    unless_served.pop_all()
            await asyncio.sleep(0)

    async def _open_streams(self, accepted: socket.socket, address: str) -> None:
        """With `asyncio.open_connection` the streams would be a client's, and `start_tls` would take the wrong side."""
        on_connected = functools.partial(self._start_serving, address=address)
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader(), on_connected)
        await self._loop.connect_accepted_socket(lambda: protocol, accepted)

    def _start_serving(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, address: str) -> None:
        self._unauthenticated[writer] = _Stranger(address, accepted_at=self._loop.time())
        task = self._loop.create_task(self._serve(reader, writer, address))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _rate_limiter_of(self, address: str) -> RateLimiter:
        limiter = self._rate_limiters.pop(address, None) or RateLimiter(
            CONNECTIONS_PER_SECOND, burst=MAX_UNAUTHENTICATED_CONNECTIONS
        )
        self._rate_limiters[address] = limiter
        if len(self._rate_limiters) > MAX_RATE_LIMITED_ADDRESSES:
            least_recently_used = next(iter(self._rate_limiters))
            del self._rate_limiters[least_recently_used]
        return limiter

    async def _make_room(self) -> None:
        """If need be, closes the oldest unauthenticated connection from the address that has the most.

        Idle connections therefore cannot lock a real client out. If every address has only one, they are probably real
        clients, and get some time to finish their handshakes.
        """
        while len(self._unauthenticated) >= MAX_UNAUTHENTICATED_CONNECTIONS:
            counts = Counter(stranger.address for stranger in self._unauthenticated.values())
            writer, stranger = max(self._unauthenticated.items(), key=lambda entry: counts[entry[1].address])
            if counts[stranger.address] > 1 or self._loop.time() - stranger.accepted_at > HANDSHAKE_GRACE:
                del self._unauthenticated[writer]
                writer.transport.abort()
            else:
                await asyncio.sleep(_POLL_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, address: str) -> None:
        try:
            await self._handler(reader, writer, lambda: self._unauthenticated.pop(writer, None))
        except EXPECTED_ERRORS as error:
            if self._loop.time() >= self._next_warning_at:
                self._next_warning_at = self._loop.time() + SECONDS_BETWEEN_WARNINGS
                log.warning("connection from %s: %s", address, describe_error(error))
        except Exception as bug:
            if writer in self._unauthenticated:  # an unauthenticated client must not be able to stop the daemon
                log.exception("connection from an unauthenticated client")
            elif not self._crashed.done():
                self._crashed.set_exception(bug)
        finally:
            self._unauthenticated.pop(writer, None)
            writer.close()
