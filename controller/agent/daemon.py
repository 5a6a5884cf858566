"""`pqslice run`: the controller's main object, which receives the intent and keeps a reconciler running for it."""

import asyncio
import contextlib
import functools
import logging
import time
from dataclasses import dataclass
from typing import NoReturn, cast

from cryptography import x509

from pqslice.common.files import exclusive_lock
from pqslice.common.notifications import ChangeNotifier, Trigger
from pqslice.common.tasks import retry_forever, run_until_first_ends
from pqslice.common.version import installed_version
from pqslice.controller.agent.cni import socket_server
from pqslice.controller.agent.cni.attached_ports import AttachedPorts
from pqslice.controller.agent.cni.attacher import Attacher
from pqslice.controller.agent.dhcp.server import DhcpServer
from pqslice.controller.agent.peers.channels import Channels
from pqslice.controller.agent.peers.client_listener import ClientListener
from pqslice.controller.agent.reconcile.apply import backends
from pqslice.controller.agent.reconcile.apply.chassis import Chassis
from pqslice.controller.agent.reconcile.apply.guarantees import Guarantees
from pqslice.controller.agent.reconcile.apply.switch import Switch, is_bridge_running, open_switch
from pqslice.controller.agent.reconcile.reconciler import Components, Reconciler
from pqslice.controller.agent.reconcile.resync import PassTrigger, RecentRepairs
from pqslice.controller.agent.reconcile.snapshot import Snapshot
from pqslice.controller.agent.reconcile.steering_reconciler import SteeringReconciler
from pqslice.controller.agent.revisions import Revisions
from pqslice.controller.agent.server_connections import ServerConnections
from pqslice.controller.agent.status import tracing
from pqslice.controller.agent.status.exporter import serve_metrics
from pqslice.controller.agent.status.node_status import NodeStatus
from pqslice.controller.agent.status.reporter import Reporter
from pqslice.controller.agent.status.steering_reporter import SteeringReporter
from pqslice.controller.agent.status.watchdog import Watchdog
from pqslice.controller.keying.key_manager import KeyManager
from pqslice.controller.keying.peer_session import load_exchange_code
from pqslice.controller.keying.prober import Prober, ProbeState
from pqslice.controller.keying.tunnel_spec import TunnelId
from pqslice.controller.model.topology import Node
from pqslice.controller.protocol.base import Position
from pqslice.controller.protocol.counters import NO_COUNTERS, Counters
from pqslice.controller.protocol.crypto_report import NodeCrypto
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.protocol.report import Condition, Report, SliceReport
from pqslice.controller.protocol.server_messages import Certified, TraceReply, TraceRequest
from pqslice.controller.protocol.warning_codes import NormalCondition, WarningCode
from pqslice.controller.runtime import crypto_inventory
from pqslice.controller.runtime.metrics import MetricsPage, NodeSample
from pqslice.controller.runtime.settings import Settings
from pqslice.controller.runtime.state_directory import Enrolment, PersistentState, SeenPosition, StateDirectory
from pqslice.dpu.backend import Backend, BackendConfig
from pqslice.dpu.fast_path import classifier
from pqslice.dpu.host.links import Link, Links, find_uplink
from pqslice.pqc.kex import psk
from pqslice.pqc.pki import certificates
from pqslice.pqc.transport.tls import TlsContext

log = logging.getLogger(__name__)

SAVE_RETRY_SECONDS = 5

_STARTING = Condition(code=NormalCondition.STARTING, message="the controller is starting")


@dataclass(frozen=True)
class _OpenNode:
    """What either kind of reconciler needs: the open connections to the kernel and OVS, and the chosen backend."""

    node: Node
    state: PersistentState
    links: Links
    uplink: Link
    switch: Switch
    backend_config: BackendConfig
    prober: Prober


