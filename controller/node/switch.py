"""Applies ports, meters and flows to the bridge, in an order that never lets a frame into the wrong slice."""

import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from pqslice.common.derived import Derived
from pqslice.common.errors import PqsliceError
from pqslice.common.tasks import first_to_end
from pqslice.controller.node.disk import Disk, PortNumbers
from pqslice.controller.node.isolation import Isolation
from pqslice.controller.node.placement import Machine, Placement
from pqslice.dpu.backend import Site
from pqslice.dpu.links import Links
from pqslice.ovs import layout, pipeline
from pqslice.ovs.bridge import BRIDGE, KERNEL_DATAPATH, REQUESTABLE_NUMBERS, Bridge, Datapath, Port
from pqslice.ovs.flow_table import FlowTable, Inspection
from pqslice.ovs.openflow import OpenFlow
from pqslice.ovs.ovn.settings import ChassisSettings
from pqslice.ovs.tables import Flow
from pqslice.ovs.trace import appctl


class Switch:
    """An endpoint's OpenFlow port number stands for one device. Another device under its name gets another number."""

    def __init__(
        self, bridge: Bridge, openflow: OpenFlow, links: Links, isolation: Isolation, disk: Disk, run_dir: Path
    ) -> None:
        self.bridge, self.openflow, self._links, self.run_dir = bridge, openflow, links, run_dir
        self.flows = FlowTable(run_dir / f"{BRIDGE}.mgmt")
        self.isolation, self._disk = isolation, disk
        self._port_numbers = disk.load(PortNumbers)
        self._meters: dict[int, int] | None = None
        self._shared_flows = list(pipeline.shared_flows())
        self._slice_flows = Derived[str, layout.Slice, list[Flow]]()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        run_dir: Path,
        datapath: Datapath,
        site: Site,
        holds_keys: bool,
        links: Links,
        disk: Disk,
        changed: Callable[[], None],
        on_packet: Callable[[int, bytes], None],
    ) -> AsyncIterator["Switch"]:
        async with Bridge.open(run_dir, changed) as bridge:
            # Without TSO, tenants must finish their own checksums. With it, OVS's Geneve ports drop TCP.
            if datapath == "netdev" and not ChassisSettings(bridge.labels).name:
                await bridge.set_setting("userspace-tso-enable", "true")
            isolation = Isolation(links, bridge, disk, site, has_kernel_esp=holds_keys and datapath == "system")
            await bridge.ensure(datapath)
            async with OpenFlow.open(run_dir / f"{BRIDGE}.mgmt", on_packet) as openflow:
                yield cls(bridge, openflow, links, isolation, disk, run_dir)

    async def until_lost(self) -> None:
        await first_to_end(self.bridge.until_lost(), self.openflow.until_lost())

    @property
    def numbers(self) -> dict[str, int]:
        return {name: port.number for name, port in self.bridge.own_ports.items() if port.number}

    async def attach(self, placement: Placement, carriers: Mapping[str, Port], machine: Machine) -> dict[str, str]:
        """Adds ports, which no flow takes from yet. Returns, by port, what went wrong."""
        ports = self._numbered(placement)
        await self.bridge.add_ports(carriers)
        problems = await self.isolation.filter_ports(placement, self._spare(machine))
        for name in problems.keys() & carriers.keys():
            raise PqsliceError(problems[name])
        # OVS goes on listening to a device after another has taken its name.
        await self.bridge.remove_ports(self._replaced(placement, ports))
        await self._free_renamed(ports)
        await self.bridge.add_ports({name: port for name, port in ports.items() if name not in problems})
        for name in carriers:
            await self._bring_up(name, placement)
        for name in placement.ports.keys() - problems.keys():
            try:
                if name not in ports:
                    raise PqsliceError(f"{name} waits for a free port number")
                await self._bring_up(name, placement)
            except PqsliceError as error:
                problems[name] = str(error)
        await self.isolation.route_subnets(placement)
        return {name: problem for name, problem in problems.items() if name in placement.ports}

    def _numbered(self, placement: Placement) -> dict[str, Port]:
        """Each port that has a number, which is saved before it is used."""
        identities, own = placement.identities, self.bridge.own_ports
        numbers = self._port_numbers.numbers
        # One that OVS has numbered keeps its number, or its traffic would pause.
        adopted = {
            identities[name]: attached.number
            for name, attached in own.items()
            if name in identities and attached.number and not attached.port.number
        }
        if adopted:
            numbers = numbers.model_copy(update={"given": adopted | numbers.given})
        in_use = [attached.port.number for attached in own.values() if attached.port.number]
        numbers = numbers.assign(dict.fromkeys(identities.values()), REQUESTABLE_NUMBERS, in_use)
        if numbers is not self._port_numbers.numbers:
            self._save(PortNumbers(numbers=numbers))
        return {
            name: dataclasses.replace(port, number=numbers.given[identities[name]])
            for name, port in placement.ports.items()
            if identities[name] in numbers.given
        }

    def _save(self, port_numbers: PortNumbers) -> None:
        self._disk.save(port_numbers)
        self._port_numbers = port_numbers

    def _replaced(self, placement: Placement, ports: Mapping[str, Port]) -> list[str]:
        return [
            name
            for name, attached in self.bridge.own_ports.items()
            if name in placement.ports
            and (name not in ports or ports[name].number != (attached.port.number or attached.number))
        ]

    async def _free_renamed(self, ports: Mapping[str, Port]) -> None:
        """OVS looks a port of the kernel's datapath up by its name, so it can neither drop nor add a renamed one."""
        numbered = {name for name, attached in self.bridge.ports.items() if attached.number}
        if self.bridge.datapath != "system" or ports.keys() <= numbered:
            return
        links = await self._links.all()
        stuck = {name for name in ports.keys() - numbered if name in links and links[name].master == KERNEL_DATAPATH}
        if stuck:
            await self.bridge.remove_ports(stuck & self.bridge.own_ports.keys())
            listed = re.findall(r"(?m)^ +port (\d+): (\S+)$", await appctl(self.run_dir, "dpctl/show", KERNEL_DATAPATH))
            for number in (number for number, name in listed if name in stuck):
                await appctl(self.run_dir, "dpctl/del-if", KERNEL_DATAPATH, number)

    async def _bring_up(self, name: str, placement: Placement) -> None:
        attached, link = self.bridge.ports.get(name), (await self._links.all()).get(name)
        if attached is None or not attached.number:
            raise PqsliceError(f"Open vSwitch refused {name}: {attached.error if attached else 'it is gone'}")
        if link:
            await self._links.set(link, up=True, mtu=placement.mtus.get(name))
            if name in placement.addresses:
                await self._links.place_addresses(link, placement.addresses[name])

    async def detach(self, placement: Placement, carriers: Mapping[str, Port], machine: Machine) -> None:
        """Removes the ports that no flow uses now. They and the spare VFs' go down. `attach` has filtered them."""
        own = self.bridge.own_ports
        leaving = own.keys() - placement.ports.keys() - carriers.keys()
        # A node that steered has its uplink in the bridge.
        devices = [name for name in leaving if not own[name].port.type and name != machine.uplink.name]
        await self._links.set_down([*devices, *self._spare(machine)])
        await self.bridge.remove_ports(leaving)
        if devices:
            # As OVS lets go of a device, it may write back the flags that it had cached, and delete its qdisc.
            await self._links.set_down(devices)
            await self.isolation.read_ports_back()
            await self.isolation.filter_ports(placement, self._spare(machine))

    def _spare(self, machine: Machine) -> list[str]:
        return [link.name for link in machine.spare if link.name not in self.bridge.ports and not link.master]

    def lacks_numbers(self, placement: Placement) -> bool:
        return self._port_numbers.numbers.starting_over_would_help(placement.identities.values(), REQUESTABLE_NUMBERS)

    def reuse_numbers(self) -> None:
        """After `program`, `detach` and `purge`, when nothing is left of the ports that have gone."""
        self._save(PortNumbers(numbers=self._port_numbers.numbers.start_over()))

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
