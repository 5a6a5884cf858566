"""`pqslice run`: follows the servers' intent, and keeps a data path going for it."""

import asyncio
import contextlib
import logging
from importlib.metadata import version

from pqslice.common.errors import cause
from pqslice.common.files import sole_owner
from pqslice.common.tasks import EXPECTED, Changes, Nudge, first_to_end, keep_trying
from pqslice.controller.node import backends, exporter, reporting, tracing
from pqslice.controller.node.channels import Channels
from pqslice.controller.node.data_path import DataPath
from pqslice.controller.node.disk import Disk, Enrolment, Memory
from pqslice.controller.node.guarantees import Guarantees
from pqslice.controller.node.prober import Prober
from pqslice.controller.node.server_link import ServerLink
from pqslice.controller.node.switch import Switch
from pqslice.controller.node.tunnels import Tunnels
from pqslice.controller.protocol import Certified, Intent, Report, TraceReply, TraceRequest, Trouble
from pqslice.controller.settings import Settings
from pqslice.controller.topology.model import Node
from pqslice.dpu.links import Links, find_uplink
from pqslice.pqc import certificates
from pqslice.pqc.tls import Endpoint

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._disk = settings, Disk(settings.node_dir)
        self.identity = self._disk.identity()
        self._endpoint = Endpoint(self.identity.root, self.identity)
        self.intent = self._disk.load(Intent)
        self._version = version("pqslice")
        self._intents, self._nudge = Changes(), Nudge()
        self._path: DataPath | None = None
        self._trouble = Trouble(code="starting", message="the controller is starting")
        self._unsaved: list[Trouble] = []
        self._servers = [
            ServerLink(server, self._endpoint, self._on_certificate, self._on_intent, self._on_trace, self.report)
            for server in self._disk.load(Enrolment).servers
        ]

    async def run(self) -> None:
        log.info("running as %s", self.identity.subject.name)
        data_path = keep_trying("data path", self._run_data_path, self._on_failure)
        with sole_owner(self._disk.directory / "run.lock", "a controller"):
            metrics = [exporter.serve(listen, self._metrics)] if (listen := self._settings.metrics_listen) else []
            await first_to_end(data_path, *metrics, *(server.run() for server in self._servers))

    def _metrics(self) -> bytes:
        from pqslice.controller.metrics import Page

        page, name, report = Page(), self.identity.subject.name, self.report()
        page.add_node(name, report, self.identity.expires)
        page.add_slices(name, report, {slice_id: part.name for slice_id, part in self.intent.slices.items()})
        return page.render()

    def report(self) -> Report:
        if self._path and self._path.applied.facts:
            findings = reporting.findings(self._path)
            return Report(version=self._version, **findings | {"warnings": findings["warnings"] + self._unsaved})
        return Report(version=self._version, trouble=self._trouble, warnings=self._unsaved)

    def _report_soon(self) -> None:
        for server in self._servers:
            server.report_soon()

    def _on_failure(self, reason: str) -> None:
        self._trouble = Trouble(code="data_path", message=reason)
        self._report_soon()

    def _on_certificate(self, renewed: Certified) -> None:
        self.identity = self.identity.with_chain(certificates.from_pem(renewed.chain.encode()))
        self._endpoint.use(self.identity)

    def _on_intent(self, intent: Intent) -> None:
        if (intent.generation, intent.revision) <= (self.intent.generation, self.intent.revision):
            return
        try:
            self._disk.save(intent)
            self._unsaved = []
        except EXPECTED as error:  # a deletion must take effect even on a full disk
            self._unsaved = [Trouble(code="intent_unsaved", message=f"cannot save its intent: {cause(error)}")]
        self.intent = intent
        self._intents.announce()
        self._nudge()

    async def _on_trace(self, request: TraceRequest) -> TraceReply:
        if self._path is None:
            return TraceReply(id=request.id, dropped=self._trouble.message)
        return await tracing.trace(self._path, request)

    async def _run_data_path(self) -> None:
        """Ends when OVS is lost or the node's own settings change. The next run adopts what this one leaves."""
        memory = self._disk.load(Memory)
        # A node that was removed goes on with its last settings, to take everything down.
        while (node := self.intent.node or memory.node) is None:
            await self._intents.next()
        ports = self.intent.ports

        def current() -> Intent | None:
            return self.intent if (self.intent.node or node, self.intent.ports) == (node, ports) else None

        async with contextlib.AsyncExitStack() as stack:
            path = await self._open(stack, node, memory)
            stack.callback(setattr, self, "_path", None)
            self._path, self._trouble = path, Trouble(code="starting", message="the controller is starting")
            await first_to_end(
                path.run(current, self._report_soon),
                path.watch_backend(),
                path.switch.until_lost(),
                path.tunnels.keep_time(),
                path.channels.run(),
                path.prober.run(path.switch.openflow.send_frame),
            )

    async def _open(self, stack: contextlib.AsyncExitStack, node: Node, memory: Memory) -> DataPath:
        name, ports, settings = self.identity.subject.name, self.intent.ports, self._settings
        links = await stack.enter_async_context(Links.open(self._nudge))
        uplink = find_uplink(await links.all(), node.address, node.uplink)
        kind, site = await backends.choose(node, settings), await backends.site_of(node, uplink.name, ports, settings)
        prober = Prober(self._report_soon)
        datapath = backends.DATAPATHS[kind]
        switch = await stack.enter_async_context(
            Switch.open(settings.ovs_run_dir, datapath, links, self._nudge, prober.on_packet)
        )
        if memory.backend not in (None, kind):
            await switch.empty()
            await backends.clear(memory.backend, site)
        if (memory.node, memory.backend) != (node, kind):
            memory = memory.model_copy(update={"node": node, "backend": kind})
            await asyncio.to_thread(self._disk.save, memory)
        backend = backends.make(kind, site)
        stack.push_async_callback(backend.close)
        tunnels = Tunnels(name, backend, self._nudge)
        address = str(node.control_address or node.address)
        channels = Channels(name, address, ports.channel, self._endpoint, tunnels, self._report_soon)
        return DataPath(
            name=name,
            node=node,
            disk=self._disk,
            memory=memory,
            links=links,
            switch=switch,
            backend=backend,
            tunnels=tunnels,
            channels=channels,
            prober=prober,
            guarantees=Guarantees(uplink.name),
            nudge=self._nudge,
        )
