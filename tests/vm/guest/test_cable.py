"""What a cable would carry, on kernel ESP and on the engine over each of OVS's datapaths. This kernel has SCTP."""

import os
import socket

import pytest
from support import PATIENCE, cable, eventually
from support.devices import check_repair
from support.fabric import Fabric, pair, two_nodes
from support.traffic import Stream, Tap, frame

from pqslice.dpu.host import backlog

SEED = int(os.environ["SEED"])
ON_THE_KERNELS_DATAPATH = ["kernels", "from-engine", "to-engine"]


def unchecked(port, *nodes, **keys):
    body = pair(port, *nodes, mtu=1404, **keys)
    for endpoint in body["endpoints"].values():
        endpoint["port_security"] = False
    return body


@pytest.fixture(scope="module")
def fabric():
    """The nodes a and b have kernel ESP, and c has the engine."""
    slices = {
        name: unchecked(n, *nodes)
        for n, (name, nodes) in enumerate(zip(ON_THE_KERNELS_DATAPATH, ["ab", "ca", "ac"], strict=True))
    }
    host = {"node": "c", "port": "host0", "type": "internal", "ip": "10.5.0.1/24"}
    slices["hosts"] = {"endpoints": {"host": host, "guest": {"node": "a", "port": "pf0vf5", "ip": "10.5.0.2/24"}}}
    topology = two_nodes(slices | {"capped": unchecked(4, bandwidth={"max": "64k"})})
    topology["nodes"]["c"] = {"address": "192.0.2.3", "backend": "engine"}
    with Fabric.up(topology, "auto") as made:
        yield made


def carries_applications(fabric, name):
    near, far = f"{name}/one", f"{name}/two"
    for version, (_, address) in cable.ADDRESSES.items():
        assert cable.batch_of_datagrams(fabric, name, version, 1200) == [1200] * 10
        cable.transfer(fabric, near, far, address, 1 << 20, socket.IPPROTO_SCTP)
    assert "SctpChecksumErrors 0 " in " ".join(fabric.run(far, "cat", "/proc/net/sctp/snmp").split())
    for kind in ("vxlan id 5 dstport 4789", "gretap"):
        with cable.own_tunnel(fabric, name, 4, kind) as (address, _):
            cable.transfer(fabric, near, far, address, 1 << 20)


def test_the_engine_takes_the_kernels_datapath_where_there_is_one(fabric):
    nodes = fabric.status()["nodes"]
    assert [(node["backend"], node["fast_path"]) for node in nodes] == [("kernel", "kernel")] * 2 + [
        ("engine", "kernel")
    ]
    assert fabric.run("c", "ovs-vsctl", "get", "Bridge", "pqs-br", "datapath_type").strip() == "system"


@pytest.mark.parametrize("name", ON_THE_KERNELS_DATAPATH)
def test_receivers_get_what_a_linux_bridge_would_give_them(fabric, name):
    cable.compare_with_a_bridge(fabric, name, f"{name}{SEED}", cable.OWN_TAGS, count=120, has_upcalls=True)


@pytest.mark.parametrize("name", ON_THE_KERNELS_DATAPATH)
def test_sctp_batched_datagrams_and_a_tenants_own_tunnels(fabric, name):
    carries_applications(fabric, name)


@pytest.mark.parametrize("name", ["kernels", "from-engine"])
def test_a_guest_that_is_left_at_1500_on_the_kernels_datapath(fabric, name):
    cable.check_a_guest_whose_mtu_is_too_large(fabric, name, 1500)


def test_a_burst_over_a_limit_waits_and_is_not_dropped(fabric):
    with Tap(fabric, "capped/one") as one, Tap(fabric, "capped/two") as two:
        for _ in range(40):
            one.send(frame(b"queued".ljust(1000), "02:00:00:00:00:02"))
        assert two.heard(b"queued") < 40
        eventually(lambda: two.heard(b"queued") == 40)


def test_an_upgrade_of_the_engine_costs_no_packet_on_either_backend(fabric):
    with Stream(fabric, "from-engine", 50) as stream:
        for node in "ac":
            fabric.lab.restart(node, "engine")
    assert (stream.lost, stream.repeated) == (0, 0)


def test_the_kernel_datapaths_devices_come_back(fabric):
    ways = [("to-engine/one", "10.0.0.2"), ("hosts/guest", "10.5.0.1")]
    check_repair(fabric, "c", {"pqs-trunk": "deleted", "host0": "renamed"}, ways, while_away=True)
    check_repair(fabric, "c", {"pqs-trunk-ovs": "renamed", "host0": "downed"}, ways, while_away=False)
    check_repair(fabric, "a", {"vxlan_sys_14789": "deleted", "pqs-cut": "recreated"}, ways, while_away=False)
    check_repair(fabric, "a", {"vxlan_sys_14789": "downed"}, ways, while_away=False)


def test_a_flood_on_the_kernels_datapath_reaches_each_of_1500_places_once(fabric):
    fabric.system.stop("@server", "follower")
    for node in "ab":
        fabric.system.ip(node, ["link add many type veth peer name many-far", "link set many-far up"])
    ends = {f"e{vlan}": {"node": "a", "port": "many", "vlan": vlan} for vlan in range(1, 1501)}
    body = {"endpoints": ends | {"far": {"node": "b", "port": "many"}}}
    fabric.api.put("/slices/crowd", json=body, params={"wait": PATIENCE}).raise_for_status()
    backlog.make_room_for_flood(len(body["endpoints"]))  # a node in a namespace cannot reach that setting
    with Tap(fabric, "a", "many-far") as near, Tap(fabric, "b", "many-far") as far:
        for text in (b"first", b"cached"):
            far.send(frame(text))
            eventually(lambda text=text: near.heard(text) == 1500, lambda text=text: f"{text}: {near.heard(text)}")


def test_sctp_and_gre_on_the_userspace_datapath_with_the_fast_path_on_and_off():
    with Fabric.up(two_nodes({"red": pair(0, mtu=1404)}), datapath="userspace") as fabric:
        for setting, kind in [("on", "ebpf"), ("off", "none")]:
            if setting == "off":
                fabric.change_settings(fast_path="off")
            fabric.until(lambda now, kind=kind: now["healthy"] and {n["fast_path"] for n in now["nodes"]} == {kind})
            carries_applications(fabric, "red")
