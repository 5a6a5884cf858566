"""Three servers on a RAFT cluster, the CA, and backups. Traffic runs throughout."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import ssl
import threading
from pathlib import Path

import httpx
import pytest
from support import PATIENCE, PQSLICE, eventually, handshakes, pqslice
from support.fabric import Fabric, pair, two_nodes
from support.traffic import Stream

from pqslice.controller.runtime.state_directory import StateDirectory
from pqslice.pqc.pki import certificates
from pqslice.pqc.pki.identity import Identity

pytestmark = pytest.mark.system

SERVERS = ["server", "server2", "server3"]
CAPTURED_PLACES = ["@server", "@server2", "@server3", "a", "b"]


@pytest.fixture(scope="module")
def cluster():
    with contextlib.ExitStack() as stack:
        with handshakes.capturing_in(CAPTURED_PLACES):
            made = stack.enter_context(Fabric.up(two_nodes({"red": pair(0), "blue": pair(1)}), servers=3))
        made.until(lambda now: [each["state"] for each in now["servers"]] == ["up"] * 3)
        yield made


@pytest.fixture(autouse=True)
def red_loses_nothing(cluster):
    with Stream(cluster, "red", 50) as stream:
        yield
    assert stream.lost == 0


def leader(fabric):
    def role(server):
        control = fabric.system.directory_of(f"@{server}") / "store.ctl"
        return fabric.run(server, "ovs-appctl", "-t", str(control), "cluster/status", "pqslice", check=False)

    return eventually(lambda: next((each for each in SERVERS if "Role: leader" in role(each)), None))


def kill_with_its_store(fabric, server):
    """The store first, since it would otherwise be ended in good order."""
    pid = fabric.system.pid(f"@{server}", "server")
    os.kill(pid, signal.SIGSTOP)
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        os.kill(int(child), signal.SIGKILL)
    fabric.lab.stop(server, None, kill=True)


def test_killing_the_leader_under_32_writers_loses_no_acknowledged_write(cluster):
    acknowledged = {writer: [] for writer in range(32)}  # the names of the slices or endpoints that each has added
    refusals = set()
    over = threading.Event()
    cluster.api.put("/slices/crowd", json={"endpoints": {}}).raise_for_status()

    def write(writer):
        """A quarter of the writers create slices, which fails if it is done twice. The others add endpoints."""
        with cluster.client(server=SERVERS[writer % len(SERVERS)]) as api:
            api.headers["Prefer"] = "return=minimal"
            for number in itertools.takewhile(lambda _: not over.is_set(), itertools.count()):
                name = f"w{writer}-{number}"
                try:
                    if writer % 4 == 0:
                        code = api.post("/slices", json={"name": name, "endpoints": {}}).status_code
                    else:
                        code = api.put(f"/slices/crowd/endpoints/{name}", json={"node": "a", "port": name}).status_code
                except httpx.HTTPError:
                    code = 503
                if code in (200, 201):
                    acknowledged[writer].append(name)
                else:
                    refusals.add(code)
                    over.wait(0.3)

    def until_each_writer_has_written(*servers):
        counts = {writer: len(names) for writer, names in acknowledged.items() if SERVERS[writer % 3] in servers}
        eventually(lambda: all(len(acknowledged[writer]) > count + 1 for writer, count in counts.items()))

    writers = [threading.Thread(target=write, args=[writer]) for writer in acknowledged]
    for writer in writers:
        writer.start()
    try:
        until_each_writer_has_written(*SERVERS)
        victim = leader(cluster)
        kill_with_its_store(cluster, victim)
        until_each_writer_has_written(*set(SERVERS) - {victim})
        cluster.lab.start(victim, None)
    finally:
        over.set()
        for writer in writers:
            writer.join()
    assert refusals == {503}, "a write met its own first run"

    def stored(server):
        with cluster.client(server=server) as api:
            slices = api.get("/topology").json()["slices"]
            return slices.keys() | slices["crowd"]["endpoints"].keys()

    for server in SERVERS:
        eventually(lambda: stored(server).issuperset(itertools.chain(*acknowledged.values())))  # noqa: B023
    with cluster.client() as api:
        api.put("/topology", json=api.get("/topology").json(), params={"adopt": True}).raise_for_status()
    cluster.apply(two_nodes({"red": pair(0), "blue": pair(1)}))


def test_no_handshake_from_enrolment_to_failover_lacks_ml_kem(cluster):
    answered = []
    for opening in handshakes.stop_capturing(cluster.system, CAPTURED_PLACES):
        kind, groups = handshakes.read_hello(opening.data)
        assert groups == {handshakes.SECP384R1_MLKEM1024}, opening
        if kind == handshakes.SERVER_HELLO:
            answered.append(opening)

    def pairs_on(port):
        return {(opening.source[0], opening.destination[0]) for opening in answered if opening.source[1] == port}

    assert len(pairs_on(7473)) == 6  # every member has called every other
    callers = {caller for _, caller in pairs_on(7471)}
    assert len(callers) == 5  # both nodes, and the servers themselves
    assert pairs_on(7472) == {("192.0.2.2", "192.0.2.1")}

    # The same reading does notice a classical hello.
    classical_hello = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), classical_hello, server_hostname="x").do_handshake()
    x25519 = 0x001D
    assert x25519 in handshakes.read_hello(classical_hello.read())[1]


def test_the_evidence_names_what_protects_the_store_and_the_relayed_reports(cluster):
    def store_connections():
        connections = cluster.api.get("/evidence").json()["control_connections"]
        return [connection for connection in connections if connection["kind"] in ("store", "relay")]

    eventually(lambda: [connection["state"] for connection in store_connections()] == ["seen"] * 4)
    for connection in store_connections():
        assert connection["protection"]["key_exchange"] == ["ML-KEM-1024", "P-384"]
        assert connection["protection"]["authentication"] == ["ML-DSA-87"]


def test_without_a_quorum_it_reads_but_refuses_to_write(cluster):
    for server in SERVERS[1:]:
        cluster.lab.stop(server, None, kill=True)
    eventually(lambda: cluster.api.get(cluster.lab.login.url + "/readyz").status_code == 503)
    cluster.until_warned("store_unavailable", "server_unreachable")
    assert "no quorum, and nothing was changed" in cluster.cli("slice", "delete", "blue", "--adopt", status=1).stderr
    for server in SERVERS[1:]:
        cluster.lab.start(server, None)
    assert len(cluster.until_healthy()["slices"]) == 2


def test_the_store_takes_no_member_without_its_certificate(cluster):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with cluster.socket("a") as plain, pytest.raises(ssl.SSLError, match="alert"):
        plain.connect(("169.254.128.1", 7473))
        with context.wrap_socket(plain) as secured:
            secured.recv(1)


def roots_in_use(cluster, nodes="ab"):
    files = [cluster.system.directory_of(f"@{server}") / "state/server/identity.pem" for server in SERVERS]
    files += [StateDirectory(cluster.system.directory_of(node) / "state/node").identity_file for node in nodes]
    return {certificates.fingerprint_of(Identity.load(file).root) for file in files}


def test_the_ca_changes_without_a_cordoned_node_which_then_catches_up(cluster):
    def retired_keys():
        return list(cluster.system.directory.glob("*/state/server/retired-*"))

    def events_about_a():
        stream = cluster.api.get("/events", params={"history": True, "follow": False}).text
        events = [json.loads(data) for data in re.findall("^data: (.*)", stream, re.MULTILINE)]
        return [event for event in events if event.get("nodes") == ["a"]]

    (old,) = roots_in_use(cluster)
    earlier_events = events_about_a()
    cluster.lab.stop("b", "controller", kill=True)
    cluster.cli("node", "cordon", "b", "--reason", "new firmware")
    root_file = cluster.system.directory_of("@server") / "interim-root.pem"
    ca = cluster.cli("ca", "rotate", "--root-file", root_file, "--wait", "--json").json
    assert ca["left_behind"] == ["b"]
    assert roots_in_use(cluster, nodes="a") == {ca["root"]} != {old}
    cluster.until_warned("ca_left_behind", "node_cordoned")
    assert "cordoned" in cluster.cli("status").stdout
    cluster.cli("slice", "rekey", "red", "--wait")
    assert events_about_a() == earlier_events, "a was taken for down while it reconnected under the new root"

    cluster.lab.start("b", "controller")
    cluster.cli("node", "uncordon", "b", "--wait")
    cluster.until_warned()
    assert roots_in_use(cluster) == {ca["root"]}
    eventually(lambda: not retired_keys())


def test_the_ca_changes_and_waits_for_a_node_that_is_away(cluster, tmp_path):
    def roots():
        return roots_in_use(cluster)

    root_file, (old,) = cluster.system.directory_of("@server") / "new-root.pem", roots()
    stale = shutil.copy(cluster.system.directory_of("a") / "state/node/identity.pem", tmp_path / "stale.pem")
    cluster.lab.stop("b", "controller", kill=True)
    cluster.cli("ca", "rotate", "--root-file", root_file)
    eventually(lambda: cluster.cli("ca", "show", "--json").json["waiting_for"] == ["b"])
    assert "waits for b" in str(cluster.status()["warnings"]) and roots() == {old}
    cluster.lab.start("b", "controller")
    new = cluster.cli("ca", "rotate", "--root-file", root_file, "--wait", "--json").json["root"]
    assert (
        roots() == {new} != {old}
        and b"PRIVATE" not in (cluster.system.directory_of("@server") / "state/server/store.db").read_bytes()
    )
    cluster.write("POST", "/rekey")

    own = cluster.system.directory_of("a") / "state/node/identity.pem"
    cluster.lab.stop("a", "controller", kill=False)
    current = own.read_bytes()
    shutil.copy(stale, own)
    cluster.lab.start("a", "controller")
    eventually(lambda: "another deployment or CA" in cluster.system.log_file("a", "controller").read_text())
    cluster.lab.stop("a", "controller", kill=False)
    own.write_bytes(current)
    cluster.lab.start("a", "controller")
    cluster.until_healthy()


def test_a_restore_brings_a_slice_back_and_no_revoked_token(cluster, tmp_path):
    token = cluster.api.post("/tokens", json={"name": "leaver", "role": "admin"}).json()["token"]
    cluster.cli("backup", tmp_path / "backup")
    cluster.api.delete("/tokens/leaver").raise_for_status()
    cluster.write("DELETE", "/slices/blue")
    cluster.write("PUT", "/slices/green", pair(1))
    (tmp_path / "cut").write_bytes((tmp_path / "backup").read_bytes()[:-9])
    (tmp_path / "edited").write_text((tmp_path / "backup").read_text().replace("pf0vf1", "pf0vf2"))
    assert "cut short" in cluster.cli("restore", tmp_path / "cut", "--yes", status=2).stderr
    assert "checksum" in cluster.cli("restore", tmp_path / "edited", "--yes", status=2).stderr
    assert "- slice green" in cluster.cli("restore", tmp_path / "backup", status=2).stdout
    cluster.cli("restore", tmp_path / "backup", "--yes", "--wait")
    assert [each["name"] for each in cluster.until_healthy()["slices"]] == ["blue", "red"]
    assert not cluster.cli("restore", tmp_path / "backup", "--json").json["changed"]
    with cluster.client(token) as api:
        assert api.get("/status").status_code == 401


def test_a_server_can_be_removed(cluster):
    assert "cannot remove itself" in cluster.cli("server", "remove", "169.254.128.1", "--yes", status=2).stderr
    cluster.lab.stop("server3", None, kill=True)
    cluster.cli("server", "remove", "169.254.255.3", "--yes")
    assert len(cluster.until_healthy()["servers"]) == 2
    assert len(json.loads((cluster.system.directory_of("a") / "state/node/intent.json").read_text())["servers"]) == 2


def as_root(cluster, *arguments, **options):
    home = cluster.system.directory_of("@server")
    return pqslice(*arguments, PQSLICE_STATE_DIR=home / "state", PQSLICE_RUN_DIR=home, **options)


def saved_intents(cluster):
    return [(cluster.system.directory_of(node) / "state/node/intent.json").read_text() for node in "ab"]


def until_the_nodes_are_left_alone(cluster):
    return cluster.until(
        lambda now: "store_unconfirmed" in str(now["warnings"]) and {node["state"] for node in now["nodes"]} == {"up"}
    )


def test_a_server_from_an_old_backup_revives_nothing_until_it_is_confirmed(cluster, tmp_path):
    home = cluster.system.directory_of("@server")
    tokens = {name: cluster.cli("token", "create", name, "--role=admin").stdout.strip() for name in ("leaves", "stays")}
    three = cluster.api.get("/topology").json()
    three["nodes"]["c"], three["slices"]["blue"] = {"address": "192.0.2.3"}, pair(1, b="c")
    cluster.apply(three)
    cluster.cli("backup", tmp_path / "backup")
    cluster.system.stop("@server", "follower")
    cluster.lab.stop("c", "controller", kill=True)
    cluster.cli("node", "remove", "c", "--force", "--yes", "--wait")
    cluster.cli("token", "revoke", "leaves")
    for _ in range(3):
        cluster.api.post("/slices/red/rekey", params={"wait": PATIENCE}).raise_for_status()
    for server in SERVERS:
        cluster.system.stop(f"@{server}", "server", kill=True)
    intents, old_root = saved_intents(cluster), shutil.move(home / "state/server/root.pem", tmp_path)
    shutil.rmtree(home / "state/server")
    restore = [PQSLICE, "restore", str(tmp_path / "backup"), "--advertise=169.254.128.1", "--root-file"]
    with pytest.raises(Exception, match="was retired before this backup"):
        cluster.run("server", *restore, old_root)
    cluster.run("server", *restore, str(home / "new-root.pem"))
    cluster.lab.start("server", None)
    cluster.lab.start("c", "controller")
    cluster.api = cluster.client()
    until_the_nodes_are_left_alone(cluster)
    assert {cluster.client(token).get("/status").status_code for token in tokens.values()} == {401}
    assert re.search(r"node +c +it is no longer a peer of a", cluster.cli("store", "review").stdout)
    cluster.cli("node", "remove", "c", "--force", "--yes")
    cluster.cli("token", "revoke", "leaves")
    assert saved_intents(cluster) == intents
    assert "--yes" in cluster.cli("store", "confirm", status=2).stderr
    cluster.cli("store", "confirm", "--yes", "--wait")
    cluster.until_healthy()
    assert [cluster.client(token).get("/status").status_code for token in tokens.values()] == [401, 200]
    assert {"store.restore", "store.confirm"} <= {each["action"] for each in cluster.api.get("/audit").json()["items"]}
    epoch = cluster.tunnel("red")["epoch"]
    assert cluster.api.post("/slices/red/rekey", params={"wait": PATIENCE}).status_code == 200
    assert cluster.tunnel("red")["epoch"] == epoch + 1


@pytest.mark.parametrize("put_back", ["store.db", "*"], ids=["its-file", "its-machine"])
def test_nodes_follow_a_store_that_was_put_back_only_once_it_is_confirmed(cluster, put_back, monkeypatch):
    leaver = cluster.cli("token", "create", "leaver", "--role=admin").stdout.strip()
    paths = (cluster.system.directory_of("@server") / "state/server").glob(put_back)
    earlier = {path: path.read_bytes() for path in paths if path.is_file()}
    cluster.cli("token", "revoke", "leaver")
    cluster.api.put("/slices/later", json=pair(5), params={"wait": PATIENCE}).raise_for_status()
    cluster.lab.stop("server", None, kill=False)
    intents = saved_intents(cluster)
    for file, content in earlier.items():
        file.write_bytes(content)
    cluster.lab.start("server", None)
    home, first_admin = cluster.system.directory_of("@server"), cluster.api
    as_roots = {"Authorization": f"Bearer {(home / 'root.token').read_text()}"}
    local = httpx.HTTPTransport(uds=str(home / "api.sock"))
    monkeypatch.setattr(cluster, "api", httpx.Client(transport=local, base_url="http://x/api/v1", headers=as_roots))
    until_the_nodes_are_left_alone(cluster)
    eventually(lambda: cluster.client(leaver).get("/status").status_code == 401)
    # Only the notes beside the file can tell that this one was not revoked too.
    assert first_admin.get("/status").status_code == (200 if put_back == "store.db" else 401)
    for _ in range(5):  # its revision overtakes the nodes'
        cluster.api.post("/slices/red/rekey").raise_for_status()
    assert saved_intents(cluster) == intents and "store.rolled_back" in as_root(cluster, "audit").stdout
    cluster.api.delete("/tokens/leaver")
    as_root(cluster, "store", "confirm", "--yes", "--wait")
    assert len(cluster.until_healthy()["tunnels"]) == 1 and "later" not in str(saved_intents(cluster))
    assert first_admin.get("/status").is_success


def test_a_damaged_store_is_not_served_and_the_nodes_go_on(cluster):
    store = cluster.system.directory_of("@server") / "state/server/store.db"
    cluster.lab.stop("server", None, kill=False)
    whole, intents = store.read_bytes(), saved_intents(cluster)
    for damaged in (b"", whole[: len(whole) // 2] + b"\0" + whole[len(whole) // 2 + 1 :]):
        store.write_bytes(damaged)
        refusal = as_root(cluster, "serve", program=cluster.system.command_in("@server", PQSLICE), status=1).stderr
        assert "pqslice restore" in refusal and store.read_bytes() == damaged and saved_intents(cluster) == intents
    store.write_bytes(whole)
    cluster.lab.start("server", None)
    cluster.until_healthy()
