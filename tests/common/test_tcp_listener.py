"""The listener's limits on unauthenticated clients, on a loopback port of the test's own."""

import asyncio
import socket

import pytest

from pqslice.common import listener


async def handle(reader, writer, mark_authenticated):
    """Echoes each line. The line `login` authenticates the client, and the line `bug` raises an unexpected error."""
    async for line in reader:
        if line == b"login\n":
            mark_authenticated()
        if line == b"bug\n":
            raise RuntimeError("a bug")
        writer.write(line)


class Client:
    def __init__(self, reader, writer):
        self._reader = reader
        self._writer = writer
        self.port = writer.get_extra_info("peername")[1]

    async def is_served(self, line=b"hello\n"):
        self._writer.write(line)
        try:
            return await self._reader.readline() == line
        except ConnectionError:
            return False


async def start_listener(handler=handle, **options):
    """Returns the listener's task, and a function that connects a client to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    is_listening = asyncio.Event()
    task = asyncio.create_task(listener.listen("127.0.0.1", port, handler, "tests", is_listening.set, **options))
    await asyncio.wait_for(is_listening.wait(), timeout=10)

    async def connect(first_line=b"hello\n"):
        client = Client(*await asyncio.open_connection("127.0.0.1", port))
        await client.is_served(first_line)
        await asyncio.sleep(2 / listener.CONNECTIONS_PER_SECOND)  # stays below the rate limit
        return client

    return task, connect


def test_the_oldest_unauthenticated_connection_makes_room_for_a_new_one(monkeypatch):
    monkeypatch.setattr(listener, "MAX_UNAUTHENTICATED_CONNECTIONS", 2)

    async def scenario():
        task, connect = await start_listener()
        clients = [await connect(b"login\n"), await connect(), await connect(), await connect()]
        assert [await client.is_served() for client in clients] == [True, False, True, True]
        task.cancel()
        await asyncio.wait([task])
        assert not await clients[0].is_served()

    asyncio.run(scenario())


def test_a_storm_of_clients_with_an_address_each_waits_its_turn(monkeypatch):
    monkeypatch.setattr(listener, "MAX_UNAUTHENTICATED_CONNECTIONS", 2)
    monkeypatch.setattr(listener, "HANDSHAKE_GRACE", 30)

    async def log_in_slowly(port, number):
        client = Client(*await asyncio.open_connection("127.0.0.1", port, local_addr=(f"127.0.1.{number}", 0)))
        await asyncio.sleep(0.05)
        return await client.is_served(b"login\n")

    async def scenario():
        task, connect = await start_listener()
        port = (await connect(b"login\n")).port
        assert all(await asyncio.gather(*(log_in_slowly(port, number) for number in range(1, 30))))
        task.cancel()

    asyncio.run(scenario())


def test_clients_that_gave_up_in_the_backlog_get_no_turn():
    handled = []

    async def count_and_handle(reader, writer, mark_authenticated):
        handled.append(writer)
        await handle(reader, writer, mark_authenticated)

    async def scenario():
        task, connect = await start_listener(count_and_handle)
        port = (await connect()).port
        for _ in range(50):  # this blocks the event loop, so none of them is accepted meanwhile
            with socket.create_connection(("127.0.0.1", port)) as impatient:
                impatient.sendall(b"hello\n")
        assert await (await connect()).is_served()
        assert len(handled) == 2
        task.cancel()

    asyncio.run(scenario())


def test_a_client_that_closes_its_end_after_its_request_can_be_answered():
    async def scenario():
        task, connect = await start_listener(serve_half_closed=True)
        with socket.create_connection(("127.0.0.1", (await connect()).port), timeout=10) as client:
            client.sendall(b"hello\n")
            client.shutdown(socket.SHUT_WR)
            assert await asyncio.to_thread(client.recv, 100) == b"hello\n"
        task.cancel()

    asyncio.run(scenario())


def test_only_a_bug_after_authentication_stops_the_listener():
    async def scenario():
        task, connect = await start_listener()
        await connect(b"bug\n")
        assert not task.done()
        client = await connect(b"login\n")
        await client.is_served(b"bug\n")
        with pytest.raises(RuntimeError, match="a bug"):
            await task

    asyncio.run(scenario())
