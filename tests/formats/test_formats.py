"""What an earlier release stored must open, and what a neighbouring release says must be understood."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from support import PQSLICE, eventually, small_disk
from support.fabric import Fabric

from pqslice.common import codec, formats
from pqslice.common.codec import ProtocolError
from pqslice.common.errors import PqsliceError, Unavailable
from pqslice.common.notifications import ChangeNotifier
from pqslice.common.tasks import retry_forever, run_until_first_ends
from pqslice.controller.agent.reconcile.plan import desired_state
from pqslice.controller.protocol import server_messages
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.runtime import state_directory
from pqslice.controller.server.intent import client_records, edits
from pqslice.controller.server.intent.view import View
from pqslice.controller.server.ovn import chassis_mapping
from pqslice.controller.server.pki.deployment import Deployment
from pqslice.controller.server.recovery.backups import Backup
from pqslice.controller.server.store import database as store
from pqslice.controller.server.store import store_format
from pqslice.controller.server.store.integrity import ProgressNote
from pqslice.controller.server.traffic import history, recorder, samples, series
from pqslice.pqc.kex import messages
from pqslice.pqc.pki import certificates

SAMPLES = sorted(each.parent for each in Path(__file__).parent.glob("*/expected.json"))
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)


def read(file):
    return json.loads(file.read_text())


def expected(sample):
    return read(sample / "expected.json")


def test_there_is_a_sample_of_every_format():
    stores = {json.loads((each / "backup.json").read_text())["store"]["meta"][""]["format"] for each in SAMPLES}
    assert stores == set(range(1, formats.current_format(store_format.MIGRATIONS) + 1))
    for kind, name in state_directory.FILES.items():
        found = {json.loads(file.read_text())["format"] for each in SAMPLES for file in each.glob(f"*/{name}")}
        assert found == set(range(1, formats.current_format(state_directory.MIGRATIONS[kind]) + 1))


def test_the_newest_sample_has_every_kind_of_record():
    documents = read(SAMPLES[-1] / "backup.json")["store"]
    missing = {kind for kind in store_format.RECORD_TYPES if not documents.get(kind)}
    assert missing == {"sessions"}  # which backups leave out


def remote_macs(intent):
    """The peer behind each declared MAC address, by slice and address."""
    return {
        (slice_id, endpoint.mac): peer
        for slice_id, slice_intent in intent.slices.items()
        for peer, remote_end in slice_intent.tunnels.items()
        for endpoint in remote_end.endpoints.values()
        if endpoint.mac
    }


@each_sample
def test_a_backup_and_a_nodes_files_open_whole(sample):
    state, _ = Backup.read((sample / "backup.json").read_bytes())
    assert edits.export(state) == expected(sample)["topology"]
    saved = state_directory.StateDirectory(sample / "node")
    intent, memory = saved.load(Intent), saved.load(state_directory.PersistentState)
    added_since = {
        "peers": {"__all__": {"is_engine"}},  # without which a node only spreads no flows
        "slices": {"__all__": {"tunnels": {"__all__": {"endpoints"}}}},  # of which only the MAC addresses were saved
    }
    assert 0 < intent.revision <= state.revision  # a node is not sent the revisions that do not concern it
    rebuilt = View(state).intent("a").model_copy(update={"revision": intent.revision})
    assert intent.model_dump(exclude=added_since) == rebuilt.model_dump(exclude=added_since)
    assert remote_macs(intent) == remote_macs(rebuilt) != {}
    assert saved.load(state_directory.Enrolment).servers == state.head.servers
    assert desired_state.Planner("a").assign_ids(intent, memory) is memory, (
        "its tunnels would get other tags, and be cut"
    )
    kinds = (state_directory.PortNumbers, state_directory.TenantPorts, state_directory.SavedGeneveFilters)
    for kind in (*kinds, state_directory.LentVfs, state_directory.ReplacedMacs):
        if (file := saved.directory / state_directory.FILES[kind]).exists():
            assert saved.load(kind).model_dump(mode="json", exclude_defaults=True) | {"format": 1} == read(file)
    assert saved.load_identity().root == Deployment(sample / "server").issuer().root


def test_attached_endpoints_open_with_their_containers_and_stay_out_of_the_declaration():
    state, _ = Backup.read((SAMPLES[1] / "backup.json").read_bytes())
    record = state.slices["web.red"]
    ((name, attachment),) = record.endpoints.attached.items()
    assert (attachment.namespace, attachment.name) == ("web", "shop")
    assert [str(address) for address in record.endpoints.effective[name].ip] == ["10.3.0.1/24"]
    assert not record.spec.endpoints


def test_a_revoked_node_stays_revoked_and_one_that_missed_a_change_of_ca_can_still_catch_up():
    state, _ = Backup.read((SAMPLES[1] / "backup.json").read_bytes())
    assert list(state.revoked_nodes) == ["stolen"] and "stolen" not in state.members
    assert state.nodes_left_behind == ["host"]


def test_a_history_of_throughput_keeps_its_rates_and_its_marks(tmp_path):
    file = shutil.copytree(SAMPLES[1] / "server", tmp_path / "server") / recorder.HISTORY_FILE
    end = int(Backup.read((SAMPLES[1] / "backup.json").read_bytes())[1].timestamp())
    history.HistoryWriter(file, end).close()  # as a server does when it starts
    chart = history.read_chart(file, series.FABRIC, samples.SECONDS, range(end - 30, end), tenant=None)
    assert chart.lines[series.TOTAL][11:14] == [0, 17869, 1430]
    assert chart.marks[0].text == "switched was created"


def test_a_slice_of_format_1_keeps_the_switch_that_it_had_found():
    store = read(SAMPLES[0] / "backup.json")["store"]
    red = store["slices"]["red"]
    red["spec"]["ovn"], store["switches"] = {"switch": "called"}, {red["id"]: {"name": "called", "uuid": "found"}}
    store["ovn"] = {"": {"fence": {"datapaths": [3], "sources": ["10.0.0.1"], "overlapping": [4]}}}
    state = store_format.from_documents(store)
    assert (state.switches[red["id"]].found_as, state.ovn_record.fence.datapaths) == ("called", [3])


def test_format_1_keeps_its_tenants_its_chassis_and_who_wrote_each_slice():
    store = read(SAMPLES[0] / "backup.json")["store"]
    for name, chassis in [("a", "only-mine"), ("b", "disputed"), ("host", "disputed")]:
        store["members"][name]["facts"]["chassis"] = chassis
    entry = next(iter(store["audit"].values()))
    store["audit"]["9"] = entry | {"tenant": "acme", "changes": ["create slice red"]}
    state = store_format.from_documents(store)
    assert (state.tenant("acme").ports, state.tenants["acme"].managed_by) == ({"a": ["pf0vf9"]}, "file:test")
    assert chassis_mapping.nodes_by_chassis(state) == {"only-mine": "a"}
    assert not state.slices["red"].operators_part.endpoints
    assert state.slices["full"].operators_part.settings["bandwidth.max"] == "2G"


def test_the_endpoints_of_format_1_become_records_in_their_order_with_their_ports():
    store = read(SAMPLES[0] / "backup.json")["store"]
    old = store["slices"]["full"]
    state = store_format.from_documents(store)
    assert list(state.slices["full"].spec.endpoints) == list(old["spec"]["endpoints"]) == ["host", "any", "tagged"]
    documents = store_format.to_documents(state)
    assert documents["slices"]["full"]["spec"]["endpoints"] == {}
    allocated = {"spec": old["spec"]["endpoints"]["any"], "position": 1, "port": old["ports"]["any"]}
    assert documents["endpoints"]["full/any"] == allocated


@pytest.mark.parametrize("damage", ["without its slice", "inside its slice"])
def test_an_endpoint_out_of_place_is_refused_and_not_dropped(damage):
    store = read(SAMPLES[1] / "backup.json")["store"]
    if damage == "without its slice":
        del store["slices"]["full"]
    else:
        store["slices"]["full"]["spec"]["endpoints"]["any"] = store["endpoints"].pop("full/any")["spec"]
    with pytest.raises(ValueError, match="full"):
        store_format.from_documents(store)


@each_sample
def test_a_clients_files_open_and_it_is_still_known(sample):
    state, saved = (
        Backup.read((sample / "backup.json").read_bytes())[0],
        state_directory.StateDirectory(sample / "client"),
    )
    known, seat = saved.load(state_directory.KnownGateway), state.slices["full"].seats["laptop"]
    assert (known.fingerprint, known.admission.ip) == (state.members["a"].fingerprint, seat.ip)
    assert certificates.fingerprint_of(saved.load_identity().chain[0]) == seat.fingerprint
    assert client_records.find_by_id(state, "a", saved.load_identity().subject.name) == ("full", "laptop")


@pytest.fixture(scope="module")
def server():
    with Fabric.up({"name": "empty"}) as made:
        made.system.stop("@server", "follower")
        yield made


@pytest.mark.system
@each_sample
def test_a_server_starts_on_an_old_store(server, sample):
    own = server.system.directory_of("@server") / "state/server"
    server.lab.stop("server", None, kill=False)
    shutil.rmtree(own)
    shutil.copytree(sample / "server", own)
    server.lab.start("server", None)
    server.api = server.client()
    found = {path: server.api.get(f"/{path}").json() for path in ("topology", "tokens", "audit")}
    entries = zip(found["audit"]["items"], expected(sample)["audit"]["items"], strict=True)
    found["audit"] = {key: found["audit"][key] for key in expected(sample)["audit"]}  # later releases add fields
    found["audit"]["items"] = [{key: entry[key] for key in stored} for entry, stored in entries]
    assert found | {"vnis": {each["name"]: each["vni"] for each in server.status()["slices"]}} == expected(sample)


@pytest.mark.system
def test_a_full_disk_is_a_clear_error_and_does_no_damage(server):
    def create(name):
        return server.api.post("/slices", json={"name": name, "description": "x" * 250, "endpoints": {}})

    def names():
        return {each["name"] for each in server.status()["slices"]}

    server.lab.stop("server", None, kill=False)
    with small_disk.under(server, "@server", "server", PQSLICE, "serve") as small:
        local = httpx.HTTPTransport(uds=str(server.system.directory_of("@server") / "api.sock"))
        server.api = httpx.Client(transport=local, base_url="http://localhost/api/v1", headers=server.api.headers)
        eventually(lambda: server.run("server", PQSLICE, "status", check=False))
        before = names()
        replies = {}
        for number in range(10):
            small.fill()  # each time, because the server's archives may free space in the background
            replies[f"s{number}"] = create(f"s{number}")
        stored = {name for name, reply in replies.items() if reply.status_code == 201}
        assert replies["s9"].status_code == 503 and "nothing was changed; free some space" in replies["s9"].text
        assert names() == before | stored
        small.free()
        assert create("after").status_code == 201
    server.lab.start("server", None)
    server.api = server.client()
    assert names() == before | stored | {"after"}


def with_store(database, job):
    async def run():
        mirror, socket = (
            store.Store(changes := ChangeNotifier(), ProgressNote(database.parent)),
            database.with_suffix(".sock"),
        )

        async def when_ready():
            assert await changes.wait_until(lambda: mirror.is_ready, 30)
            await job(mirror)

        await run_until_first_ends(
            Deployment(database.parent).cluster.serve(socket),
            retry_forever("", lambda: mirror.follow(socket)),
            when_ready(),
        )

    asyncio.run(run())


def renamed(documents):
    for kind in ("slices", "endpoints"):
        documents[kind] = {f"new-{key}": record for key, record in documents[kind].items()}
    return documents


def test_the_store_is_migrated_only_when_asked_and_an_older_release_then_refuses_it(tmp_path, monkeypatch):
    database = Path(shutil.copy(SAMPLES[0] / "server/store.db", tmp_path))

    async def upgrade(mirror):
        assert mirror.has_old_format and "new-red" in mirror.state.slices
        with pytest.raises(Unavailable, match="every server to be upgraded"):
            await mirror.change(lambda draft: draft.slices.pop("new-red"))
        await mirror.migrate()
        await mirror.change(lambda draft: draft.slices.pop("new-red"))

    async def look(mirror):
        assert not mirror.has_old_format and list(mirror.state.slices) == ["new-full"]

    with monkeypatch.context() as later:
        later.setattr(store_format, "MIGRATIONS", (*store_format.MIGRATIONS, renamed))
        with_store(database, upgrade)
        with_store(database, look)
    with pytest.raises(PqsliceError, match="upgrade this server"):
        with_store(database, look)


def test_an_older_schema_is_converted_with_its_rows(tmp_path, monkeypatch):
    database, schema = Path(shutil.copy(SAMPLES[0] / "server/store.db", tmp_path)), json.loads(store.SCHEMA.read_text())
    schema["version"], schema["tables"]["Head"]["columns"]["later"] = "99.0.0", {"type": "string"}
    (tmp_path / "schema").write_text(json.dumps(schema))
    monkeypatch.setattr(store, "SCHEMA", tmp_path / "schema")

    async def look(mirror):
        assert "red" in mirror.state.slices

    with_store(database, look)
    assert subprocess.check_output(["ovsdb-tool", "db-version", database], text=True) == "99.0.0\n"


def test_a_nodes_file_is_migrated_and_a_later_one_is_left_alone(tmp_path, monkeypatch):
    saved = state_directory.StateDirectory(Path(shutil.copytree(SAMPLES[0] / "node", tmp_path / "node")))
    with monkeypatch.context() as later:
        later.setitem(
            state_directory.MIGRATIONS,
            Intent,
            (*state_directory.MIGRATIONS[Intent], lambda document: document | {"revision": 99}),
        )
        saved.save(intent := saved.load(Intent))
        assert intent.revision == 99 and saved.load(Intent) == intent
    with pytest.raises(PqsliceError, match="upgrade pqslice"):
        saved.load(Intent)


@pytest.mark.parametrize("decode", [server_messages.decode, messages.decode])
def test_a_later_releases_additions_are_ignored_and_its_breaks_refused(decode):
    assert json.loads(codec.encode(ping := decode(b'{"protocol": 1, "type": "ping"}'))) == {
        "protocol": 1,
        "type": "ping",
    }
    assert decode(b'{"protocol": 1, "type": "ping", "later": [1]}') == ping
    assert decode(b'{"protocol": 1, "type": "later"}') is None
    for kind in (b"ping", b"later"):
        with pytest.raises(ProtocolError, match="upgrade pqslice here"):
            decode(b'{"protocol": 3, "type": "%s"}' % kind)


def test_a_security_setting_that_a_node_does_not_know_is_never_ignored():
    intent = json.loads(codec.encode(state_directory.StateDirectory(SAMPLES[0] / "node").load(Intent)))
    next(iter(intent["slices"].values()))["security"]["later"] = "on"
    with pytest.raises(ProtocolError, match=r"security\.later"):
        server_messages.decode(json.dumps(intent).encode())
