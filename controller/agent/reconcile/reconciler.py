"""The reconciler: makes a node's bridge and ESP backend match its intent, whatever state they are in.

The reconciler works in passes. `Reconciler._run_pass` lists the phases of a pass, and is the place to start reading.
The controller may die between any two steps while the data path goes on forwarding. So the order of the phases has to
keep these promises at every moment (README.md has the full list):

- Never in clear: a tenant's frame leaves the node inside ESP, or not at all.
- Slices are apart: a frame enters only its own slice, and never the node's own IP stack.
- Keys stay home: a tunnel's keys exist only at its two ends.
- Hitless: a change to one slice, a rekey or a restart of the controller loses no packet.
- Status is true: a tunnel is reported as up only if a tenant's packet would arrive.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from pqslice.common.errors import PqsliceError
from pqslice.common.incremental import changed_keys
from pqslice.common.tasks import run_until_first_ends
from pqslice.controller.agent.peers.channels import Channels
from pqslice.controller.agent.peers.client_listener import ClientListener
from pqslice.controller.agent.reconcile.apply.backend_supervisor import BackendSupervisor
from pqslice.controller.agent.reconcile.apply.bridge_ports import DesiredPorts
from pqslice.controller.agent.reconcile.apply.chassis import Chassis, ChassisStatus
from pqslice.controller.agent.reconcile.apply.flow_installer import InstallResult
from pqslice.controller.agent.reconcile.apply.guarantees import Guarantees, GuaranteeStatus
from pqslice.controller.agent.reconcile.apply.inventory import take_inventory
from pqslice.controller.agent.reconcile.apply.switch import Switch, TracePacket, TraceResult
from pqslice.controller.agent.reconcile.apply.traffic_counts import TrafficCounts
from pqslice.controller.agent.reconcile.apply.vf_macs import VfMacs
from pqslice.controller.agent.reconcile.pass_log import PassLog
from pqslice.controller.agent.reconcile.plan import desired_state, port_binding
from pqslice.controller.agent.reconcile.plan.classifier_wiring import ClassifierPorts
from pqslice.controller.agent.reconcile.plan.flow_compiler import Compilation, FlowCompiler
from pqslice.controller.agent.reconcile.plan.member_layouts import CompilerInputs
from pqslice.controller.agent.reconcile.plan.port_users import PortUsers
from pqslice.controller.agent.reconcile.read_back import ReadBacks
from pqslice.controller.agent.reconcile.resync import PassReason, PassTrigger, RecentRepairs
from pqslice.controller.agent.reconcile.snapshot import DropCounters, LiveStatus, Snapshot, TunnelStatus
from pqslice.controller.keying.key_manager import KeyManager
from pqslice.controller.keying.prober import Prober, ProbeState
from pqslice.controller.keying.tunnel_spec import DesiredTunnel, TunnelId
from pqslice.controller.model.topology import Node
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.protocol.report import NodeFacts
from pqslice.controller.runtime.state_directory import PersistentState, StateDirectory
from pqslice.dpu.backend import Address, Backend, Network
from pqslice.dpu.host.links import Link, Links
from pqslice.ovs.client.bridge import PortConfig

log = logging.getLogger(__name__)

SECONDS_PER_EXCHANGE = 0.001  # roughly, on one core of a server
SECONDS_PER_FIRST_PROBE = 0.0005
MAX_PAUSE_SECONDS = 0.25  # the longest that a pass waits for key exchanges that make no progress
DRAIN_SECONDS = 0.5  # how long frames may stay queued under an ID after it is freed
MIN_SECONDS_BETWEEN_BACKEND_EVENTS = 0.05

Tunnels = Mapping[TunnelId, DesiredTunnel]


@dataclass(frozen=True)
class Components:
    """The parts of a node that the reconciler drives."""

    state_directory: StateDirectory
    links: Links
    uplink: Link  # as it was when the other parts were made
    switch: Switch
    backend: Backend
    keys: KeyManager
    channels: Channels
    client_listener: ClientListener
    prober: Prober
    guarantees: Guarantees
    chassis: Chassis


@dataclass(frozen=True)
class _Plan:
    """What follows from an intent alone. It is worked out once for each intent."""

    received_intent: Intent
    intent: Intent  # the received intent, without the slices and tunnels that have no ID yet
    is_waiting_for_ids: bool
    carriers: Mapping[str, PortConfig]
    meter_rates: Mapping[int, int]
    uplink_only_destinations: Mapping[Network, Address]  # empty without packet offload


@dataclass(frozen=True)
class _Ports:
    """The result of binding the endpoints to the node's interfaces."""

    desired: DesiredPorts
    facts: NodeFacts


