"""A node's connection to one server. Losing it changes nothing on the node."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NoReturn

from pqslice.common.errors import PqsliceError, printable
from pqslice.common.tasks import Nudge, first_to_end, keep_trying
from pqslice.controller import protocol
from pqslice.controller.protocol import Certified, Intent, Refused, Report, TraceReply, TraceRequest
from pqslice.controller.settings import NODE_PORT, host_and_port
from pqslice.pqc.tls import Channel, Endpoint

# Making a report may take at most about this share of the node's time.
REPORTING_SHARE = 0.1


class ServerLink:
    def __init__(
        self,
        server: str,
        endpoint: Endpoint,
        on_certificate: Callable[[Certified], None],
        on_intent: Callable[[Intent], None],
        on_trace: Callable[[TraceRequest], Awaitable[TraceReply]],
        report: Callable[[], Report],
    ) -> None:
        self._server, self._endpoint, self._on_certificate = server, endpoint, on_certificate
        self._on_intent, self._on_trace, self._report = on_intent, on_trace, report
        self.report_soon = Nudge()

    async def run(self) -> NoReturn:
        await keep_trying(f"server {self._server}", self._converse)

    async def _converse(self) -> None:
        channel = await self._endpoint.connect(*host_and_port(self._server, NODE_PORT), "server")
        with contextlib.closing(channel):
            await first_to_end(self._listen(channel), self._tell(channel))

    async def _listen(self, channel: Channel) -> NoReturn:
        while True:
            match message := await protocol.receive(channel):
                case Intent():
                    self._on_intent(message)
                case Certified():
                    self._on_certificate(message)
                    raise PqsliceError("calling again with a renewed certificate")
                case TraceRequest():
                    protocol.send(channel, await self._on_trace(message))
                case Refused():
                    raise PqsliceError(printable(message.reason, 300))

    async def _tell(self, channel: Channel) -> NoReturn:
        clock = asyncio.get_running_loop().time
        while True:
            started = clock()
            protocol.send(channel, self._report())
            cost = clock() - started
            await channel.drain()
            await asyncio.sleep(min(protocol.HEARTBEAT, max(0.01, cost / REPORTING_SHARE)))
            await self.report_soon.wait(protocol.HEARTBEAT)
