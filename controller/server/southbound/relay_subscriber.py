"""Subscribes to every other server of the cluster, so that this server knows of the nodes that are connected there."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import time
from typing import NoReturn

from pqslice.common.codec import ProtocolError
from pqslice.common.errors import Unavailable
from pqslice.common.pacing import Pacer
from pqslice.common.silence import silence_timeout
from pqslice.common.tasks import retry_forever, run_until_first_ends
from pqslice.controller.protocol import deltas, server_messages
from pqslice.controller.protocol.server_messages import Refused, TraceReply, TraceRequest
from pqslice.controller.runtime.addresses import parse_host_and_port
from pqslice.controller.runtime.crypto_inventory import describe_handshake
from pqslice.controller.runtime.settings import NODE_PORT
from pqslice.controller.server.health.presences import RECONNECT_SECONDS, EncodedCounters, NodePresence
from pqslice.controller.server.service import Service
from pqslice.controller.server.southbound import relay_messages
from pqslice.controller.server.southbound.relay_messages import (
    Checkpoint,
    ForwardedReply,
    ForwardedTrace,
    NodeCounters,
    NodeUpdate,
    Subscribe,
)
from pqslice.pqc.transport.channel import Channel
from pqslice.pqc.transport.tls import TlsContext

log = logging.getLogger(__name__)

CLOCK_TOLERANCE = 1  # seconds; a smaller change between two servers' clocks is taken for a delay
FIRST_FORMAT_WITH_RELAY = 2  # a server that writes an earlier store format is too old to relay anything


class RelaySubscribers:
    """Keeps one subscription for each other server in the store's list."""

    def __init__(self, service: Service, tls: TlsContext, own_address: str) -> None:
        self._service = service
        self._tls = tls
        self._own_address = own_address
        self._subscriptions: dict[str, _Subscription] = {}  # by the server's address

    async def run(self) -> NoReturn:
        service = self._service
        while True:
            servers = service.state.head.servers
            others = set(servers) - {self._own_address}
            for server in self._subscriptions.keys() - others:
                del self._subscriptions[server]
                service.presences.set_unreachable(server, None)
            self._subscriptions = {server: _Subscription(service, self._tls, server) for server in others}
            # The list seldom changes, so then all subscriptions simply start again.
            await run_until_first_ends(
                service.store_changed.wait_until(lambda: service.state.head.servers != servers),  # noqa: B023
                *(subscription.run() for subscription in self._subscriptions.values()),
            )

    async def trace(self, server: str, node: str, request: TraceRequest) -> TraceReply:
        """Has another server ask one of its nodes. The caller limits the time."""
        if server not in self._subscriptions:
            raise Unavailable(f"the server of {node} has been removed; try again")
        return await self._subscriptions[server].trace(node, request)


