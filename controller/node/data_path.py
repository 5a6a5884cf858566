"""The reconciler: makes one node's bridge and backend match its intent, whatever state they are found in."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_interface
from typing import NoReturn

from pqslice.common.errors import PqsliceError
from pqslice.common.tasks import Nudge
from pqslice.controller.node import wanted
from pqslice.controller.node.channels import Channels
from pqslice.controller.node.disk import Disk, Memory
from pqslice.controller.node.guarantees import Guarantees
from pqslice.controller.node.placement import EndpointId, Machine, Placement, place
from pqslice.controller.node.prober import Prober
from pqslice.controller.node.switch import Switch
from pqslice.controller.node.tunnels import Tunnels
from pqslice.controller.node.wanted import TunnelId, WantedTunnel
from pqslice.controller.protocol import Facts, Intent, Trouble
from pqslice.controller.topology.model import Node
from pqslice.dpu import devlink
from pqslice.dpu.backend import Backend, BackendError, Capability, Forwarding
from pqslice.dpu.links import Links, find_uplink
from pqslice.dpu.representors import detect_mode, find_representors, vf_order
from pqslice.ovs import layout

log = logging.getLogger(__name__)

# The backend and the flows are read back this often, or less often where that would cost more than this share.
AUDIT_SECONDS, INSPECT_SECONDS = 1.0, 2.0
READING_SHARE = 0.005
LONGEST_UNREAD = 30.0


@dataclass
class Applied:
    """What the last pass found and did."""

    intent: Intent = field(default_factory=Intent)
    facts: Facts | None = None
    machine: Machine | None = None
    placement: Placement = field(default_factory=Placement)
    port_problems: Mapping[str, str] = field(default_factory=dict)
    tunnels: Mapping[TunnelId, WantedTunnel] = field(default_factory=dict)
    endpoint_places: Mapping[EndpointId, layout.Endpoint] = field(default_factory=dict)
    tunnel_places: Mapping[TunnelId, layout.Tunnel] = field(default_factory=dict)


@dataclass
class DataPath:
    name: str
    node: Node
    disk: Disk
    memory: Memory
    links: Links
    switch: Switch
    backend: Backend
    tunnels: Tunnels
    channels: Channels
    prober: Prober
    guarantees: Guarantees
    nudge: Nudge
    applied: Applied = field(default_factory=Applied)
    capability: Capability = field(default_factory=Capability)
    trouble: Trouble | None = None
    flow_drops: Mapping[tuple[int, str], int] = field(default_factory=dict)
    meter_drops: Mapping[int, int] = field(default_factory=dict)
    _next_audit: float = 0
    _next_inspection: float = 0
    _planned: tuple[Intent, bool, dict[TunnelId, WantedTunnel]] | None = None

    async def run(self, current: Callable[[], Intent | None], done: Callable[[], None]) -> None:
        """Until `current` returns None, which says that the node's own settings have changed."""
        while intent := current():
            await self._reconcile(intent)
            done()
            await self.nudge.wait(max(0, min(self._next_audit, self._next_inspection) - time.monotonic()))

    async def watch_backend(self) -> NoReturn:
        while True:
            await self.backend.disturbed()
            self._next_audit = 0
            self.nudge()
            await asyncio.sleep(0.05)

    async def _reconcile(self, intent: Intent) -> None:
        if (memory := wanted.remember(intent, self.memory)) != self.memory:
            self.disk.save(memory)  # before any tag is used
            self.memory = memory
        machine, facts = await self._survey()
        placement, carriers = place(intent, machine), wanted.carrier_ports(intent, self.memory)
        port_problems = await self.switch.attach(placement, carriers)
        is_unsafe = not self.trouble and self._in_hardware and self.capability.offload != "packet"
        if is_unsafe or time.monotonic() >= self._next_audit:
            await self._audit()
        if time.monotonic() >= self._next_inspection:
            await self._inspect()
        await self.guarantees.apply(intent, self.memory, placement, self.capability.offload == "packet")
        tunnels = self._wanted_tunnels(intent)
        self.channels.set_peers(intent.peers)

        # Flows go in only for tunnels that have keys, and come out before their SAs do.
        applied = Applied(intent, facts, machine, placement, port_problems, tunnels)
        await self.switch.program(self._lay_out(applied), wanted.meters(intent, self.memory))
        self.prober.watch(tunnels[each].tunnel for each, place in applied.tunnel_places.items() if place.may_send)
        await self.switch.detach(placement, carriers, machine.representors.values() if facts.mode != "host" else ())
        await self._place_addresses(intent, machine)
        if self.capability.offload == "packet" and self.applied.tunnel_places.keys() - tunnels.keys():
            await self.switch.purge()  # the card's copy of a flow outlasts the flow by a moment
        if not self.trouble:
            try:
                await self.tunnels.establish(tunnels, intent.revision)
            except BackendError as error:
                await self._suspend("backend", str(error))
                self.nudge()
        if intent.revision != self.applied.intent.revision:
            log.info("applied", extra={"revision": intent.revision})
        self.applied = applied

    async def _survey(self) -> tuple[Machine, Facts]:
        links = await self.links.all()
        uplink = find_uplink(links, self.node.address, self.node.uplink)
        mode = detect_mode(links, uplink) if self.node.mode == "auto" else self.node.mode
        # Without an e-switch there are no representors to find, whatever the mode says.
        representors = find_representors(links, uplink, mode if uplink.switch_id else "host")
        assert self.memory.backend, "it is chosen before the data path is made"
        facts = Facts(
            backend=self.memory.backend,
            uplink=uplink.name,
            uplink_mtu=uplink.mtu,
            mode=mode,
            vfs=sorted(representors, key=vf_order) if uplink.switch_id else [],
            max_tunnels=self.capability.max_tunnels,
        )
        last = self.applied.machine
        if last and last.representors == representors:
            functions = last.functions
        else:
            functions = await devlink.ports_by_netdev() if uplink.switch_id else {}
        return Machine(links, uplink, representors, self.switch.bridge.ports, functions), facts

    async def _audit(self) -> None:
        started, self._next_audit = time.process_time(), math.inf
        try:
            self.capability = await self.backend.prepare(Forwarding(self._in_hardware, self._stop_traffic))
            if problem := await self._match_hardware_offload():
                await self._suspend("hw_offload", problem)
            else:
                await self.tunnels.audit()
                self.trouble = None
        except BackendError as error:
            await self._suspend("backend", str(error))
        # A disturbance in the meantime has asked for another at once.
        self._next_audit = min(self._next_audit, _next_reading(AUDIT_SECONDS, started))

    async def _inspect(self) -> None:
        started = time.process_time()
        self.flow_drops = await self.switch.inspect()
        self.meter_drops = await self.switch.openflow.metered_drops()
        self._next_inspection = _next_reading(INSPECT_SECONDS, started)

    @property
    def _in_hardware(self) -> bool:
        return (self.switch.bridge.setting("hw-offload") or "").lower() == "true"

    async def _match_hardware_offload(self) -> str | None:
        """OVS's offloaded flows pass by any encryption but the e-switch's own."""
        if self.capability.offload == "packet":
            await self.switch.bridge.set_setting("hw-offload", "true")
        elif self._in_hardware:
            return (
                "OVS has hw-offload on without packet offload, so offloaded flows would leave unencrypted; run "
                "`ovs-vsctl remove Open_vSwitch . other_config hw-offload` and restart Open vSwitch"
            )
        return None

    async def _suspend(self, code: str, message: str) -> None:
        if not self.trouble or self.trouble.message != message:
            log.error("%s", message)
        self.trouble = Trouble(code=code, message=message)
        await self.tunnels.suspend()

    async def _stop_traffic(self) -> None:
        await self.switch.empty()
        await self.tunnels.suspend()

    def _wanted_tunnels(self, intent: Intent) -> dict[TunnelId, WantedTunnel]:
        queued = self.guarantees.queued
        if not self._planned or self._planned[0] is not intent or self._planned[1] != queued:
            self._planned = intent, queued, wanted.tunnels(self.name, intent, self.memory, queued)
        return self._planned[2]

    def _lay_out(self, applied: Applied) -> list[layout.Slice]:
        numbers, slices = self.switch.numbers, []
        endpoint_places, tunnel_places = {}, {}
        for slice_id, part in applied.intent.slices.items():
            endpoints, by_peer = {}, {}
            for name, endpoint in part.endpoints.items():
                interface = applied.placement.interfaces.get(EndpointId(slice_id, name))
                if interface in numbers and interface not in applied.port_problems:
                    place = wanted.endpoint_layout(endpoint, numbers[interface])
                    endpoints[name] = endpoint_places[EndpointId(slice_id, name)] = place
            for peer in part.tunnels:
                tunnel = applied.tunnels[TunnelId(slice_id, peer)]
                if keyed := self.tunnels.keyed(tunnel.tunnel):
                    way = wanted.tunnel_layout(tunnel, keyed, self.memory, numbers)
                    by_peer[peer] = tunnel_places[TunnelId(slice_id, peer)] = way
            slices.append(wanted.slice_layout(part, endpoints, by_peer, self.memory.slices.given[slice_id]))
        applied.endpoint_places, applied.tunnel_places = endpoint_places, tunnel_places
        return slices

    async def _place_addresses(self, intent: Intent, machine: Machine) -> None:
        own = {part.address for part in intent.slices.values() if part.tunnels} - {self.node.address}
        uplink = (await self.links.all()).get(machine.uplink.name)
        if uplink is None:
            raise PqsliceError(f"the uplink {machine.uplink.name} has gone")
        await self.links.place_addresses(uplink, [ip_interface(address) for address in own], for_tunnels=True)
        await self.links.route_pools({peer.pool: peer.address for peer in intent.peers.values() if peer.pool})


def _next_reading(least: float, started: float) -> float:
    return time.monotonic() + min(LONGEST_UNREAD, max(least, (time.process_time() - started) / READING_SHARE))
