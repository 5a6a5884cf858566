"""What nodes hear and what the server concludes. The server, its store and the TLS are real, and so are the nodes'
connections. The nodes have no data path."""

import asyncio
import contextlib
import json
import threading

import pytest
from support import PATIENCE, eventually
from support.connected_nodes import ConnectedNodes, Node
from support.local_server import NODES, new_server

from pqslice.common import codec
from pqslice.controller.agent import server_connection
from pqslice.controller.agent.revisions import Revisions
from pqslice.controller.protocol.base import Position
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.runtime.state_directory import SeenPosition
from pqslice.controller.server.recovery import rollback
from pqslice.controller.server.southbound import intent_sender, node_connections
from pqslice.pqc.transport.tls import TlsContext

WAIT = {"wait": PATIENCE}


def on(nodes, port="p"):
    return {"endpoints": {node: {"node": node, "port": port} for node in nodes}}


@pytest.fixture
def fabric(tmp_path, monkeypatch):
    """The nodes a and b have the slice red. The node c is declared."""
    monkeypatch.setattr(intent_sender, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(server_connection, "HEARTBEAT_SECONDS", 0.1)
    with new_server() as server:
        made = ConnectedNodes(server, tmp_path)
        made.api.put("/topology", json={"name": "base", "nodes": NODES}).raise_for_status()
        made.add_node("a")
        made.add_node("b")
        assert made.api.put("/slices/red", json=on("ab"), params=WAIT).status_code == 201
        yield made


def test_a_node_that_a_change_does_not_concern_hears_nothing_and_counts_as_up_to_date(fabric):
    fabric.add_node("c")
    fabric.until_all_applied()
    heard = {name: node.intents_received for name, node in fabric.nodes.items()}

    assert fabric.api.patch("/slices/red", json={"dscp": 10}, params=WAIT).status_code == 200
    assert fabric.api.put("/slices/red/endpoints/x", json={"node": "a", "port": "x"}, params=WAIT).status_code == 200
    fabric.until_all_applied()
    assert {name: node.intents_received - heard[name] for name, node in fabric.nodes.items()} == {
        "a": 2,
        "b": 2,
        "c": 0,
    }

    # The heartbeat has told c of the revision. So c reports it, and would expose a store that went back to before it.
    state = fabric.server.service.state
    eventually(lambda: fabric.run(fabric.nodes["c"].report).applied_revision == state.revision)
    older_store = state.head.model_copy(update={"revision": state.revision - 1})
    assert rollback.is_ahead(older_store, fabric.run(fabric.nodes["c"].report))
    assert not rollback.is_ahead(state.head, fabric.run(fabric.nodes["c"].report))


def test_a_node_that_has_not_applied_a_change_stays_behind_and_keeps_its_vni_in_quarantine(fabric):
    fabric.add_node("c")
    assert fabric.api.put("/slices/other", json=on("c"), params=WAIT).status_code == 201
    fabric.until_all_applied()
    before = fabric.status()["revision"]
    fabric.nodes["b"].is_stuck = True

    assert fabric.api.delete("/slices/red", params={"wait": 0.3}).status_code == 202
    assert fabric.api.patch("/slices/other", json={"dscp": 1}, params=WAIT).status_code == 200
    assert fabric.applied() == {"a": before + 2, "b": before, "c": before + 2}
    assert fabric.server.service.state.holds

    fabric.unstick("b")
    fabric.until_all_applied()
    fabric.api.patch("/slices/other", json={"dscp": 2}).raise_for_status()
    assert not fabric.server.service.state.holds


def test_counters_and_heartbeats_leave_the_assessed_status_alone(fabric):
    def sent_bytes():
        return fabric.api.get("/tunnels").json()["items"][0]["bytes"]

    service = fabric.server.service
    eventually(lambda: all(service.presences[name].is_up_to_date for name in "ab"))
    presences = dict(service.presences)
    assessed = fabric.run(lambda: service.status)
    for node in fabric.nodes.values():
        node.has_traffic = True
    first = eventually(lambda: all(counts := sent_bytes()) and counts)
    eventually(lambda: sent_bytes()[0] > first[0])
    assert fabric.status()["tunnels"][0]["key_age"] >= 0.5
    assert 'pqslice_tunnel_bytes_total{direction="tx",node="a",peer="b"' in fabric.api.get("http://x/metrics").text
    assert fabric.run(lambda: service.status) is assessed
    assert all(service.presences[name] is presences[name] for name in "ab")


def renew_and_hold_back(fabric, name, monkeypatch):
    """Sends the node a new certificate. Its next connection is accepted only once the returned event is set."""
    nodes = fabric.server.nodes
    accept = nodes.credentials.tls.accept
    is_calling = threading.Event()
    may_connect = fabric.run(asyncio.Event)

    async def accept_later(*arguments, **options):
        is_calling.set()
        await may_connect.wait()
        return await accept(*arguments, **options)

    monkeypatch.setattr(nodes.credentials.tls, "accept", accept_later)
    session = nodes._sessions[name]
    fabric.run(lambda: session.send(nodes.credentials.issue(name, session.peer.keys)))
    assert is_calling.wait(PATIENCE)
    eventually(lambda: name not in nodes._sessions)
    return may_connect


def test_a_node_stays_up_while_it_reconnects_with_a_new_certificate_but_gains_no_revision(fabric, monkeypatch):
    monkeypatch.setattr(node_connections, "RECONNECT_SECONDS", 2 * PATIENCE)
    before = fabric.status()["revision"]
    eventually(lambda: fabric.applied() == {"a": before, "b": before, "c": 0})
    may_connect = renew_and_hold_back(fabric, "b", monkeypatch)

    assert [node["state"] for node in fabric.status()["nodes"][:2]] == ["up", "up"]
    assert fabric.api.patch("/slices/red", json={"dscp": 1}, params={"wait": 0.3}).status_code == 202
    eventually(lambda: fabric.applied() == {"a": before + 1, "b": before, "c": 0})
    fabric.run(may_connect.set)
    eventually(lambda: fabric.applied()["b"] == before + 1)
    assert '"down"' not in fabric.api.get("/events", params={"history": True, "follow": False}).text


def test_a_node_does_not_count_on_a_server_to_which_it_is_reconnecting(fabric, monkeypatch):
    """It would leave its other server for this one, and have none."""
    monkeypatch.setattr(server_connection, "PATIENCE_SECONDS", 2 * PATIENCE)
    connections = fabric.nodes["b"].connections
    may_connect = renew_and_hold_back(fabric, "b", monkeypatch)
    assert fabric.run(lambda: (connections.in_use, connections.is_starting)) == (None, True)
    fabric.run(may_connect.set)
    eventually(lambda: connections.in_use)


def test_a_node_that_leaves_in_good_order_and_does_not_come_back_is_down(fabric, monkeypatch):
    monkeypatch.setattr(node_connections, "RECONNECT_SECONDS", 0.2)
    renew_and_hold_back(fabric, "b", monkeypatch)
    node = eventually(lambda: (found := fabric.status()["nodes"][1])["state"] == "down" and found)
    assert "it left to connect with new certificates" in node["reason"]


def test_a_node_of_the_earlier_protocol_is_sent_only_heartbeats_and_is_named(fabric):
    identity = fabric.enrol("c")
    heard = []

    async def act_as_released_node():
        channel = await TlsContext([identity.root], identity).connect("127.0.0.1", fabric.port, "server")
        with contextlib.closing(channel):
            channel.send(
                b'{"protocol":1,"type":"report","version":"0.0.9","applied_generation":1,"applied_revision":99}'
            )
            while True:
                heard.append(json.loads(await channel.receive(1 << 20)))
                channel.send(b'{"protocol":1,"type":"report","partial":true,"version":"0.0.9"}')
                await asyncio.sleep(0.01)

    fabric.start(act_as_released_node())
    assert fabric.api.put("/slices/new", json=on("ac", "q"), params={"wait": 0.3}).status_code == 202
    eventually(lambda: len(heard) > 3)
    assert {(message["protocol"], message["type"]) for message in heard} == {(1, "ping")}
    status = fabric.status()
    assert [(warning["code"], warning["nodes"]) for warning in status["warnings"]] == [("node_outdated", ["c"])]
    node = status["nodes"][2]
    assert (node["state"], node["version"], node["applied_revision"]) == ("degraded", "0.0.9", 0)


def test_a_node_takes_no_intent_from_a_server_of_the_earlier_protocol(fabric):
    """That server's deltas look like whole intents, and would wipe the node."""
    identity = fabric.enrol("c")
    answers = []

    async def act_as_released_server(reader, writer):
        channel = await fabric.server.nodes.credentials.tls.accept(reader, writer, "node")
        with contextlib.closing(channel):
            channel.send(codec.encode(Intent(protocol=1, generation=1, revision=99)))
            while b"refused" not in (answer := await channel.receive(1 << 20)):
                pass
            answers.append(answer)

    old_server = fabric.server.call(asyncio.start_server(act_as_released_server, "127.0.0.1", 0))
    node = fabric.run(lambda: Node(identity, "127.0.0.1", [f"127.0.0.1:{old_server.sockets[0].getsockname()[1]}"]))
    fabric.start(node.connections.run())
    assert b"upgrade the servers first" in eventually(lambda: answers)[0]
    assert node.intents_received == 0
    fabric.run(old_server.close)


def test_a_node_saves_what_it_has_heard_seldom_but_at_once_when_it_loses_its_servers():
    intent = Position(generation=1, revision=5)
    revisions = Revisions("d", SeenPosition(), intent)
    assert revisions.take_unsaved(0, is_connected=True).position == intent
    revisions.on_heartbeat(Position(generation=1, revision=9, run="r"), intent)
    assert (revisions.applied_revision(1, 5), revisions.applied_revision(1, 4)) == (9, 4)
    assert revisions.take_unsaved(1, is_connected=True) is None
    saved = revisions.take_unsaved(1, is_connected=False)
    assert Revisions("d", saved, intent).seen == Position(generation=1, revision=9, run="r")
    assert Revisions("another deployment", saved, intent).seen == intent