class _Subscription:
    """The connection to one other server, which is opened again whenever it breaks."""

    def __init__(self, service: Service, tls: TlsContext, server: str) -> None:
        self._service = service
        self._presences = service.presences
        self._tls = tls
        self._server = server
        self._channel: Channel | None = None
        self._has_answered = False  # the last attempt got as far as a TLS connection
        self._trace_ids = itertools.count()
        self._pending_traces: dict[int, asyncio.Future[TraceReply | Refused]] = {}

        # These two belong to one connection.
        self._received: dict[str, NodePresence] = {}  # as the other server has them, by node
        self._clock_offset: float | None = None  # the other server's monotonic clock minus this one's

    async def run(self) -> NoReturn:
        await retry_forever(f"server {self._server}", self._connect_and_follow, self._record_failure)

    async def trace(self, node: str, request: TraceRequest) -> TraceReply:
        if self._channel is None:
            raise Unavailable(f"the server of {node} cannot be reached; try again")
        trace_id = next(self._trace_ids)
        self._pending_traces[trace_id] = asyncio.get_running_loop().create_future()
        try:
            forwarded = ForwardedTrace(node=node, request=request.model_copy(update={"id": trace_id}))
            relay_messages.send(self._channel, forwarded)
            answer = await self._pending_traces[trace_id]
        finally:
            del self._pending_traces[trace_id]
        if isinstance(answer, Refused):
            raise Unavailable(answer.reason)
        return answer

    def _record_failure(self, reason: str) -> None:
        record = self._service.state.servers.get(self._server)
        is_only_outdated = self._has_answered and record is not None and record.format < FIRST_FORMAT_WITH_RELAY
        self._presences.set_unreachable(self._server, None if is_only_outdated else reason)

    async def _connect_and_follow(self) -> None:
        self._has_answered = False
        host, port = parse_host_and_port(self._server, NODE_PORT)
        channel = await self._tls.connect(host, port, "server")
        self._has_answered = True
        self._channel = channel
        self._service.relay_handshakes[self._server] = describe_handshake(channel)
        try:
            with contextlib.closing(channel):
                await run_until_first_ends(self._send_heartbeats(channel), self._receive_updates(channel))
        finally:
            self._channel = None
            self._service.relay_handshakes.pop(self._server, None)
            self._received = {}
            self._clock_offset = None
            kept = self._presences.lose_server(self._server)
            reason = f"it was connected to the server at {self._server}, which this server has lost"
            asyncio.get_running_loop().call_later(RECONNECT_SECONDS, self._presences.give_up, kept, reason)

    async def _send_heartbeats(self, channel: Channel) -> None:
        """Returns, so that the connection is opened again, once the other server's root CA is retired."""
        while channel.peer and channel.peer.root in self._tls.roots:
            relay_messages.send(channel, Subscribe(server=self._server))
            await asyncio.sleep(server_messages.HEARTBEAT_SECONDS)

    async def _receive_updates(self, channel: Channel) -> NoReturn:
        while True:
            async with silence_timeout(server_messages.DEAD_PEER_SECONDS):
                batch = await channel.receive_batch(relay_messages.MAX_MESSAGE_BYTES)
            pacer = Pacer()
            for raw in batch:
                self._handle(relay_messages.decode(raw))
                await pacer.pause_if_due()
            await asyncio.sleep(0)

    def _handle(self, message: relay_messages.Message | None) -> None:
        match message:
            case NodeUpdate():
                self._handle_update(message)
            case NodeCounters():
                for node, text in message.by_node.items():
                    self._presences.set_counters(node, EncodedCounters(text), self._server)
            case Checkpoint():
                self._handle_checkpoint(message)
            case ForwardedReply():
                pending = self._pending_traces.get(message.id)
                if pending and not pending.done():
                    pending.set_result(message.answer)

    def _handle_update(self, update: NodeUpdate) -> None:
        earlier = self._received.pop(update.name, None)
        if update.delta is not None:
            if earlier is None:
                raise ProtocolError("the other end sent a change before the whole")
            self._received[update.name] = deltas.apply(earlier, update.delta)
        elif update.presence:
            self._received[update.name] = update.presence
        self._publish(update.name)

    def _handle_checkpoint(self, checkpoint: Checkpoint) -> None:
        is_first = self._clock_offset is None
        offset = checkpoint.clock - time.monotonic()
        if self._clock_offset is None or abs(offset - self._clock_offset) > CLOCK_TOLERANCE:
            self._clock_offset = offset
        else:  # a delay only ever makes the other clock seem earlier
            self._clock_offset = max(self._clock_offset, offset)
        if is_first:
            log.debug("following another server's nodes", extra={"server": self._server, "nodes": len(self._received)})
            self._presences.set_unreachable(self._server, None)
            for node in self._received:
                self._publish(node)
        self._presences.set_checked_revision(checkpoint.checked_revision, self._server)

    def _publish(self, node: str) -> None:
        """Nothing is published before the first checkpoint, which relates the other server's clock to this one's."""
        if self._clock_offset is None:
            return
        presence = self._received.get(node)
        if presence:
            presence = dataclasses.replace(presence, clock_offset=presence.clock_offset + self._clock_offset)
        self._presences.set(node, presence, self._server)