class Agent:
    """The controller of one node.

    It starts from the intent that it saved last, so it needs no server to run. The reconciler is replaced whenever OVS
    restarts or the node's own settings change. The connections to the servers are not affected by that.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._version = installed_version()
        self._state_directory = StateDirectory.for_node(settings)
        self._identity = self._state_directory.load_identity()

        self._intent = self._state_directory.load(Intent)  # the one in use
        self._received_intent = self._intent  # the newest, which is put to use once it has been saved
        saved_position = self._state_directory.load(SeenPosition)
        self._revisions = Revisions(self._identity.subject.deployment, saved_position, self._intent.position)
        self._save_trigger = Trigger()
        self._intent_changed = ChangeNotifier()

        self._tls = TlsContext(self._trusted_roots(), self._identity)
        # A new edge client has only the fingerprint of the root certificate, so it is sent the certificate itself.
        self._tls_for_clients = TlsContext(self._trusted_roots(), self._identity, sends_root=True)

        self._pass_trigger = PassTrigger()
        self._repairs = RecentRepairs()
        self._reconciler: Reconciler | None = None  # also None on a steering node
        self._reporter: Reporter | SteeringReporter | None = None
        self._last_applied_intent: Intent | None = None  # by a reconciler that has since ended
        self._why_not_reconciling = _STARTING  # reported while there is no snapshot

        self._servers = ServerConnections(self._name, self._tls, self)
        self._servers.set_servers(self._intent.servers or self._state_directory.load(Enrolment).servers)

        self._attached_ports = AttachedPorts(self._state_directory)
        self._attached_ports.follow(self._intent)
        self._attacher = Attacher(
            self._attached_ports,
            self._servers,
            current_reconciler=lambda: self._reconciler,
            request_pass=lambda: self._pass_trigger.request("intent"),
        )

    async def run(self) -> None:
        """Runs the controller until it is cancelled. The data path goes on forwarding afterwards."""
        log.info("running as %s", self._name)
        with exclusive_lock(self._state_directory.directory / "run.lock", "a controller"):
            tasks = [retry_forever("data path", self._run_reconciler, self._on_reconciler_failure)]
            if self._settings.metrics_listen:
                tasks.append(serve_metrics(self._settings.metrics_listen, self._render_metrics))
            tasks += [retry_forever("CNI socket", self._serve_cni), self._attacher.sweep_forever()]
            await run_until_first_ends(*tasks, self._servers.run(), self._save_and_adopt_intents())

    async def _serve_cni(self) -> None:
        await socket_server.serve(self._settings.cni_socket, self._attacher.handle)

    @property
    def _name(self) -> str:
        return self._identity.subject.name

    # Reports

    @property
    def busy_seconds(self) -> float:
        return self._reconciler.busy_seconds if self._reconciler else 0

    def report(self) -> Report:
        """Returns the node's current status, as the servers receive it."""
        status = self._reporter.status() if self._reporter else None
        if status is None:
            status = NodeStatus(failure=self._why_not_reconciling)
        warnings = list(status.warnings)
        unsaved = dict(self._state_directory.unsaved)  # a copy, because the thread that saves the intent changes it
        if unsaved:
            _, reason = next(iter(unsaved.values()))
            warnings.append(Condition(code=WarningCode.INTENT_UNSAVED, message=f"cannot save its state: {reason}"))
        # A server retires the old root CA once every node lists the new one, so only saved roots are listed.
        roots = [] if Intent in unsaved else [certificates.fingerprint_of(root) for root in self._tls.roots]
        # Validation is skipped, because it would take time in proportion to the number of slices.
        return Report.model_construct(
            version=self._version,
            clock=round(time.monotonic(), 3),
            time=round(time.time()),
            seen=self._revisions.seen.rank(),
            seen_run=self._revisions.seen.run,
            applied_generation=status.applied_generation,
            applied_revision=self._revisions.applied_revision(status.applied_generation, status.applied_revision),
            roots=roots,
            unreachable=self._servers.unreachable,
            facts=status.facts,
            crypto=self._crypto(status),
            trouble=status.failure,
            warnings=warnings,
            offload=status.offload,
            why_not_better=status.why_not_better,
            fast_path=status.fast_path,
            fast_path_reason=status.fast_path_reason,
            guarantee_problem=status.guarantee_problem,
            channels=cast(dict[str, str], status.channel_problems),
            slices=cast(dict[str, SliceReport], status.slices),  # not copied: an unchanged object compares fast
            tunnels=status.tunnel_count,
            sas=status.sa_count,
        )

    def _crypto(self, status: NodeStatus) -> NodeCrypto:
        libraries = crypto_inventory.library_versions() | {"Linux": crypto_inventory.kernel_release()}
        if status.engine_version:
            libraries["pqslice-engine"] = status.engine_version
        chain = [crypto_inventory.describe_certificate(certificate) for certificate in self._identity.chain]
        return NodeCrypto.model_construct(libraries=libraries, certificates=chain, servers=self._servers.handshakes)

    def counters(self) -> Counters:
        return self._reporter.counters() if self._reporter else NO_COUNTERS

    def _render_metrics(self) -> bytes:
        report = self.report()
        slice_names = {slice_id: slice_intent.name for slice_id, slice_intent in self._intent.slices.items()}
        page = MetricsPage()
        sample = NodeSample(name=self._name, report=report, counters=self.counters(), clock=report.clock)
        page.add_node(sample, report.applied_revision, self._identity.expires)
        page.add_slices(sample, slice_names)
        return page.render()

    # Messages from the servers

    def on_certificate(self, renewed: Certified) -> None:
        chain = certificates.from_pem(renewed.chain.encode())
        self._identity = self._identity.save_renewed_chain(chain, self._tls.roots)
        self._update_tls()

    @property
    def newest_intent(self) -> Intent:
        return self._received_intent

    def on_intent(self, intent: Intent) -> None:
        if intent.position.rank() > self._received_intent.position.rank():
            log.debug("intent received", extra={"generation": intent.generation, "revision": intent.revision})
            self._received_intent = intent
            self._revisions.on_intent(intent.position)
            self._save_trigger()

    def on_heartbeat(self, store: Position) -> None:
        self._revisions.on_heartbeat(store, self._received_intent.position)
        self._save_trigger()

    async def on_trace(self, request: TraceRequest) -> TraceReply:
        if self._reconciler is None:
            return TraceReply(id=request.id, dropped=self._why_not_reconciling.message)
        return await tracing.trace(self._reconciler, request)

    # Putting an intent to use

    async def _save_and_adopt_intents(self) -> NoReturn:
        """Saves each new intent before it is used, so that a restart never goes back to an older one.

        The intent is written in a thread, so that a slow disk delays nothing else. Failed saves are retried.
        """
        state_directory = self._state_directory
        while True:
            await self._save_trigger.wait(SAVE_RETRY_SECONDS)
            intent = self._received_intent
            if intent is not self._intent or Intent in state_directory.unsaved:
                with contextlib.suppress(OSError):  # a deletion must take effect even if nothing can be written
                    await asyncio.to_thread(state_directory.save, intent)
            if intent is not self._intent:
                self._adopt(intent)
            if seen := self._revisions.take_unsaved(time.monotonic(), is_connected=bool(self._servers.in_use)):
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(state_directory.save, seen)
            for record_type, (record, _) in list(state_directory.unsaved.items()):
                if record_type is not Intent:
                    with contextlib.suppress(OSError):
                        state_directory.save(record)

    def _adopt(self, intent: Intent) -> None:
        previous = self._intent
        self._intent = intent
        self._attached_ports.follow(intent)
        if intent.roots != previous.roots:
            self._update_tls()
        if intent.servers and intent.servers != previous.servers:
            self._servers.set_servers(intent.servers)
        self._intent_changed.notify()
        self._pass_trigger.request("intent")
        if self._reconciler is None:  # otherwise the pass ends with a report
            self._servers.report_soon()

    def _trusted_roots(self) -> list[x509.Certificate]:
        """Returns the node's own root certificate or, while the root CA is being replaced, the intent's two."""
        if not self._intent.roots:
            return [self._identity.root]
        return certificates.from_pem("".join(self._intent.roots).encode())

    def _update_tls(self) -> None:
        for tls in (self._tls, self._tls_for_clients):
            tls.set_credentials(self._trusted_roots(), self._identity)

    # Running the reconciler

    async def _run_reconciler(self) -> None:
        """Runs one reconciler, until OVS disconnects or the node's own settings change.

        The next reconciler takes over the flows, ports and SAs that this one leaves behind.
        """
        state = self._state_directory.load(PersistentState)
        # A node that was removed from the topology goes on with its last settings, to take everything down.
        node = self._intent.node or state.node
        while node is None:
            await self._intent_changed.wait_for_change()
            node = self._intent.node
        ports = self._intent.ports

        def current_intent() -> Intent | None:
            intent = self._attached_ports.usable_intent
            has_same_settings = (intent.node or node) == node and intent.ports == ports
            return intent if has_same_settings else None

        async with contextlib.AsyncExitStack() as stack:
            opened = await self._open_node(stack, node, state)
            stack.callback(self._forget_reporter)
            self._why_not_reconciling = _STARTING
            reconciler: Reconciler | SteeringReconciler
            services = []
            if node.offload == "steer":
                reconciler = self._create_steering_reconciler(opened)
                self._reporter = SteeringReporter(reconciler)
            else:
                backend = backends.create_backend(opened.state.backend, opened.backend_config)
                stack.push_async_callback(backend.close)
                reconciler = self._create_reconciler(opened, backend)
                self._reconciler = reconciler
                stack.callback(self._forget_reconciler, reconciler)
                dhcp = DhcpServer(self._latest_snapshot)
                watchdog = Watchdog(self._servers.report_soon)
                self._reporter = Reporter(
                    reconciler,
                    self._settings.run_dir,
                    get_stall=lambda: watchdog.stall,
                    get_dhcp_floods=lambda: dhcp.flooding,
                )
                services.append(dhcp.run(opened.switch.management_socket))
                services.append(watchdog.watch_ovs(opened.switch.openflow))
                if opened.state.backend == "engine":
                    services.append(watchdog.watch_engine(opened.backend_config.run_dir))
            await run_until_first_ends(reconciler.run(current_intent, self._on_progress), *services)

    def _on_progress(self) -> None:
        self._attacher.progress.notify()
        self._servers.report_soon()

    def _latest_snapshot(self) -> Snapshot | None:
        return self._reconciler.snapshot if self._reconciler else None

    async def _open_node(self, stack: contextlib.AsyncExitStack, node: Node, state: PersistentState) -> _OpenNode:
        """Connects to the kernel and OVS, chooses the backend, and clears out any backend that was in use before."""
        ports = self._intent.ports
        is_steering = node.offload == "steer"
        prober = Prober(self._on_probe_change)
        links = await stack.enter_async_context(Links.open(lambda: self._pass_trigger.request("interfaces")))
        await self._stop_outdated_fast_path(links)
        uplink = find_uplink(await links.list_links(), node.address, node.uplink)
        backend_kind = await backends.choose_backend(node, self._settings)
        backend_config = await backends.backend_config(node, uplink.name, ports, self._settings)
        switch = await stack.enter_async_context(
            open_switch(
                settings=self._settings,
                backend_kind=backend_kind,
                backend_config=backend_config,
                is_steering=is_steering,
                links=links,
                state_directory=self._state_directory,
                on_ovsdb_change=lambda: self._pass_trigger.request("ovsdb"),
                on_packet=prober.on_packet,
            )
        )
        # Existing tunnels cannot be taken over if they are in the other backend, or if the saved state with their tags
        # is lost. A node that turns into a steering node keeps none either.
        if state.backend != backend_kind or (is_steering and state.node != node):
            await switch.stop_forwarding()
            await backends.clear_backend(state.backend or backend_kind, backend_config)
        elif state.node and state.node.offload == "packet" and node.offload != "packet":
            await switch.stop_forwarding()  # before the first pass lifts the rules that keep VXLAN on the uplink
        if state.node != node or state.backend != backend_kind:
            state = state.model_copy(update={"node": node, "backend": backend_kind})
            self._state_directory.save(state)
        return _OpenNode(
            node, state, links=links, uplink=uplink, switch=switch, backend_config=backend_config, prober=prober
        )

    async def _stop_outdated_fast_path(self, links: Links) -> None:
        """Detaches the classifier if OVS is down and the intent has changed since the last pass.

        The classifier goes on forwarding while OVS restarts. But no pass can run without OVS, so the classifier would
        otherwise go on forwarding for an endpoint that has been removed.
        """
        applied = self._last_applied_intent
        is_up_to_date = applied is not None and applied.position.rank() == self._intent.position.rank()
        if not is_up_to_date and not await is_bridge_running(self._settings.ovs_run_dir):
            await classifier.detach_from_all_but({}, await links.list_links())

    def _create_reconciler(self, opened: _OpenNode, backend: Backend) -> Reconciler:
        ports = self._intent.ports
        load_exchange_code()
        read_psk = functools.partial(psk.read, self._settings.node_dir / "psk")
        keys = KeyManager(self._name, backend, lambda: self._pass_trigger.request("keys"), read_psk)
        channels = Channels(
            name=self._name,
            address=str(opened.node.control_address or opened.node.address),
            port=ports.channel,
            tls=self._tls,
            keys=keys,
            on_change=self._servers.report_soon,
        )
        client_listener = ClientListener(
            port=ports.clients,
            tls=self._tls_for_clients,
            keys=keys,
            relay_enrolment=self._servers.relay_enrolment,
            on_change=self._on_client_change,
        )
        deployment = self._identity.subject.deployment
        components = Components(
            state_directory=self._state_directory,
            links=opened.links,
            uplink=opened.uplink,
            switch=opened.switch,
            backend=backend,
            keys=keys,
            channels=channels,
            client_listener=client_listener,
            prober=opened.prober,
            guarantees=Guarantees(opened.backend_config.uplink),
            chassis=Chassis(self._name, deployment, opened.switch.bridge, self._state_directory),
        )
        return Reconciler(self._name, opened.state, components, self._pass_trigger, self._repairs)

    def _create_steering_reconciler(self, opened: _OpenNode) -> SteeringReconciler:
        return SteeringReconciler(
            self._name,
            opened.state,
            links=opened.links,
            switch=opened.switch,
            trigger=self._pass_trigger,
            repairs=self._repairs,
        )

    def _forget_reporter(self) -> None:
        self._reporter = None

    def _forget_reconciler(self, reconciler: Reconciler) -> None:
        self._reconciler = None
        self._last_applied_intent = reconciler.snapshot.intent if reconciler.snapshot else Intent()

    def _on_reconciler_failure(self, reason: str) -> None:
        self._why_not_reconciling = Condition(code=WarningCode.DATA_PATH, message=reason)
        self._servers.report_soon()

    def _on_probe_change(self, tunnel_id: TunnelId, state: ProbeState) -> None:
        if self._reconciler:
            self._reconciler.handle_probe_change(tunnel_id, state)
        self._on_progress()

    def _on_client_change(self, slice_id: str) -> None:
        if self._reconciler:
            self._reconciler.handle_client_change(slice_id)
        self._pass_trigger.request("client")
