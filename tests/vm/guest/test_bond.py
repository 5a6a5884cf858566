"""Nodes whose uplink is a Linux bond of two members. Two nodes use the kernel backend, and one uses the engine."""

import asyncio
import contextlib
import json
from ipaddress import ip_address

import pytest
from support import PATIENCE, eventually
from support.fabric import Fabric, pair
from support.traffic import CANARY, Stream, Tap, Transfer, Wire

from pqslice.controller.ike_gateway import kernel_esp
from pqslice.lab.builder import emulate_physical_link
from pqslice.lab.wiring import NETWORK

pytestmark = pytest.mark.extended

ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2", "c": "192.0.2.3"}
MEMBERS = ("p0", "p1")
MTU = 9000
GUARANTEED = {"guaranteed": "100M"}
TOPOLOGY = {
    "name": "test",
    "nodes": {
        "a": {"address": ADDRESSES["a"], "backend": "kernel", "tunnel_pool": "198.18.1.0/24"},
        "b": {"address": ADDRESSES["b"], "backend": "kernel", "tunnel_pool": "198.18.2.0/24"},
        "c": {"address": ADDRESSES["c"], "backend": "engine"},
    },
    "slices": {
        "kernel": pair(0, "a", "b", mtu=1400, bandwidth=GUARANTEED),
        "engine": pair(1, "a", "c", mtu=1400, bandwidth=GUARANTEED),
    },
}
LINKS = {
    "switches": ["switch"],
    "links": [{"between": [node, "switch"], "capacity": "1G", "mtu": MTU} for node in ADDRESSES],
}
LACP_ETHERTYPE = b"\x88\x09"


@pytest.fixture(scope="module")
def fabric():
    with Fabric.up(TOPOLOGY, "auto") as fabric:
        fabric.system.stop("@server", "follower")  # or the lab would lay its own cables again
        fabric.was_damaged = True
        fabric.api.put("/topology", json=TOPOLOGY | LINKS).raise_for_status()
        fabric.until_healthy()
        yield fabric


def switch_port(node, member):
    return f"{node}-{member}"


def build_bond(fabric, node, mode):
    """Replaces the node's uplink with a new bond, as a network manager does. Returns once both members are in use."""
    fabric.system.ip(node, [f"link delete {device}" for device in ("bond0", *MEMBERS)], check=False)
    fabric.system.ip(NETWORK, [f"link delete {node}-bond"], check=False)

    is_lacp = mode == "802.3ad"
    options = f"mtu {MTU} type bond mode {mode} miimon 100" + (" lacp_rate fast" if is_lacp else "")
    on_node = [f"link add bond0 {options}"]
    on_switch = [f"link add {node}-bond up master br0 {options}"] if is_lacp else []
    for member in MEMBERS:
        port = switch_port(node, member)
        on_node.append(f"link add {member} type veth peer {port} mtu {MTU} netns {fabric.system.namespace(NETWORK)}")
        on_node.append(f"link set {member} master bond0")
        on_switch.append(f"link set {port} master {f'{node}-bond' if is_lacp else 'br0'}")
        on_switch.append(f"link set {port} up")
    on_node += ["link set bond0 up", f"address add {ADDRESSES[node]} dev bond0", "route add default dev bond0"]
    fabric.system.ip(node, on_node)
    fabric.system.ip(NETWORK, on_switch)
    for member in MEMBERS:
        emulate_physical_link(fabric.system, node, member, real=True)
        emulate_physical_link(fabric.system, NETWORK, switch_port(node, member), real=True, coalesce=False)
        # Without scatter-gather, the switch copies each packet that it sends. Otherwise a capture there shares its
        # pages with the receiver, and later shows what the receiver has decrypted in place.
        fabric.run(NETWORK, "ethtool", "-K", switch_port(node, member), "sg", "off")
    wait_for_both_members(fabric, node)


def wait_for_both_members(fabric, node):
    def is_ready(member):
        state = member["linkinfo"]["info_slave_data"]
        partner_state = state.get("ad_partner_oper_port_state_str", ["distributing"])  # only LACP has a partner
        return state["mii_status"] == "UP" and "distributing" in partner_state

    def members():
        return json.loads(fabric.run(node, "ip", "-json", "-details", "link", "show", "master", "bond0"))

    eventually(lambda: all(map(is_ready, members())), members)


def bond_all_nodes(fabric, mode):
    """Each controller is paused meanwhile, so that it never sees its uplink missing, only a different one."""
    for node in ADDRESSES:
        with fabric.paused(node, "controller"):
            build_bond(fabric, node, mode)
    for node in ADDRESSES:
        fabric.system.ip(node, ["neighbour flush dev bond0"])
    fabric.until(lambda status: all(node["uplink"] == "bond0" for node in status["nodes"]))
    for name in TOPOLOGY["slices"]:
        eventually(lambda name=name: fabric.pings(f"{name}/one", "10.0.0.2"), fabric.logs)
    fabric.until_healthy()


@contextlib.contextmanager
def cable_pulled(fabric, nodes, member):
    fabric.system.ip(NETWORK, [f"link set {switch_port(node, member)} down" for node in nodes])
    try:
        yield
    finally:
        fabric.system.ip(NETWORK, [f"link set {switch_port(node, member)} up" for node in nodes])
    for node in nodes:
        wait_for_both_members(fabric, node)


