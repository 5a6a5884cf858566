"""TCP through a slice, beside the same Open vSwitch in clear. The clear path exists only here."""

import itertools
import statistics

from pqslice.controller.client import path_of
from pqslice.controller.topology.model import Json
from pqslice.lab import builder, switches
from pqslice.lab.bench import rig
from pqslice.lab.bench.rig import NODES, RECEIVER_IP, SENDER_IP, Progress, Transfer
from pqslice.lab.system import System
from pqslice.lab.wiring import SERVER
from pqslice.ovs import shield

CLEAR_UPLINK, CLEAR_PORT = "clear0", "clear1"
# Whether the underlay's veths carry packets of the MTU, as a cable does, or pass offloaded ones whole.
WIRES = {"whole": False, "segmented": True}


def measure(mtu: int, backend: str, seconds: int, rounds: int, progress: Progress) -> Json:
    with rig.two_nodes({"mtu": mtu}, {"slice": {}}, backend, progress) as lab:
        system = lab.system
        with lab.client() as client:
            backend = client.get(path_of("nodes", "a"))["backend"]
        system.stop(SERVER, "follower")  # it would remove what the topology does not have
        _add_clear_path(system, mtu, backend)
        results = []
        for (wire, is_real), streams in itertools.product(WIRES.items(), (1, 4)):
            for node, uplink in itertools.product(NODES, ("p0", CLEAR_UPLINK)):
                builder.set_real_wire(system, node, uplink, is_real)
            runs: dict[str, list[float]] = {"clear": [], "slice": []}
            for number, path in itertools.product(range(rounds), runs):
                progress(f"{wire} packets, {streams} streams, round {number + 1} of {rounds}: {path}")
                runs[path].append(round(Transfer(system, path, seconds, f"--parallel={streams}").received() / 1e9, 2))
            medians = {f"{path}_gbit": statistics.median(rates) for path, rates in runs.items()}
            ratio = round(medians["slice_gbit"] / medians["clear_gbit"], 2)
            results.append({"wire": wire, "streams": streams, **medians, "ratio": ratio, "runs": runs})
    return {"machine": rig.machine(), "backend": backend, "mtu": mtu, "seconds": seconds, "results": results}


def _add_clear_path(system: System, mtu: int, backend: str) -> None:
    """A second bridge in each node's own OVS, between a tenant and a second cable, with the same tuning."""
    system.ip("a", [f"link add {CLEAR_UPLINK} type veth peer name {CLEAR_UPLINK} netns {system.namespace('b')}"])
    for node, address in zip(NODES, (SENDER_IP, RECEIVER_IP), strict=True):
        tenant, ports = f"clear+{node}", (CLEAR_UPLINK, CLEAR_PORT)
        builder.add_place(system, tenant)
        system.ip(node, [f"link add {CLEAR_PORT} type veth peer name eth0 netns {system.namespace(tenant)}"])
        system.ip(node, [f"link set {port} mtu {mtu} up" for port in ports])
        system.ip(tenant, [f"link set eth0 mtu {mtu} up", f"address add {address}/24 dev eth0"])
        datapath = "netdev" if backend == "engine" else "system"
        bridge = f"add-br clear -- set Bridge clear datapath_type={datapath}"
        system.run(
            node, "ovs-vsctl", *bridge.split(), *(word for port in ports for word in ("--", "add-port", "clear", port))
        )
        if backend == "engine":
            chains = ["add table netdev clear", *shield.drop_at_ingress(ports, "netdev clear")]
            system.run(node, "nft", "-f", "-", stdin="\n".join(chains) + "\n")
        switches.widen_buffers(system.pid(node, "ovs") or 0)
