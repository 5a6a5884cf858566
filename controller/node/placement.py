"""Which interface serves each endpoint, and which may not. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pqslice.controller.protocol import EndpointReport, Intent
from pqslice.controller.topology.model import Endpoint
from pqslice.dpu.devlink import DevlinkPort
from pqslice.dpu.links import Interface, Link
from pqslice.dpu.representors import VF
from pqslice.ovs.bridge import BRIDGE, Attached, Port


@dataclass(frozen=True)
class Machine:
    links: Mapping[str, Link]
    uplink: Link
    representors: Mapping[str, Link]
    ovs_ports: Mapping[str, Attached]
    functions: Mapping[str, DevlinkPort] = field(default_factory=dict)  # by representor
    is_host: bool = False

    @property
    def spare(self) -> Collection[Link]:
        """Ports that lead to a VF, whether or not it is in use."""
        return () if self.is_host else self.representors.values()


@dataclass
class Placement:
    # By the name that endpoints give their port, of which thousands may share one.
    interfaces: dict[str, str] = field(default_factory=dict)
    unplaced: dict[str, EndpointReport] = field(default_factory=dict)
    ports: dict[str, Port] = field(default_factory=dict)
    mtus: dict[str, int] = field(default_factory=dict)  # of the ports that we did not make
    addresses: dict[str, tuple[Interface, ...]] = field(default_factory=dict)  # of those that we did


def place(intent: Intent, machine: Machine) -> Placement:
    widest: dict[str, tuple[int, Endpoint]] = {}
    for part in intent.slices.values():
        for endpoint in part.endpoints.values():
            if endpoint.port not in widest or widest[endpoint.port][0] < part.mtu:
                widest[endpoint.port] = part.mtu, endpoint
    return place_ports(widest, machine)


def place_ports(widest: Mapping[str, tuple[int, Endpoint]], machine: Machine) -> Placement:
    """Each port comes with the MTU that it needs, and an endpoint that uses it."""
    placement, asked_as = Placement(), dict[str, str]()
    for port, (mtu, endpoint) in widest.items():
        found = _interface(endpoint, machine)
        if isinstance(found, str) and asked_as.setdefault(found, port) != port:
            found = _down(f"{port} is the same interface as {asked_as[found]}; call it by one name")
        if isinstance(found, EndpointReport):
            placement.unplaced[port] = found
            continue
        placement.interfaces[port] = found
        if endpoint.type == "internal":
            placement.ports[found] = Port("internal", mtu=mtu, mac=endpoint.mac)
            placement.addresses[found] = endpoint.ip or ()
        else:
            placement.ports[found], placement.mtus[found] = Port(), mtu
    return placement


def slices_using(ports: Collection[str], intent: Intent) -> list[str]:
    slices = intent.slices.items() if ports else ()
    return [
        key
        for key, part in slices
        if (part.localnet and part.localnet.name in ports)
        or any(each.port in ports for each in part.endpoints.values())
    ]


def port_report(
    port: str, placement: Placement, problems: Mapping[str, str], machine: Machine | None
) -> EndpointReport:
    """`problems` are those of attaching, by interface."""
    if port in placement.unplaced:
        return placement.unplaced[port]
    interface = placement.interfaces[port]
    if problem := problems.get(interface):
        return EndpointReport(state="down", reason=problem, interface=interface)
    function = machine.functions.get(interface) if machine else None
    pci, mac = (function.pci, function.mac) if function else ("", "")
    return EndpointReport(state="up", interface=interface, pci=pci, mac=mac)


def _down(reason: str) -> EndpointReport:
    return EndpointReport(state="down", reason=reason)


def _interface(endpoint: Endpoint, machine: Machine) -> str | EndpointReport:
    is_vf = endpoint.type == "netdev" and VF.fullmatch(endpoint.port)
    link = (machine.representors if is_vf else machine.links).get(endpoint.port)
    name = link.name if link else endpoint.port
    attached = machine.ovs_ports.get(name)
    if attached and attached.bridge != BRIDGE:
        return _down(f"{name} is in the bridge {attached.bridge}; take it out with `ovs-vsctl del-port {name}`")
    made_by_us = attached is not None and attached.port.type == "internal"
    if endpoint.type == "internal":
        return _down(f"an interface named {name} exists; choose another name") if link and not made_by_us else name
    if link is None or made_by_us:
        return EndpointReport(state="waiting", reason=f"{endpoint.port} does not exist yet")
    if link == machine.uplink:
        return _down(f"{name} is the node's uplink; use a tenant's port")
    # Taking either of these could cut the node off.
    if link.addresses and not attached:
        return _down(f"the node uses {name}, with the address {link.addresses[0].ip}; remove that first")
    if link.master and not attached and link.master != "ovs-system":
        return _down(f"{name} belongs to {link.master}; release it with `ip link set {name} nomaster`")
    return name