def classify(tap):
    return Wire([frame for frame in tap.frames if frame[12:14] != LACP_ETHERTYPE], ADDRESSES.values())


def packets_in_slice_queues(fabric, node):
    """How many packets have left the bond through the queues for guaranteed bandwidth."""
    qdiscs = json.loads(fabric.run(node, "tc", "-json", "-statistics", "qdisc", "show", "dev", "bond0"))
    return sum(qdisc["packets"] for qdisc in qdiscs if qdisc["kind"] == "bfifo")


def assert_esp_leaves_by(fabric, node, member):
    """The ESP must also have passed the slices' queues."""
    queued_before = packets_in_slice_queues(fabric, node)
    with Tap(fabric, NETWORK, switch_port(node, member)) as tap:
        eventually(lambda: classify(tap).spis, lambda: f"{node} sends no ESP by {member}")
    eventually(lambda: packets_in_slice_queues(fabric, node) > queued_before, lambda: f"{node} has no queues in use")


@pytest.mark.parametrize("mode", ["active-backup", "802.3ad"])
def test_slices_outlast_the_failure_of_either_member_and_nothing_leaves_in_clear(fabric, mode):
    """The first run moves each node's address from a plain port to a bond, and the second replaces that bond."""
    with Tap(fabric, NETWORK, None) as every_member:
        bond_all_nodes(fabric, mode)
        # A node that has a new uplink adopts its tunnels, which are up at once, and rekeys them a little later.
        assert fabric.api.post("/rekey", params={"wait": PATIENCE}).status_code == 200
        spis = [fabric.tunnel(name)["spis"] for name in TOPOLOGY["slices"]]
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(Stream(fabric, name, per_second=20)) for name in TOPOLOGY["slices"]]
            transfers = [
                stack.enter_context(Transfer(fabric, f"{name}/one", f"{name}/two", "10.0.0.2"))
                for name in TOPOLOGY["slices"]
            ]
            for failed, survivor in [MEMBERS, reversed(MEMBERS)]:
                with cable_pulled(fabric, ADDRESSES, failed):
                    eventually(lambda: all(stream.is_flowing() for stream in streams))
                    assert all(transfer.goes_on() for transfer in transfers)
                    for node in ADDRESSES:
                        assert_esp_leaves_by(fabric, node, survivor)
                    message = f"b: in the bond bond0, {failed} has no carrier"
                    fabric.until(lambda now, message=message: message in str(now["warnings"]))
        wire = classify(every_member)
    assert not [leak[:120] for leak in wire.leaks[:3]]
    assert wire.raw_esp and wire.udp_esp
    assert [fabric.tunnel(name)["spis"] for name in TOPOLOGY["slices"]] == spis
    for node in fabric.until_healthy()["nodes"]:
        assert (node["uplink"], node["uplink_mtu"], node["offload"]) == ("bond0", MTU, "none")


def test_an_ikev2_gateway_does_not_offload_to_a_bond(fabric, caplog):
    """An active-backup bond claims to have ESP offload, whatever its members are."""
    commands = ["link add bond9 type bond mode active-backup", "address add 198.51.100.9 dev bond9"]
    fabric.system.ip(NETWORK, commands)
    assert not fabric.inside(NETWORK, lambda: asyncio.run(kernel_esp.can_use_offload(ip_address("198.51.100.9"))))
    assert "bond9 is a bond" in caplog.text


def test_a_closed_vxlan_port_quotes_no_frame_on_either_member(fabric):
    """The node has lost its controller and its nftables rules, which leaves only the tc filter on the bond."""

    def pings():
        return fabric.pings("kernel/one", "10.0.0.2", "-W0.5", "-p", CANARY.hex())

    assert pings()
    fabric.lab.stop("b", "controller", kill=True)
    fabric.run("b", "ovs-vsctl", "del-port", "pqs-vxlan")
    fabric.run("b", "nft", "flush", "ruleset")

    def dropped_by_tc():
        qdiscs = json.loads(fabric.run("b", "tc", "-json", "-statistics", "qdisc", "show", "dev", "bond0"))
        return sum(qdisc["drops"] for qdisc in qdiscs if qdisc["kind"] == "clsact")

    with Tap(fabric, NETWORK, None) as every_member:
        for member in MEMBERS:
            with cable_pulled(fabric, ["b"], member):
                before = dropped_by_tc()
                eventually(lambda before=before: not pings() and dropped_by_tc() > before)
        assert not every_member.heard(CANARY)
        fabric.run("b", "tc", "qdisc", "delete", "dev", "bond0", "clsact")
        eventually(lambda: not pings() and every_member.heard(CANARY), lambda: "the filter was not what stopped it")
    fabric.lab.start("b", "controller")
    eventually(pings)


def test_a_member_of_the_bond_is_neither_a_tenants_port_nor_the_uplink(fabric):
    fabric.api.put("/slices/wrong", json={"endpoints": {"one": {"node": "b", "port": "p1"}}}).raise_for_status()
    fabric.until(lambda status: "p1 belongs to bond0" in str(status["warnings"]))
    fabric.api.delete("/slices/wrong").raise_for_status()

    nodes = TOPOLOGY["nodes"] | {"b": TOPOLOGY["nodes"]["b"] | {"uplink": "p0"}}
    fabric.api.put("/topology", json=TOPOLOGY | LINKS | {"nodes": nodes}).raise_for_status()
    fabric.until(lambda status: "member of the bond" in str(status["warnings"]))
