"""The upgrade from the last release, by the steps in CHANGELOG.md, with traffic throughout.

The release is built from the repository's history, and its own `lab up` makes the fabric. Its processes are then
replaced by this version's, one at a time. The tests are the steps, so each builds on the one before.
"""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest
from support import PATIENCE, ROOT, eventually
from support.fabric import Fabric, pair, unique_name
from support.gateways import Link, slice_with
from support.traffic import CANARY, Stream, Tap, Wire

from pqslice.common.errors import PqsliceError
from pqslice.controller.server.store.store_format import latest_format

pytestmark = [pytest.mark.system, pytest.mark.extended, pytest.mark.timeout(900)]

RELEASE = "ad853af"
RELEASE_DIRECTORY = ROOT / "build" / f"release-{RELEASE}"
SERVERS = ["server", "server2", "server3"]
ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2", "c": "192.0.2.3"}
# One slice between each two nodes, so that every step has a tunnel that it must not disturb.
STREAMED_SLICES = {"red": "ab", "green": "bc", "blue": "ac"}
FRAMES_PER_SECOND = 100
# The node in the middle goes first, so that both ends of a key exchange meet the release. These two keep their old
# engines for a while, which shows that the new controller's own changes lose nothing.
UPGRADED_IN_TWO_STEPS = {"b": "ac", "a": "c"}  # with the nodes that are still old afterwards
MANY_KEYS = {
    "tenant": "acme",
    "bandwidth": {"max": "2G"},
    "dscp": 10,
    "security": {"kem": "ML-KEM-768", "ecdh": "P-384"},
    "endpoints": {
        "host": {"node": "a", "port": "host0", "type": "internal", "ip": "10.2.0.1/24"},
        "any": {"node": "b", "port": "auto", "ip": "10.2.0.2/24"},
        "tagged": {"node": "c", "port": "trunk0", "vlan": 7, "ip": "10.2.0.3/24"},
    },
    "clients": {"gateway": "a", "pool": "10.2.0.128/25", "members": {"laptop": {}}},
}


def topology():
    slices = {
        name: pair(port, *nodes, security={"rekey": "3s"}) for port, (name, nodes) in enumerate(STREAMED_SLICES.items())
    }
    for endpoint in slices["green"]["endpoints"].values():  # so that one slice depends on learned addresses
        del endpoint["mac"]
    slices["mixed"] = MANY_KEYS
    slices["plant"] = slice_with(9, "198.51.100.1", node="c", method="ppk", ppk_file="9.ppk")
    return {
        "name": "test",
        "nodes": {node: {"address": address} for node, address in ADDRESSES.items()},
        "identities": {"signatures": ["ML-DSA-87", "ML-DSA-65"], "additional": ["Falcon-512", "none"]},
        "tenants": {"acme": {"ports": {"a": ["pf0vf8"]}}},
        "slices": slices,
    }


class Upgrade:
    """A lab of the release, with what the steps check after each replacement."""

    def __init__(self, fabric, streams):
        self.fabric = fabric
        self.streams = streams
        self.tenants_token = fabric.cli_of_release("token", "create", "acme", "--role=tenant", "--tenant=acme").stdout
        self.stored_before = self.stored()

    def stored(self):
        """What users have stored, and what the server has allocated for them."""
        api = self.fabric.api
        allocations = {
            entry["name"]: {
                "id": entry["id"],
                "managed_by": entry["managed_by"],
                "vni": entry["status"]["vni"],
                "mtu": entry["status"]["mtu"],
                "ports": {name: endpoint["port"] for name, endpoint in entry["status"]["endpoints"].items()},
                "clients": {name: client["ip"] for name, client in entry["status"].get("clients", {}).items()},
            }
            for entry in api.get("/slices").json()["items"]
        }
        audit = api.get("/audit", params={"limit": 1000}).json()["items"]
        return {
            "topology": api.get("/topology").json(),
            "allocations": allocations,
            "tokens": api.get("/tokens").json()["items"],
            "audit": [(entry["time"], entry["actor"], entry["action"], entry["target"]) for entry in audit],
        }

    def take_losses(self):
        """The frames lost since the last call, for each slice that has lost any."""
        losses = {name: stream.take_losses() for name, stream in self.streams.items()}
        return {name: at_each_end for name, at_each_end in losses.items() if any(at_each_end)}

    def wait_for_rekeys(self):
        """Waits until each node sends to each other node under an SPI that is new. It asks no server."""
        with contextlib.ExitStack() as stack:
            taps = {node: stack.enter_context(Tap(self.fabric, node, "p0")) for node in ADDRESSES}

            def spis():
                wires = {node: Wire(tap.frames, ADDRESSES.values()) for node, tap in taps.items()}
                return {
                    (sender, receiver): wires[receiver].spis[ADDRESSES[sender]]
                    for sender in ADDRESSES
                    for receiver in ADDRESSES
                    if sender != receiver
                }

            # Two nodes share at most three slices, and only one of those rekeys this often.
            eventually(lambda: all(len(seen) > 3 for seen in spis().values()), lambda: f"{spis()}{self.fabric.logs()}")
            assert not any(tap.heard(CANARY) for tap in taps.values())

    def wait_until_the_other_slices_pass(self):
        for source, address in [("mixed/any", "10.2.0.1"), ("mixed/any", "10.2.0.3"), ("mixed/laptop", "10.2.0.2")]:
            eventually(lambda: self.fabric.pings(source, address), self.fabric.logs)  # noqa: B023
        eventually(Link(self.fabric, "plant/far").pings, self.fabric.logs)

    def nodes_warned_of(self, code):
        warnings = self.fabric.status()["warnings"]
        return sorted(node for warning in warnings if warning["code"] == code for node in warning["nodes"])

    def until_warned_of(self, code, nodes):
        eventually(lambda: self.nodes_warned_of(code) == list(nodes), lambda: self.fabric.status()["warnings"])


