"""Connects to a node's Open vSwitch, and holds the objects that manage the parts of the controller's bridge."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from pqslice.common.tasks import run_until_first_ends
from pqslice.controller.agent.reconcile.apply import backends
from pqslice.controller.agent.reconcile.apply.bridge_ports import BridgePorts
from pqslice.controller.agent.reconcile.apply.devices import Devices
from pqslice.controller.agent.reconcile.apply.fast_path import FastPath
from pqslice.controller.agent.reconcile.apply.flow_installer import SHARED_GROUP, FlowInstaller
from pqslice.controller.agent.reconcile.apply.isolation import Isolation
from pqslice.controller.agent.reconcile.apply.offload_monitor import OffloadMonitor
from pqslice.controller.agent.reconcile.apply.port_numbers import PortNumberAllocator
from pqslice.controller.agent.reconcile.plan.device_names import vxlan_device
from pqslice.controller.protocol.base import BackendKind
from pqslice.controller.runtime.settings import Settings
from pqslice.controller.runtime.state_directory import StateDirectory
from pqslice.dpu.backend import BackendConfig
from pqslice.dpu.host import tc_filters
from pqslice.dpu.host.links import Links
from pqslice.ovs.client import appctl as ovs_appctl
from pqslice.ovs.client.appctl import Trace, appctl
from pqslice.ovs.client.bridge import BRIDGE, Bridge
from pqslice.ovs.client.flow_table import FlowTable
from pqslice.ovs.client.offload import read_offload_state
from pqslice.ovs.client.openflow import OpenFlow
from pqslice.ovs.ovn.local_chassis import read_chassis_settings
from pqslice.ovs.pipeline import offload_gate
from pqslice.ovs.pipeline.layout import EndpointLayout, TunnelLayout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TracePacket:
    """An imaginary packet that arrives from one member of a slice."""

    vni: int
    source: EndpointLayout | TunnelLayout
    ovs_fields: str  # the packet in the syntax of `ofproto/trace`
    frame: bytes  # the same packet as an Ethernet frame, for the classifier


@dataclass(frozen=True)
class TraceResult:
    """What OVS and the classifier would each do with a packet."""

    ovs: Trace
    drop_causes: list[str]  # the counted causes of the drop flows that the packet met in OVS
    classifier_destination: int | None  # the member to which the classifier would forward it, bypassing OVS


class Switch:
    """The controller's bridge. `ports` and `flows` change it; the methods here act on the bridge as a whole."""

    def __init__(
        self,
        *,
        bridge: Bridge,
        openflow: OpenFlow,
        links: Links,
        isolation: Isolation,
        devices: Devices,
        fast_path: FastPath,
        offload: OffloadMonitor,
        state_directory: StateDirectory,
        run_dir: Path,
    ) -> None:
        self._run_dir = run_dir
        self.management_socket = _management_socket(run_dir)
        self._flow_table = FlowTable(self.management_socket)
        self.bridge = bridge
        self.openflow = openflow
        self.isolation = isolation
        self.devices = devices
        self.fast_path = fast_path
        self.offload = offload
        self.port_numbers = PortNumberAllocator(state_directory)
        self.flows = FlowInstaller(bridge, openflow, self._flow_table, fast_path)
        self.ports = BridgePorts(
            bridge=bridge,
            openflow=openflow,
            links=links,
            isolation=isolation,
            devices=devices,
            fast_path=fast_path,
            port_numbers=self.port_numbers,
            run_dir=run_dir,
        )

    @property
    def is_offloading(self) -> bool:
        """Whether OVS hands its flows to the NIC, or is about to."""
        return self.offload.ovs_state.is_on

    async def enable_offloading(self) -> None:
        await self.bridge.set_other_config("hw-offload", "true")

    async def wait_until_disconnected(self) -> None:
        """Ends when the connection to ovsdb-server or to ovs-vswitchd breaks."""
        await run_until_first_ends(self.bridge.until_lost(), self.openflow.until_lost())

    async def keep_tools_ready(self) -> NoReturn:
        await self._flow_table.keep_ofctl_ready()

    async def stop_forwarding(self) -> None:
        """Stops all traffic, whether the classifier, a flow or a cached copy of a flow is forwarding it."""
        await self.fast_path.remove()
        await self.flows.replace_flows({SHARED_GROUP: [offload_gate.DROP_ALL_IN_SOFTWARE]})
        await self.purge_flow_cache()

    async def purge_flow_cache(self) -> None:
        """Drops the copies of flows that the datapath or the NIC has cached, which can outlast the flows."""
        await appctl(self._run_dir, "revalidator/purge")
        log.debug("flow cache purged")

    async def trace(self, packet: TracePacket) -> TraceResult:
        """Asks OVS and the classifier what they would do with a packet. Nothing is sent."""
        ovs_trace = await ovs_appctl.trace_packet(self._run_dir, packet.vni, packet.source, packet.ovs_fields)
        return TraceResult(
            ovs=ovs_trace,
            drop_causes=self._flow_table.drop_causes(ovs_trace.cookies),
            classifier_destination=self.fast_path.destination_of(packet.source.id, packet.frame),
        )


