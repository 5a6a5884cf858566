"""Applies ports, meters and flows to the bridge, in an order that never lets a frame into the wrong slice."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from pqslice.common.derived import Derived
from pqslice.common.errors import PqsliceError
from pqslice.common.tasks import first_to_end
from pqslice.controller.node.placement import Machine, Placement
from pqslice.dpu.engine_client import ROAMING_TRUNK, TRUNK
from pqslice.dpu.links import Links
from pqslice.ovs import layout, pipeline, shield
from pqslice.ovs.bridge import BRIDGE, Bridge, Datapath, Port
from pqslice.ovs.flow_table import FlowTable, Inspection
from pqslice.ovs.nftables import Rules
from pqslice.ovs.openflow import OpenFlow
from pqslice.ovs.ovn.settings import ChassisSettings
from pqslice.ovs.tables import Flow
from pqslice.ovs.trace import appctl


class Switch:
    def __init__(self, bridge: Bridge, openflow: OpenFlow, links: Links, run_dir: Path, vxlan_port: int) -> None:
        self.bridge, self.openflow, self._links, self.run_dir = bridge, openflow, links, run_dir
        self.flows = FlowTable(run_dir / f"{BRIDGE}.mgmt")
        self.shield, self._vxlan_port = Rules(*shield.TABLES), vxlan_port
        self._silenced: Mapping[str, int] = {}
        self._attached_as: dict[str, int] = {}  # each port's interface index when we added it
        self._meters: dict[int, int] | None = None
        self._shared_flows = list(pipeline.shared_flows())
        self._slice_flows = Derived[str, layout.Slice, list[Flow]]()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        run_dir: Path,
        datapath: Datapath,
        vxlan_port: int,
        links: Links,
        changed: Callable[[], None],
        on_packet: Callable[[int, bytes], None],
    ) -> AsyncIterator["Switch"]:
        async with Bridge.open(run_dir, changed) as bridge:
            # Without TSO, tenants must finish their own checksums. With it, OVS's Geneve ports drop TCP.
            if datapath == "netdev" and not ChassisSettings(bridge.labels).name:
                await bridge.set_setting("userspace-tso-enable", "true")
            await bridge.ensure(datapath)
            async with OpenFlow.open(run_dir / f"{BRIDGE}.mgmt", on_packet) as openflow:
                yield cls(bridge, openflow, links, run_dir, vxlan_port)

    async def until_lost(self) -> None:
        await first_to_end(self.bridge.until_lost(), self.openflow.until_lost())

    @property
    def numbers(self) -> dict[str, int]:
        return {name: port.number for name, port in self.bridge.own_ports.items() if port.number}

    async def attach(self, placement: Placement, carriers: Mapping[str, Port]) -> dict[str, str]:
        """Adds ports, which no flow takes from yet. Returns, by port, what went wrong."""
        links, own = await self._links.all(), self.bridge.own_ports
        # OVS may keep listening on an interface that is gone, though another has taken its name.
        replaced = [n for n, index in self._attached_as.items() if n in links and links[n].index != index]
        await self.bridge.remove_ports(name for name in replaced if name in own)
        await self.bridge.add_ports(carriers)
        await self._shield({*placement.mtus, *(name for name, port in own.items() if not port.port.type)})
        await self.bridge.add_ports(placement.ports)
        self._attached_as = {name: links[name].index for name in placement.mtus if name in links}
        links, own, problems = await self._links.all(), self.bridge.own_ports, {}
        for name in [*carriers, *placement.ports]:
            try:
                if name not in own or not own[name].number:
                    raise PqsliceError(f"Open vSwitch refused {name}: {name in own and own[name].error}")
                if name in links:
                    await self._links.set(links[name], up=True, mtu=placement.mtus.get(name))
                    if name in placement.addresses:
                        await self._links.place_addresses(links[name], placement.addresses[name])
            except PqsliceError as error:
                if name in carriers:
                    raise
                problems[name] = str(error)
        return problems

    async def detach(self, placement: Placement, carriers: Mapping[str, Port], machine: Machine) -> None:
        """Removes the ports that no flow uses now. They and the spare VFs' go down, to keep tenants off the node."""
        own = self.bridge.own_ports
        leaving = own.keys() - placement.ports.keys() - carriers.keys()
        links = await self._links.all()
        idle = {link.name for link in machine.spare if link.name not in self.bridge.ports and not link.master}
        for name in idle | {name for name in leaving if not own[name].port.type}:
            if name in links and name != machine.uplink.name:  # a node that steered has that in the bridge
                await self._links.set(links[name], up=False)
        await self.bridge.remove_ports(leaving)
        await self._shield(set(placement.mtus))

    async def _shield(self, ports: set[str]) -> None:
        links = await self._links.all()
        present = {name: links[name].index for name in ports | {TRUNK, ROAMING_TRUNK} if name in links}
        is_in_userspace = self.bridge.datapath == "netdev"
        if present != self._silenced:
            for name in present:
                shield.silence(name)
            self._silenced = present
        if not self.shield.stand_for(inputs := present if is_in_userspace else None):
            chains = shield.drop_at_ingress(present) if is_in_userspace else shield.quote_nothing(self._vxlan_port)
            await self.shield.replace(chains, inputs)

    async def program(self, slices: Mapping[str, layout.Slice], meters: Mapping[int, int]) -> None:
        present = await self.openflow.meters() if self._meters is None else self._meters
        self._meters = None
        await self.openflow.change_meters(dict(meters.items() - present.items()), present)
        self._slice_flows.update(slices, lambda _, part: list(pipeline.slice_flows(part)))
        await self.flows.replace({"": self._shared_flows, **self._slice_flows.values})
        await self.openflow.change_meters(dict.fromkeys(present.keys() - meters.keys()), present)
        self._meters = dict(meters)

    async def empty(self) -> None:
        """Stops all forwarding, also by flows that the datapath or the hardware has cached."""
        await self.flows.replace({})
        await self.purge()

    async def purge(self) -> None:
        await appctl(self.run_dir, "revalidator/purge")

    async def inspect(self) -> Inspection:
        """Reads the bridge back, so that `program` repairs it."""
        self._meters = None
        return await self.flows.inspect()