class ReleasedFabric(Fabric):
    def cli_of_release(self, *arguments, **options):
        return self.cli(*arguments, program=[RELEASE_DIRECTORY / "bin/pqslice"], **options)


def add_filter_hooks(fabric, node):
    """Linux drops what a device sends while the device gets its first filter hook, which takes about 0.1 ms.

    With `pqslice restart`, that falls into the restart of the old engine. Here it happens before the traffic starts.
    """
    for port in fabric.system.run(node, "ovs-vsctl", "list-ports", "pqs-br").split():
        fabric.system.run(node, "tc", "qdisc", "add", "dev", port, "clsact")


@pytest.fixture(scope="module")
def upgrade():
    subprocess.run([ROOT / "tests/support/build_release.sh", RELEASE, RELEASE_DIRECTORY], check=True)
    fabric = ReleasedFabric(unique_name())
    with contextlib.ExitStack() as stack:
        stack.callback(fabric.lab.down)
        options = ["--servers=3", "--backend=engine", f"--timeout={3 * PATIENCE}"]
        fabric.cli_of_release("lab", "up", "-", *options, stdin=json.dumps(topology()))
        fabric.system.stop("@server", "follower")  # it would start processes of the release
        fabric.api = stack.enter_context(fabric.client(server="server"))
        for node in UPGRADED_IN_TWO_STEPS:
            add_filter_hooks(fabric, node)
        streams = {name: stack.enter_context(Stream(fabric, name, FRAMES_PER_SECOND)) for name in STREAMED_SLICES}
        yield Upgrade(fabric, streams)
        assert "Traceback" not in fabric.logs(), fabric.logs()


def processes_of_the_release(fabric):
    names = set()
    for file in fabric.system.directory.glob("*/*.started"):
        pid = file.read_text().split()[0]
        with contextlib.suppress(OSError):
            if str(RELEASE_DIRECTORY) in Path(f"/proc/{pid}/cmdline").read_text():
                names.add(f"{file.parent.name.removeprefix('n.')}/{file.stem}")
    return names


def test_the_lab_runs_the_release(upgrade):
    on_nodes = {f"{node}/{process}" for node in ADDRESSES for process in ("controller", "engine")}
    on_servers = {f"@{server}/server" for server in SERVERS}
    assert processes_of_the_release(upgrade.fabric) == on_nodes | on_servers | {"c/gateways", "mixed+laptop/client"}
    upgrade.wait_until_the_other_slices_pass()
    assert upgrade.take_losses() == {}


def test_an_upgraded_server_refuses_changes_and_follows_those_of_the_others(upgrade):
    fabric = upgrade.fabric
    fabric.lab.restart("server", None)
    fabric.until(lambda status: "upgrade_pending" in str(status["warnings"]))
    assert upgrade.stored() == upgrade.stored_before
    assert fabric.api.patch("/slices/red", json={"dscp": 8}, params={"adopt": True}).status_code == 503

    with fabric.client(upgrade.tenants_token.strip(), server="server3") as tenant:
        meanwhile = {"endpoints": {"vm": {"node": "a", "port": "pf0vf8"}}}
        eventually(lambda: tenant.put("/slices/meanwhile", json=meanwhile).is_success)
    eventually(lambda: fabric.api.get("/slices/meanwhile").is_success)
    upgrade.stored_before = upgrade.stored()
    assert upgrade.take_losses() == {}


