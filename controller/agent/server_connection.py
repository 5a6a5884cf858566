"""A node's connection to one server, over which it receives its intent and sends its reports and counters."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from pqslice.common import codec
from pqslice.common.codec import ProtocolError
from pqslice.common.errors import PqsliceError, Unavailable, printable
from pqslice.common.notifications import Trigger
from pqslice.common.rate_limiter import RateLimiter
from pqslice.common.tasks import EXPECTED_ERRORS, retry_forever, run_until_first_ends
from pqslice.controller.protocol import deltas, server_messages
from pqslice.controller.protocol.attachments import AttachAnswer, AttachRequest, DetachRequest
from pqslice.controller.protocol.base import SERVER_PROTOCOL, Position
from pqslice.controller.protocol.counters import NO_COUNTERS, Counters
from pqslice.controller.protocol.crypto_report import Handshake
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.protocol.report import HEARTBEAT_FIELDS, Report
from pqslice.controller.protocol.server_messages import (
    HEARTBEAT_SECONDS,
    Certified,
    Enrol,
    Enrolled,
    IntentDelta,
    Ping,
    Refused,
    ReportDelta,
    TraceReply,
    TraceRequest,
)
from pqslice.controller.runtime.addresses import parse_host_and_port
from pqslice.controller.runtime.crypto_inventory import describe_handshake
from pqslice.controller.runtime.settings import NODE_PORT
from pqslice.pqc.transport.channel import Channel
from pqslice.pqc.transport.tls import CertificateDatesError, TlsContext

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 3 * HEARTBEAT_SECONDS  # after this much silence from a server, the node tries the next one too
RELAY_TIMEOUT_SECONDS = 10
GOODBYE_SECONDS = 2  # for how long a node that is about to reconnect waits for the server to close the connection
MAX_REASON_LENGTH = 300  # of a server's refusal, as it is shown here

# Making reports for one server may take this share of a core, after an initial burst of CPU time.
REPORTING_CPU_SHARE = 0.2
REPORTING_BURST_SECONDS = 0.5
MIN_SECONDS_BETWEEN_REPORTS = 0.002
# If new tunnels are expected to take longer than this, a report waits until they are up or have stalled.
BUSY_POLL_SECONDS = 0.005


class ServerMessageHandler(Protocol):
    """What a connection needs from the daemon."""

    @property
    def busy_seconds(self) -> float:
        """For how long key exchanges are expected to go on. A report made sooner would be out of date at once."""

    @property
    def newest_intent(self) -> Intent:
        """The newest intent that the node has, from any server or from its disk."""

    def on_certificate(self, renewed: Certified) -> None: ...

    def on_intent(self, intent: Intent) -> None:
        """Takes a whole intent, which may be older than `newest_intent`."""

    def on_heartbeat(self, store: Position) -> None:
        """Takes a position of the store at which the server has nothing new for the node."""

    async def on_trace(self, request: TraceRequest) -> TraceReply: ...

    def report(self) -> Report: ...

    def counters(self) -> Counters: ...


class ServerConnection:
    """The connection to one server, which is opened again whenever it breaks."""

    def __init__(
        self, server: str, tls: TlsContext, handler: ServerMessageHandler, on_failure: Callable[[], None]
    ) -> None:
        self._server = server
        self._tls = tls
        self._handler = handler
        self._on_failure = on_failure
        self._channel: Channel | None = None
        self._pending_enrolments: dict[int, asyncio.Future[Certified | Refused]] = {}  # by request id
        self._pending_attachments: dict[int, asyncio.Future[AttachAnswer]] = {}  # likewise
        self._request_ids = itertools.count()
        self._counter_interval = Ping().counter_interval
        self._heard_at = time.monotonic()
        self._working_since: float | None = None
        self._is_first_attempt = True
        self.report_soon = Trigger()
        self.has_failed = False
        self.handshake: Handshake | None = None  # while the connection is open

    @property
    def is_starting(self) -> bool:
        """Whether it is too early to tell if the server works."""
        return self._is_first_attempt and not self._is_silent

    @property
    def is_working(self) -> bool:
        """Whether the server answers, and would learn of a change to the store."""
        return self._working_since is not None and not self._is_silent

    @property
    def seconds_working(self) -> float:
        if self._working_since is None or self._is_silent:
            return 0
        return time.monotonic() - self._working_since

    @property
    def _is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > PATIENCE_SECONDS

    async def run(self) -> NoReturn:
        await retry_forever(f"server {self._server}", self._connect_and_serve, self._record_failure)

    def say_goodbye(self, reason: str) -> None:
        """Tells the server why the node is about to close the connection, and that it will have another."""
        log.debug("leaving a server", extra={"server": self._server, "reason": reason})
        if self._channel:
            with contextlib.suppress(PqsliceError):
                server_messages.send(self._channel, Refused(code="moved", reason=reason))

    async def relay_enrolment(self, request: Enrol) -> Certified | Refused | None:
        """Returns None if the server is not connected."""
        if self._channel is None:
            return None
        request_id = next(self._request_ids)
        self._pending_enrolments[request_id] = asyncio.get_running_loop().create_future()
        try:
            server_messages.send(self._channel, request.model_copy(update={"id": request_id}))
            return await asyncio.wait_for(self._pending_enrolments[request_id], RELAY_TIMEOUT_SECONDS)
        finally:
            del self._pending_enrolments[request_id]

    async def ask(self, request: AttachRequest | DetachRequest) -> AttachAnswer:
        """Sends a request, and waits for the answer for as long as the connection lasts."""
        if self._channel is None:
            raise Unavailable("the connection to the server has broken")
        request_id = next(self._request_ids)
        self._pending_attachments[request_id] = asyncio.get_running_loop().create_future()
        try:
            server_messages.send(self._channel, request.model_copy(update={"id": request_id}))
            return await self._pending_attachments[request_id]
        finally:
            del self._pending_attachments[request_id]

    def _record_failure(self, _reason: str) -> None:
        self.has_failed = True
        self._is_first_attempt = False
        self._working_since = None
        self._on_failure()

    async def _connect_and_serve(self) -> None:
        host, port = parse_host_and_port(self._server, NODE_PORT)
        channel = await self._tls.connect(host, port, "server", last_message=_clock_refusal)
        log.debug("connected to a server", extra={"server": self._server})
        with contextlib.closing(channel):
            try:
                self._channel = channel
                self.handshake = describe_handshake(channel)
                await run_until_first_ends(self._receive_messages(channel), self._send_reports(channel))
                await self._prepare_to_reconnect(channel)
            except ProtocolError as error:
                server_messages.send(channel, Refused(reason=f"it cannot follow this server: {error}"))
                raise
            finally:
                self._channel = None
                self.handshake = None
                for answer in self._pending_attachments.values():
                    if not answer.done():
                        answer.set_exception(Unavailable("the connection to the server has broken"))

    async def _prepare_to_reconnect(self, channel: Channel) -> None:
        """Ends a connection whose certificates are out of date. The server counts as starting until the next works."""
        self._working_since = None
        self._is_first_attempt = True
        self.say_goodbye("it left to connect with new certificates")
        # Closing with a message unread would reset the connection, and the server might never see the goodbye.
        with contextlib.suppress(*EXPECTED_ERRORS):
            async with asyncio.timeout(GOODBYE_SECONDS):
                while True:
                    await channel.read()

    async def _receive_messages(self, channel: Channel) -> None:
        """Returns, so that the node reconnects, when it gets a new certificate or the server's root CA is retired."""
        intent: Intent | None = None  # the last one from this connection, to which the next delta applies
        while channel.peer and channel.peer.root in self._tls.roots:
            message = await server_messages.receive(channel)
            match message:
                case Intent():
                    if message.protocol < SERVER_PROTOCOL:  # its next message would be a delta that looks whole
                        raise ProtocolError("the server runs an earlier release; upgrade the servers first")
                    intent = deltas.reuse_unchanged(self._handler.newest_intent, message)
                    self._handler.on_intent(intent)
                case IntentDelta():
                    if intent is None:
                        raise ProtocolError("the other end sent a change before the whole")
                    intent = deltas.apply(intent, message.delta)
                    self._handler.on_intent(intent)
                case Ping():
                    self._handle_ping(message)
                case Certified():
                    self._handler.on_certificate(message)
                    return
                case Enrolled():
                    pending = self._pending_enrolments.get(message.id)
                    if pending and not pending.done():
                        pending.set_result(message.answer)
                case AttachAnswer():
                    answer = self._pending_attachments.get(message.id)
                    if answer and not answer.done():
                        answer.set_result(message)
                case TraceRequest():
                    server_messages.send(channel, await self._handler.on_trace(message))
                case Refused():
                    raise PqsliceError(printable(message.reason, MAX_REASON_LENGTH))

    def _handle_ping(self, ping: Ping) -> None:
        if self.has_failed:
            self.report_soon()
        if self._is_silent:
            self._working_since = None
        self._counter_interval = ping.counter_interval
        self._heard_at = time.monotonic()
        self._is_first_attempt = False
        self.has_failed = False
        if ping.is_cut_off:
            self._working_since = None
        elif self._working_since is None:
            self._working_since = self._heard_at
        if ping.position:
            self._handler.on_heartbeat(ping.position)

    async def _send_reports(self, channel: Channel) -> NoReturn:
        """Sends a report when something has changed and at each heartbeat, and the counters when they are due."""
        cpu_limiter = RateLimiter(REPORTING_CPU_SHARE, REPORTING_BURST_SECONDS)
        sender = _ReportSender(self._server, channel, self._handler)
        while True:
            cpu_at_start = time.thread_time()
            sender.send_report()
            sender.send_counters(self._counter_interval)
            pause = cpu_limiter.spend(time.thread_time() - cpu_at_start)
            await channel.drain()
            await asyncio.sleep(min(HEARTBEAT_SECONDS, max(MIN_SECONDS_BETWEEN_REPORTS, pause)))
            await self.report_soon.wait(max(0, sender.next_heartbeat - time.monotonic()))
            if self._handler.busy_seconds > BUSY_POLL_SECONDS:
                while self._handler.busy_seconds and time.monotonic() < sender.next_heartbeat:
                    await self.report_soon.wait(BUSY_POLL_SECONDS)