@dataclass(frozen=True)
class _Layouts:
    """The result of compiling the slices."""

    compilation: Compilation
    port_numbers: Mapping[str, int]  # in OpenFlow, of the usable interfaces and carrier ports
    rekeyed_slices: set[str]  # the slices whose key exchanges have moved on since the previous pass


class Reconciler:
    """Runs the passes on a node that encrypts, and publishes the result of each as a snapshot."""

    def __init__(
        self, name: str, state: PersistentState, components: Components, trigger: PassTrigger, repairs: RecentRepairs
    ) -> None:
        """`state` must already record the node's settings and its backend. A change to either needs a new instance."""
        assert state.node and state.backend, "the daemon has saved both"
        self._node: Node = state.node
        self._backend_kind = state.backend
        self._state = state
        self._parts = components
        self._switch = components.switch
        self._keys = components.keys
        self._trigger = trigger
        self._repairs = repairs
        self._supervisor = BackendSupervisor(components.backend, components.keys, components.switch, repairs)
        self._read_backs = ReadBacks(components.switch, components.chassis, components.keys, self._supervisor, repairs)

        self._vf_macs = VfMacs(components.state_directory)
        self._planner = desired_state.Planner(name)
        self._port_users = PortUsers()
        self._compiler = FlowCompiler(self._port_users.users_of)
        self._plan: _Plan | None = None
        self._snapshot: Snapshot | None = None
        # The slices in which a key exchange, a probe or a client session has changed. All three change in place, so
        # comparing snapshots cannot reveal that. `take_slices_with_events` empties the set.
        self._slices_with_events: set[str] = set()

    # One pass

    async def _run_pass(self, plan: _Plan, reasons: Sequence[PassReason]) -> Snapshot:
        with PassLog(plan.intent.revision, reasons) as pass_log:
            timed = pass_log.timed
            read_backs = self._read_backs
            # Keys stay home: a peer that was removed is disconnected. New channels open while the pass goes on.
            self._parts.channels.set_peers(plan.intent.peers)
            # Every later phase works from this one view of the node's interfaces.
            ports = await timed(self._bind_ports(plan))
            # Slices are apart: lost filters are found first, so that the next phase restores them.
            await timed(read_backs.read_back_filters(ports.desired, pass_log))
            # A tunnel without flows carries nothing, so new ones can exchange keys while the next phase waits for OVS.
            has_started_tunnels = await timed(self._start_new_tunnels(plan, ports))
            # Slices are apart: a port is filtered before it comes up, and has its own number before it has flows.
            port_problems = await timed(self._add_ports(ports))
            # Never in clear: the block policies are in place, and lost keys are known, before any flow is compiled.
            await timed(read_backs.read_back_backend(ports.desired, pass_log, has_pool=bool(self._node.tunnel_pool)))
            # Status is true: the flows' counters are read at the same moment as the backend's.
            traffic = await timed(
                read_backs.count_traffic(plan.intent, is_kernel_backend=self._backend_kind == "kernel")
            )
            # Status is true: damaged flows are found before flows are installed, so the same pass repairs them.
            drops = await timed(read_backs.read_back_flows(pass_log))
            slices_in_software = await timed(read_backs.read_back_offload(ports.desired, pass_log))
            # Never in clear: OVN's Geneve is filtered before a logical switch is connected to its slice.
            chassis = await timed(self._configure_ovn(plan))
            # The uplink's queues exist before the tunnels that select them.
            guarantees = await timed(self._enforce_guarantees(plan, ports))
            # Keys stay home: an edge client that was removed is disconnected, so it can get no more keys.
            tunnels = await timed(self._plan_tunnels(plan, guarantees))
            if has_started_tunnels:  # one change of the flows can then serve both the new ports and the new tunnels
                await timed(self._keys.wait_for_new_keys(MAX_PAUSE_SECONDS))
            # Never in clear: a tunnel gets flows only if it already has keys of its own.
            layouts = await timed(self._compile_slices(plan, ports, port_problems, tunnels))
            # Hitless: one atomic step adds the new flows and removes the old ones.
            installed = await timed(self._install_flows(plan, ports, layouts))
            # Status is true: probes take the tenants' path, so they start when the flows are in.
            await timed(self._update_probes(layouts))
            # Slices are apart: a port is removed only when no flow uses its number.
            await timed(self._remove_stale_ports(ports))
            # A tunnel's source address is on the uplink before the tunnel is set up.
            await timed(self._assign_pool_addresses(plan, ports))
            # Never in clear, and slices are apart: no cached copy of an old flow is left when the SAs change.
            await timed(self._purge_flow_cache(tunnels))
            # Never in clear: old SAs go last. A tunnel that starts only now gets its flows in a later pass.
            await timed(self._establish_tunnels(plan, tunnels))

        return self._publish(
            plan,
            ports=ports,
            links=await self._parts.links.list_links(),
            port_problems=port_problems,
            tunnels=tunnels,
            layouts=layouts,
            installed=installed,
            chassis=chassis,
            guarantees=guarantees,
            drops=drops,
            traffic=traffic,
            slices_in_software=slices_in_software,
        )

    # The phases, in order

    async def _bind_ports(self, plan: _Plan, *, has_new_macs: bool = False) -> _Ports:
        """Lists the node's interfaces, binds the endpoints to them, and gives the VFs their endpoints' MACs."""
        previous = self._snapshot
        has_same_intent = previous and previous.intent is plan.intent
        result = await take_inventory(
            self._node,
            self._backend_kind,
            self._parts.links,
            self._switch.bridge,
            recent=previous.inventory if previous and has_same_intent and not has_new_macs else None,
            answers_too_big=self._switch.fast_path.has_classifier and not self._switch.is_offloading,
        )
        self._check_uplink_is_unchanged(result.inventory.uplink)
        bindings = self._bindings_for(plan.intent, result.inventory)
        if not has_new_macs and await self._vf_macs.apply(self._port_users.leading_uses, bindings, result.inventory):
            return await self._bind_ports(plan, has_new_macs=True)
        facts = result.facts.model_copy(update={"max_tunnels": self._supervisor.capability.max_tunnels})
        return _Ports(DesiredPorts(result.inventory, bindings, plan.carriers), facts)

    def _bindings_for(self, intent: Intent, inventory: port_binding.Inventory) -> port_binding.PortBindings:
        """Returns the previous pass's bindings if they still hold, as they do when a shared port gains a VLAN."""
        previous = self._snapshot
        previous_uses = self._port_users.leading_uses
        self._port_users.update(intent.slices)
        uses = self._port_users.leading_uses
        if previous and uses is previous_uses and inventory == previous.inventory:
            # An internal port's subnet must not overlap these addresses.
            has_same_underlay = (intent.peers, intent.servers) == (previous.intent.peers, previous.intent.servers)
            if has_same_underlay:
                return previous.bindings
        bindings = port_binding.bind_endpoints(uses.values(), intent, inventory)
        return previous.bindings if previous and bindings == previous.bindings else bindings

    def _check_uplink_is_unchanged(self, uplink: Link) -> None:
        """The backend, the filters and the queues are bound to one device. On an error the daemon makes them anew."""
        if (uplink.name, uplink.index) != (self._parts.uplink.name, self._parts.uplink.index):
            raise PqsliceError(f"the uplink is now another device, {uplink.name}, so the data path is set up again")

    async def _start_new_tunnels(self, plan: _Plan, ports: _Ports) -> bool:
        """Sets the intent's tunnels up early, if they only add to the present ones. Returns whether it did.

        Tunnels that need a new carrier port, or an address from the node's pool, wait for the last phase.
        """
        previous = self._snapshot
        if previous is None or previous.intent is plan.intent or self._supervisor.failure:
            return False
        if self._node.tunnel_pool or not self._switch.ports.has_carriers(ports.desired):
            return False
        tunnels = await self._plan_tunnels(plan, await self._enforce_guarantees(plan, ports))
        if not self._keys.would_only_add(tunnels):
            return False
        self._keys.disown_foreign_keys(tunnels)
        await self._establish_tunnels(plan, tunnels)
        return True

    async def _add_ports(self, ports: _Ports) -> Mapping[str, str]:
        """Returns, by interface, why a port is unusable."""
        return await self._switch.ports.add(ports.desired)

    async def _configure_ovn(self, plan: _Plan) -> ChassisStatus:
        links = await self._parts.links.list_links()
        return await self._parts.chassis.apply(plan.intent, links, in_hardware=self._switch.is_offloading)

    async def _enforce_guarantees(self, plan: _Plan, ports: _Ports) -> GuaranteeStatus:
        return await self._parts.guarantees.apply(
            self._planner.slices_by_number,
            plan.intent.uplink_capacity,
            ports.desired.bindings,
            is_offloaded=self._supervisor.has_packet_offload,
        )

    async def _plan_tunnels(self, plan: _Plan, guarantees: GuaranteeStatus) -> Tunnels:
        """Works out the desired tunnels, and allows connections from exactly their edge clients."""
        client_listener = self._parts.client_listener
        tunnels = self._planner.tunnels(
            uses_uplink_queues=guarantees.uses_uplink_queues, path_mtus=client_listener.path_mtus
        )
        client_listener.set_clients(plan.intent, self._state)
        return tunnels

    async def _compile_slices(
        self, plan: _Plan, ports: _Ports, port_problems: Mapping[str, str], tunnels: Tunnels
    ) -> _Layouts:
        """Compiles the slices from the usable ports and the keyed tunnels. It has no `await`, so no key changes."""
        self._keys.disown_foreign_keys(tunnels)
        in_bridge = self._switch.ports.openflow_numbers(ports.desired)
        numbers = {name: number for name, number in in_bridge.items() if name not in port_problems}
        for name in plan.carriers:
            if name not in numbers:
                raise PqsliceError(f"{name} has just left the bridge")

        bindings = ports.desired.bindings
        endpoint_ports = bindings.endpoint_port_numbers(numbers)
        if plan.intent.fence:  # OVN's patch ports are used only together with a Geneve filter
            patch_ports = self._switch.bridge.localnets
            endpoint_ports |= {name: port.number for name, port in patch_ports.items() if port.number}
        inputs = CompilerInputs(
            intent=plan.intent,
            state=self._state,
            tunnels=tunnels,
            outbound_keys=self._keys.copy_outbound_keys(),
            endpoint_ports=endpoint_ports,
            carrier_ports={name: numbers[name] for name in plan.carriers},
            host_addresses=bindings.host_addresses,
            software_only_ports=bindings.software_only_ports,
        )
        return _Layouts(self._compiler.compile(inputs), numbers, self._keys.take_changed_slices())

    async def _install_flows(self, plan: _Plan, ports: _Ports, layouts: _Layouts) -> InstallResult:
        classifier_ports = None
        if not self._switch.is_offloading:
            classifier_ports = ClassifierPorts(ports.desired.bindings, layouts.port_numbers)
        permit_expires_at = self._supervisor.renew_permit()
        installed = await self._switch.flows.install_slices(
            layouts.compilation.layouts, plan.meter_rates, classifier_ports, permit_expires_at
        )
        if installed.has_new_permit:
            await self._switch.purge_flow_cache()  # a flow that was cached without the permit would stay in software
        self._repairs.record("devices", self._switch.devices.take_repair_count())
        return installed

    async def _update_probes(self, layouts: _Layouts) -> None:
        """Has the prober probe exactly those tunnels to other nodes that have flows."""
        self._parts.prober.watch(layouts.compilation.changed_tunnels)

    async def _remove_stale_ports(self, ports: _Ports) -> None:
        await self._switch.ports.remove_stale(ports.desired)

    async def _assign_pool_addresses(self, plan: _Plan, ports: _Ports) -> None:
        """Puts the slices' addresses from the node's tunnel pool on the uplink, and routes the peers' pools."""
        links = self._parts.links
        uplink_name = ports.desired.inventory.uplink.name
        uplink = (await links.list_links()).get(uplink_name)
        if uplink is None:
            raise PqsliceError(f"the uplink {uplink_name} has gone")
        await links.set_addresses(uplink, self._planner.pool_addresses(self._node), for_tunnels=True)
        await links.route_pools(self._planner.peer_pools())
        await links.route_through_uplink(uplink, plan.uplink_only_destinations)

    async def _purge_flow_cache(self, tunnels: Tunnels) -> None:
        """Purges the cached flows in the two cases in which a cached copy of a removed flow could do harm."""
        # The NIC's copy of a flow outlasts the flow by a moment. Once the SA is gone, that copy would send in clear.
        must_purge = self._supervisor.has_packet_offload and self._is_losing_a_used_tag(tunnels)
        # With a pool, the kernel selects the SA by address. A cached flow of the slice that had the address before
        # would send under the new slice's keys.
        if not must_purge and self._backend_kind == "kernel" and self._node.tunnel_pool:
            must_purge = self._keys.would_reuse_addresses(tunnels)
        if must_purge:
            await self._switch.purge_flow_cache()

    def _is_losing_a_used_tag(self, tunnels: Tunnels) -> bool:
        """Whether a tunnel that had flows in the previous pass is about to leave the backend or to change its tag."""
        previous = self._snapshot
        if previous is None:
            return False
        for tunnel_id in changed_keys(previous.tunnels, tunnels):
            if tunnel_id not in previous.tunnels:
                continue
            tag = previous.tunnels[tunnel_id].config.tag
            had_flows = tag in previous.slices[tunnel_id.slice].timeout_keys
            keeps_tag = tunnel_id in tunnels and tunnels[tunnel_id].config.tag == tag
            if had_flows and not keeps_tag:
                return True
        return False

    async def _establish_tunnels(self, plan: _Plan, tunnels: Tunnels) -> None:
        """Removes old tunnels from the backend and adds new ones, unless the backend has failed."""
        if self._supervisor.failure:
            return
        await self._supervisor.establish(tunnels, plan.intent.revision)
        if self._supervisor.failure:
            self._trigger.request("backend")  # the next pass removes the flows into the suspended tunnels

    def _publish(
        self,
        plan: _Plan,
        *,
        ports: _Ports,
        links: Mapping[str, Link],
        port_problems: Mapping[str, str],
        tunnels: Tunnels,
        layouts: _Layouts,
        installed: InstallResult,
        chassis: ChassisStatus,
        guarantees: GuaranteeStatus,
        drops: DropCounters,
        traffic: TrafficCounts | None,
        slices_in_software: Mapping[int, str],
    ) -> Snapshot:
        """Ends a pass by replacing the snapshot."""
        previous_revision = self._snapshot.intent.revision if self._snapshot else 0
        if plan.intent.revision != previous_revision:
            log.info("applied", extra={"revision": plan.intent.revision})
        # Status is true: new keys are announced only now, when the flows that depend on them are in.
        self._slices_with_events |= layouts.rekeyed_slices
        self._snapshot = Snapshot(
            intent=plan.intent,
            facts=ports.facts.model_copy(update={"chassis": chassis.name, "unfenced": chassis.unfiltered_reason}),
            inventory=ports.desired.inventory,
            links=links,
            bindings=ports.desired.bindings,
            port_problems={**port_problems, **installed.port_problems},
            tunnels=tunnels,
            slices=layouts.compilation.slices,
            slice_numbers=self._state.slices.given,
            refused_slices=installed.refused_slices,
            slices_in_software=slices_in_software,
            capability=self._supervisor.capability,
            has_kernel_datapath=self._switch.bridge.datapath == "system",
            fast_path=self._switch.fast_path.status(),
            chassis=chassis,
            guarantee_problem=guarantees.problem,
            drops=drops,
            traffic=traffic,
            backend_read_at=self._keys.last_reading.read_at,
            repairs=self._repairs.condition,
        )
        return self._snapshot

    # Running passes

    async def run(self, current_intent: Callable[[], Intent | None], on_snapshot: Callable[[], None]) -> None:
        """Runs the passes, along with the key exchanges, channels and probes that they depend on.

        It ends when OVS disconnects, or when `current_intent` returns None because the node's own settings have
        changed. `on_snapshot` is called when there is a snapshot that is worth reporting.
        """
        await run_until_first_ends(
            self._run_passes(current_intent, on_snapshot),
            self._watch_backend(),
            self._switch.wait_until_disconnected(),
            self._switch.keep_tools_ready(),
            self._keys.run_timers(),
            self._parts.channels.run(),
            self._parts.client_listener.run(),
            self._parts.prober.run(self._switch.openflow.send_frames),
        )

    async def _run_passes(self, current_intent: Callable[[], Intent | None], on_snapshot: Callable[[], None]) -> None:
        reasons: Sequence[PassReason] = ["start"]
        while intent := current_intent():
            await self.reconcile(intent, reasons)
            # Both pauses let key exchanges finish, so that one pass and one report can serve many new keys.
            if await self._keys.wait_for_new_keys(MAX_PAUSE_SECONDS):
                self._trigger.request("keys")
            else:
                on_snapshot()
                await asyncio.sleep(min(MAX_PAUSE_SECONDS, self._keys.backlog * SECONDS_PER_EXCHANGE))
            reasons = await self._trigger.wait(min(self._read_backs.due_at, self._supervisor.permit_due_at))

    async def _watch_backend(self) -> NoReturn:
        while True:
            await self._parts.backend.wait_for_disruption()
            self.request_backend_read_back()
            await asyncio.sleep(MIN_SECONDS_BETWEEN_BACKEND_EVENTS)

    async def reconcile(self, intent: Intent, reasons: Sequence[PassReason] = ("intent",)) -> Snapshot:
        """Runs a pass for this intent. `reasons` is only for the debug log.

        A freed tag, slice number or port number is not given out again while there are others. When they have run
        out, the first pass removes everything that used the freed IDs, and a second pass gives those IDs out again.
        """
        plan = self._plan_for(intent)
        with self._keys.expecting_tunnels():
            snapshot = await self._run_pass(plan, reasons)
        # A backend that has failed may still hold tunnels under the freed tags.
        reuse_tags = plan.is_waiting_for_ids and not self._supervisor.failure
        reuse_port_numbers = self._switch.port_numbers.is_waiting_for_numbers(snapshot.bindings)
        if not reuse_tags and not reuse_port_numbers:
            return snapshot

        await self._switch.purge_flow_cache()
        await asyncio.sleep(DRAIN_SECONDS)
        if reuse_port_numbers:
            self._switch.port_numbers.reuse_freed_numbers()
        if reuse_tags:
            allocators = {"tags": self._state.tags.start_over(), "slices": self._state.slices.start_over()}
            self._save_state(self._state.model_copy(update=allocators))
            self._plan = None
        return await self._run_pass(self._plan_for(intent), ["ids"])

    def _plan_for(self, received: Intent) -> _Plan:
        if self._plan and self._plan.received_intent is received:
            return self._plan
        # An ID is saved before it is used, so that the next controller knows whose it is.
        self._save_state(self._planner.assign_ids(received, self._state))
        has_packet_offload = self._node.offload == "packet"
        self._plan = _Plan(
            received_intent=received,
            intent=self._planner.numbered_intent(),
            is_waiting_for_ids=self._planner.is_waiting_for_ids(),
            carriers=self._planner.carrier_ports(),
            meter_rates=self._planner.meter_rates(),
            uplink_only_destinations=self._planner.tunnel_destinations() if has_packet_offload else {},
        )
        return self._plan

    def _save_state(self, state: PersistentState) -> None:
        if state is not self._state:
            self._parts.state_directory.save(state)
            self._state = state

    # Events between passes

    def request_backend_read_back(self) -> None:
        """Starts a pass that reads the backend at once, because the backend may have lost something."""
        self._read_backs.request_backend_now()
        self._trigger.request("backend")

    def handle_probe_change(self, tunnel_id: TunnelId, state: ProbeState) -> None:
        self._slices_with_events.add(tunnel_id.slice)
        if state == "lost":  # the cause may be drift on this node
            self._read_backs.request_backend_and_flows_soon()
            self._trigger.request("probe")

    @contextlib.contextmanager
    def expecting_port(self, port: str, mtu: int) -> Iterator[None]:
        """Filters a port and adds it to the bridge while a server is still deciding on it. The port gets no flows."""
        self._port_users.expect(port, mtu)
        self._trigger.request("interfaces")
        try:
            yield
        finally:
            self._port_users.expect(port, None)
            self._trigger.request("interfaces")

    def handle_client_change(self, slice_id: str) -> None:
        """Notes that an edge client has connected, has disconnected or has sent new details about itself."""
        self._slices_with_events.add(slice_id)

    # What the daemon, the reporter and the tracer may ask

    @property
    def snapshot(self) -> Snapshot | None:
        """The result of the last complete pass, or None before the first."""
        return self._snapshot

    @property
    def busy_seconds(self) -> float:
        """An estimate of how long the key exchanges and first probes that are under way will take."""
        return self._keys.backlog * SECONDS_PER_EXCHANGE + self._parts.prober.backlog * SECONDS_PER_FIRST_PROBE

    def live_status(self) -> LiveStatus:
        return LiveStatus(
            backend_failure=self._supervisor.failure,
            backend_reading=self._keys.last_reading,
            channel_problems=self._parts.channels.problems,
            client_listener_problem=self._parts.client_listener.problem,
        )

    def tunnel_status(self, tunnel_id: TunnelId, tag: int) -> TunnelStatus:
        client = self._parts.client_listener.status_of(tunnel_id) if tunnel_id.is_to_client else None
        return TunnelStatus(self._keys.status_of(tunnel_id, tag), self._parts.prober.state_of(tag), client)

    def take_slices_with_events(self) -> set[str]:
        """Returns the ids of the slices in which a `tunnel_status` may have changed since the last call."""
        slice_ids = self._slices_with_events
        self._slices_with_events = set()
        return slice_ids

    async def trace(self, packet: TracePacket) -> TraceResult:
        """Finds out what the node's data path would do with a packet."""
        return await self._switch.trace(packet)