def test_the_last_server_converts_the_store_and_nothing_stored_is_lost(upgrade):
    fabric = upgrade.fabric
    for server in SERVERS[1:]:
        fabric.lab.restart(server, None)
        eventually(lambda: fabric.api.get(fabric.lab.info()["servers"][server]["url"] + "/readyz").is_success)  # noqa: B023
    fabric.until(lambda status: "upgrade_pending" not in str(status["warnings"]))
    assert fabric.api.get("/backup").json()["store"]["meta"][""]["format"] == latest_format()
    assert upgrade.stored() == upgrade.stored_before
    # The CA of the store's classical TLS goes once each server has reached the others with ML-KEM.
    eventually(lambda: not list(fabric.system.directory.glob("*/state/server/store-ca.pem")))
    with fabric.client(upgrade.tenants_token.strip()) as tenant:
        assert [entry["name"] for entry in tenant.get("/slices").json()["items"]] == ["meanwhile", "mixed"]
    assert upgrade.take_losses() == {}


def test_nodes_of_the_release_forward_and_rekey_and_status_names_them(upgrade):
    upgrade.until_warned_of("node_outdated", "abc")
    assert "node_outdated" in upgrade.fabric.cli_of_release("status", "--json", status=None).stdout
    upgrade.fabric.api.put("/slices/later", json=pair(7, "a", "c")).raise_for_status()
    upgrade.wait_for_rekeys()
    upgrade.wait_until_the_other_slices_pass()
    assert upgrade.take_losses() == {}


@pytest.mark.parametrize(("node", "still_old"), UPGRADED_IN_TWO_STEPS.items())
def test_a_node_loses_packets_only_while_its_old_engine_restarts(upgrade, node, still_old):
    fabric = upgrade.fabric
    fabric.lab.restart(node, "controller")
    upgrade.until_warned_of("node_outdated", still_old)
    upgrade.until_warned_of("engine_outdated", node)
    assert upgrade.take_losses() == {}
    assert "systemctl restart pqslice-engine" in str(fabric.status()["warnings"])
    with pytest.raises(PqsliceError, match="the new engine"):
        fabric.lab.restart(node, "engine")  # as a reload does it, which must do no harm
    upgrade.wait_for_rekeys()
    upgrade.wait_until_the_other_slices_pass()
    assert upgrade.take_losses() == {}
    restart_old_engine(upgrade, node, still_old)


def test_a_node_that_is_upgraded_as_pqslice_restart_does_it_has_one_interruption(upgrade):
    upgrade.fabric.lab.restart("c", "controller")
    restart_old_engine(upgrade, "c", still_old="")


def restart_old_engine(upgrade, node, still_old):
    upgrade.fabric.lab.stop(node, "engine", kill=False)
    upgrade.fabric.lab.start(node, "engine")
    upgrade.until_warned_of("node_outdated", still_old)
    upgrade.until_warned_of("engine_outdated", "")
    losses = upgrade.take_losses()
    assert losses.keys() == {name for name, nodes in STREAMED_SLICES.items() if node in nodes}
    for at_each_end in losses.values():
        for numbers in at_each_end:
            assert numbers == list(range(numbers[0], numbers[-1] + 1)), "there was more than one gap"
    upgrade.wait_for_rekeys()
    upgrade.wait_until_the_other_slices_pass()
    assert upgrade.take_losses() == {}


def test_the_gateway_daemon_and_the_edge_client_go_last(upgrade):
    fabric = upgrade.fabric
    assert Link(fabric, "plant/far").until("up")
    fabric.lab.restart("c", "gateways")
    fabric.lab.restart("mixed/laptop", None)
    upgrade.wait_until_the_other_slices_pass()
    assert not processes_of_the_release(fabric)
    assert upgrade.take_losses() == {}


def test_the_upgraded_fabric_is_whole_and_can_be_changed(upgrade):
    fabric = upgrade.fabric
    fabric.until_healthy()
    fabric.lab.wait_for_endpoints()
    eventually(lambda: fabric.pings("later/one", "10.0.0.2"))
    fabric.write("DELETE", "/slices/later")
    stored = upgrade.stored()
    audit_before = upgrade.stored_before["audit"]
    assert stored["audit"][-len(audit_before) :] == audit_before
    assert stored | {"audit": audit_before} == upgrade.stored_before

    root_file = fabric.system.directory / "new-root.pem"
    fabric.cli("ca", "rotate", "--root-file", root_file, "--wait")
    fabric.lab.restart("a", "engine")
    fabric.write("POST", "/rekey")
    assert upgrade.take_losses() == {}