class _ReportSender:
    """Remembers what one connection has carried, so that only changes are sent."""

    def __init__(self, server: str, channel: Channel, handler: ServerMessageHandler) -> None:
        self._server = server
        self._channel = channel
        self._handler = handler
        self._report: Report | None = None
        self._counters = NO_COUNTERS
        self._counted_at = -math.inf
        self.next_heartbeat = 0.0

    def send_report(self) -> None:
        report = self._handler.report()
        if self._server in report.unreachable:
            # The server has sent nothing yet on this connection. But if it gets the report, it has been reached.
            others = [server for server in report.unreachable if server != self._server]
            report = report.model_copy(update={"unreachable": others})
        if self._report is None:
            server_messages.send(self._channel, report)
        else:
            delta = deltas.between(self._report, report)
            if delta.changed_parts <= HEARTBEAT_FIELDS and time.monotonic() < self.next_heartbeat:
                return
            server_messages.send(self._channel, ReportDelta(delta=delta))
        self._report = report
        self.next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS

    def send_counters(self, interval: float) -> None:
        if time.monotonic() - self._counted_at < interval:
            return
        self._counted_at = time.monotonic()
        counters = self._handler.counters()
        if counters != self._counters:
            server_messages.send(self._channel, counters)
            self._counters = counters


def _clock_refusal(error: CertificateDatesError) -> bytes:
    """Returns the last message for a server whose certificate is not valid at the time on this node's clock."""
    return codec.encode(Refused(code="clock", reason=str(error)))
