"""What a slice is compared with. Each has nodes of its own, so that no path pays for another's idle ports.

They get the lab's wiring, and the same Open vSwitch with the same tuning. In clear, the bridge has the uplink as a
port. A VPN stands where the engine does: behind the bridge's internal port, with the uplink to itself.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from ipaddress import ip_interface

from pqslice.lab import builder, switches
from pqslice.lab.bench import strongswan, wireguard
from pqslice.lab.bench.rig import ADDRESSES, NODES, TUN_QUEUE
from pqslice.lab.bench.throughput import stages
from pqslice.lab.bench.throughput.plan import STRONGSWAN, WIREGUARD, Stage
from pqslice.lab.blueprint import wire
from pqslice.lab.lab import Lab
from pqslice.lab.system import System
from pqslice.lab.wiring import Wiring
from pqslice.ovs import host_filters

BRIDGE = "br0"


@dataclass(frozen=True)
class Vpn:
    missing: Callable[[], str | None]
    version: Callable[[], str]
    mtu: Callable[[int], int]  # inside, from the underlay's
    connect: Callable[[System, dict[str, str], dict[str, str], int], None]  # addresses and gateways by node; the MTU


VPNS = {
    WIREGUARD: Vpn(wireguard.missing, wireguard.version, wireguard.inner_mtu, wireguard.connect),
    STRONGSWAN: Vpn(strongswan.missing, strongswan.version, strongswan.inner_mtu, strongswan.connect),
}


@contextlib.contextmanager
def build(lab_name: str, stage: Stage, backend: str, vpn: Vpn | None) -> Iterator[tuple[System, Wiring]]:
    lab, topology = Lab(lab_name), stages.topology(stage, is_routed=vpn is not None).resolved()
    system, mtu = lab.system, vpn.mtu(stage.mtu) if vpn else stage.mtu
    wiring = wire(topology, dict.fromkeys(topology.slices, mtu), {node: n for n, node in enumerate(NODES, 1)}, {})
    try:
        system.directory.mkdir(mode=0o700)
        builder.rewire(system, Wiring(), wiring)
        for node in NODES:
            endpoints = [each.endpoints[node] for each in topology.slices.values()]
            ports = [each.port for each in endpoints if each.type != "internal"]
            _add_bridge(system, node, ports + [wiring.uplinks[node]] * (vpn is None), mtu, backend)
            own = [str(each.ip[0]) for each in endpoints if each.type == "internal" and each.ip]
            own += [stages.GATEWAYS[node]] if vpn else []
            system.ip(node, [f"address add {address} dev {BRIDGE}" for address in own])
        if vpn:
            _route_through_nodes(system, wiring)
            vpn.connect(system, ADDRESSES, stages.GATEWAYS, mtu)
        yield system, wiring
    finally:
        lab.down()


def _add_bridge(system: System, node: str, ports: list[str], mtu: int, backend: str) -> None:
    switches.start(system, node, "userspace-tso-enable=true")
    datapath = "netdev" if backend == "engine" else "system"
    commands = [f"add-br {BRIDGE}", f"set Bridge {BRIDGE} datapath_type={datapath}"]
    commands += [f"set Interface {BRIDGE} mtu_request={mtu}", *(f"add-port {BRIDGE} {port}" for port in ports)]
    system.ip(node, [f"link set {port} mtu {mtu} up" for port in ports])
    system.run(node, "ovs-vsctl", "--timeout=60", *(word for each in commands for word in ("--", *each.split())))
    system.ip(node, [f"link set {BRIDGE} txqueuelen {TUN_QUEUE} up"])
    if backend == "engine":
        (drop,) = host_filters.DROP_EVERYTHING
        for port in ports:
            system.run(node, "tc", "qdisc", "add", "dev", port, "clsact")
            system.run(node, "tc", "filter", "add", "dev", port, "ingress", "bpf", "da", "bytecode", drop)
    switches.widen_buffers(system.pid(node, "ovs") or 0)


def _route_through_nodes(system: System, wiring: Wiring) -> None:
    for node in NODES:
        system.run(node, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    for key, tenant in wiring.tenants.items():
        if tenant.place not in NODES:
            gateway = ip_interface(stages.GATEWAYS[key.partition("/")[2]]).ip
            system.ip(tenant.place, [f"route add default via {gateway}"])