@contextlib.asynccontextmanager
async def open_switch(
    *,
    settings: Settings,
    backend_kind: BackendKind,
    backend_config: BackendConfig,
    is_steering: bool,
    links: Links,
    state_directory: StateDirectory,
    on_ovsdb_change: Callable[[], None],
    on_packet: Callable[[int, bytes], None],
) -> AsyncIterator[Switch]:
    """Connects to OVS and creates the bridge if necessary. The bridge goes on forwarding after the block ends."""
    run_dir = settings.ovs_run_dir
    async with Bridge.open(run_dir, on_ovsdb_change) as bridge:
        datapath = await backends.choose_datapath(backend_kind, settings, bridge)
        # Userspace TSO lets large TCP frames cross the slow path in one piece. But it makes OVS's Geneve ports drop
        # TCP, so it stays off on an OVN chassis.
        if datapath == "netdev" and not read_chassis_settings(bridge).name:
            await bridge.set_other_config("userspace-tso-enable", "true")
        has_kernel_esp = backend_kind == "kernel" and not is_steering
        isolation = Isolation(links, bridge, state_directory, backend_config, has_kernel_esp=has_kernel_esp)
        await bridge.ensure_exists(datapath)
        async with OpenFlow.open(_management_socket(run_dir), on_packet) as openflow:
            offload_state = await read_offload_state(bridge, run_dir)
            if datapath == "system" and not offload_state.is_on:
                await _remove_abandoned_flows(bridge)
            devices = Devices(links, bridge)
            fast_path = FastPath(links, devices, datapath, is_enabled=settings.fast_path == "on")
            with contextlib.closing(fast_path):
                if not is_steering:
                    fast_path.load()
                yield Switch(
                    bridge=bridge,
                    openflow=openflow,
                    links=links,
                    isolation=isolation,
                    devices=devices,
                    fast_path=fast_path,
                    offload=OffloadMonitor(bridge, links, offload_state, run_dir=settings.run_dir, ovs_run_dir=run_dir),
                    state_directory=state_directory,
                    run_dir=run_dir,
                )


async def _remove_abandoned_flows(bridge: Bridge) -> None:
    """Removes the flows that an earlier ovs-vswitchd offloaded to the bridge's devices.

    An ovs-vswitchd without `hw-offload` does not look for them, so they would go on forwarding for ever.
    """
    devices = set()
    for name, attached in bridge.own_ports.items():
        devices.add(vxlan_device(attached.config) if attached.config.type == "vxlan" else name)
    await tc_filters.remove_flower_filters(devices)


async def is_bridge_running(run_dir: Path) -> bool:
    """Whether ovs-vswitchd is running and has the controller's bridge."""
    try:
        _, writer = await asyncio.open_unix_connection(_management_socket(run_dir))
    except OSError:
        return False
    writer.close()
    return True


def _management_socket(run_dir: Path) -> Path:
    return run_dir / f"{BRIDGE}.mgmt"
