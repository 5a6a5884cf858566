"""Compares the status that is kept up to date step by step with one that is computed from scratch."""

import random
from datetime import UTC, datetime

import pytest
from test_increments import FACTS, NODES, edit_randomly, initial_state

from pqslice.common.errors import BadInput
from pqslice.controller.model.topology import Clients, Endpoint, Slice
from pqslice.controller.protocol.report import Condition, EndpointReport, Report, SliceReport, TunnelReport
from pqslice.controller.server.health import fabric_health, slice_health
from pqslice.controller.server.health.fabric_health import Assessor
from pqslice.controller.server.health.inputs import StatusInputs
from pqslice.controller.server.health.presences import AppliedRevisions, NodePresence, Presences
from pqslice.controller.server.health.quick_check import is_plainly_up
from pqslice.controller.server.intent import allocation, client_records, cordons, edits, removal_records
from pqslice.controller.server.intent.view import View
from pqslice.controller.server.store.records import ClientRecord, JoinedNode

NOW = datetime.now(UTC)
SERVERS = {"a": "", "b": "", "c": "other"}  # the server that each node is connected to; "" is this one
LOST = Condition(code="probe_lost", message="lost")


class Fabric:
    """A view, the nodes' presences and a clock, with one assessor that follows them."""

    def __init__(self, **slices):
        self.view = View(initial_state(slices=slices))
        self.presences = Presences()
        self.clock = 0
        self.assessor = Assessor()
        self._watch = self.presences.watch()

    def inputs(self, view):
        return StatusInputs(
            view, self.presences, NOW, clock=self.clock, applied_revision=self.presences.applied_revision
        )

    def update(self):
        self.assessor.update(self.inputs(self.view), self._watch.take())

    def status(self):
        self.update()
        return self.assessor.status()

    def rebuilt_status(self):
        return Assessor(self.assessor.part_revisions).assess(self.inputs(View(self.view.state)))

    def change(self, edit, *arguments, **keywords):
        draft = self.view.state.draft()
        edit(draft, *arguments, **keywords)
        if not draft.has_same_intent(self.view.state):
            allocation.check_and_complete(self.view, draft, dict.fromkeys(NODES, 10**6))
        self.view = View(draft, self.view)

    def report(self, node, slices=None, *, is_up_to_date=False, **fields):
        """By default, the node reports that it has applied its intent, and that everything is up."""
        intent = self.view.intent(node)
        if slices is None:
            slices = {slice_id: healthy_report(part, self.clock) for slice_id, part in intent.slices.items()}
        report = Report(**{"version": "1", "applied_revision": intent.revision, "slices": slices, **fields})
        self.presences.set(node, NodePresence(report, is_up_to_date=is_up_to_date), SERVERS[node])


def healthy_report(part, clock):
    tunnel = TunnelReport(mtu=part.mtu, kem=part.security.kem, ecdh=part.security.ecdh, keyed_at=clock)
    endpoints = dict.fromkeys(part.endpoints, EndpointReport(state="up"))
    return SliceReport(endpoints=endpoints, tunnels=dict.fromkeys(part.tunnels, tunnel))


def random_slice_report(dice, part, previous, clock):
    """Most of the report is as it was."""
    report = healthy_report(part, clock)
    previous = previous or report
    endpoints = {name: previous.endpoints.get(name, entry) for name, entry in report.endpoints.items()}
    tunnels = {peer: previous.tunnels.get(peer, entry) for peer, entry in report.tunnels.items()}
    for name in endpoints:
        if dice.random() < 0.15:
            state = dice.choice(["up", "up", "up", "waiting", "down"])
            port_fault = None if state == "up" else dice.choice([None, "missing", "no_carrier"])
            endpoints[name] = EndpointReport(state=state, port_fault=port_fault)
    for peer in tunnels:
        if dice.random() < 0.2:
            tunnels[peer] = report.tunnels[peer].model_copy(update={"trouble": dice.choice([None, None, LOST])})
    return SliceReport(endpoints=endpoints, tunnels=tunnels, refusal=dice.choice([""] * 30 + ["refused"]))


def report_randomly(dice, fabric):
    node = dice.choice(NODES)
    if dice.random() < 0.05:
        ended = [
            None,
            NodePresence(None, disconnect_reason="gone", heard_at=dice.randint(1, 9)),
            NodePresence(None, outdated_version="0"),
        ]
        fabric.presences.set(node, dice.choice(ended), SERVERS[node])
        return
    intent = fabric.view.intent(node)
    previous = fabric.presences[node].report if node in fabric.presences else None
    slices = {
        slice_id: random_slice_report(dice, part, previous and previous.slices.get(slice_id), fabric.clock)
        for slice_id, part in intent.slices.items()
    }
    fabric.report(
        node,
        slices,
        is_up_to_date=dice.random() < 0.7,
        applied_revision=max(0, intent.revision - dice.choice([0, 0, 0, 1, 3])),
        channels={peer: dice.choice([""] * 15 + ["refused", "reset"]) for peer in intent.peers},
        trouble=dice.choice([None] * 30 + [Condition(code=dice.choice(["backend", "uplink_down"]), message="dead")]),
    )


def put_endpoint_randomly(dice, draft):
    if not draft.slices:
        return
    name = dice.choice(sorted(draft.slices))
    endpoint = f"e{dice.randrange(3)}"
    spec = Endpoint(node=dice.choice(NODES), port=f"{name}{endpoint}", vlan=dice.randint(1, 3))
    is_removed = endpoint in draft.slices[name].endpoints and dice.random() < 0.5
    edits.put_endpoint(draft, name, endpoint, None if is_removed else spec, "api", adopt=False)


def change_node_randomly(dice, draft):
    node = dice.choice(NODES)
    if dice.random() < 0.5:
        facts = FACTS.model_copy(update={"uplink_mtu": dice.choice([1400, 9000])})
        draft.members[node] = draft.members[node].model_copy(update={"facts": facts})
    elif node in draft.cordons:
        cordons.uncordon(draft, node)
    else:
        cordons.cordon(draft, node, actor="test", reason="")


def replace_node_randomly(dice, draft):
    """The next change of the node's facts stands for the new machine's first report."""
    draft.members[dice.choice(NODES)] = JoinedNode(fingerprint=f"{dice.getrandbits(384):096x}")


def change_client_randomly(dice, draft):
    """Enrols a client, or revokes it."""
    if not draft.slices:
        return
    name = dice.choice(sorted(draft.slices))
    record = draft.slices[name]
    if "phone" in record.seats:
        client_records.revoke(draft, name, "phone")
        return
    clients = Clients(gateway=dice.choice(NODES), pool="10.9.0.0/24")
    draft.slices[name] = record.with_spec(record.spec.model_copy(update={"clients": clients}))
    draft.update_slice(name, seats={"phone": ClientRecord(ip="10.9.0.1/24", fingerprint="f" * 96)})


def step_randomly(dice, fabric):
    roll = dice.random()
    if roll < 0.4:
        common_edits = (
            [edit_randomly] * 3 + [put_endpoint_randomly] * 5 + [change_node_randomly, change_client_randomly]
        )
        edit = replace_node_randomly if roll < 0.005 else dice.choice(common_edits)
        try:
            fabric.change(lambda draft: edit(dice, draft))
        except BadInput:
            return
    elif roll < 0.8:
        report_randomly(dice, fabric)
    elif roll < 0.83:
        fabric.change(removal_records.record_progress, AppliedRevisions(fabric.presences))
    elif roll < 0.95:
        fabric.presences.set_checked_revision(fabric.view.state.revision, dice.choice(["", "other"]))
    elif roll < 0.99:
        fabric.clock += dice.choice([2, 2000])
    else:
        fabric.presences.lose_server("other")


@pytest.mark.parametrize("seed", range(8))
def test_the_status_and_its_events_agree_with_a_rebuild(seed):
    dice = random.Random(seed)
    fabric = Fabric()
    states_by_events = {}
    seen_states = set()
    for _ in range(150):
        for _ in range(dice.randint(1, 3)):
            step_randomly(dice, fabric)
            if dice.random() < 0.5:
                fabric.update()
                fabric.assessor.assess_slices(until=0)  # which assesses one slice, and leaves the others stale
        status = fabric.status()
        assert status == fabric.rebuilt_status()

        for event, _ in fabric.assessor.take_events():
            if event.type == "slice.state":
                states_by_events[event.slice] = event.state
            elif event.type == "slice.deleted":
                states_by_events.pop(event.slice, None)
        assert states_by_events == {entry.name: entry.state for entry in status.slices}
        seen_states.update(states_by_events.values())
    assert seen_states == {"up", "pending", "degraded", "down"}


def test_the_quick_check_calls_no_slice_up_that_a_full_assessment_would_not(monkeypatch):
    def check_quickly(reports):
        answers.append(is_plainly_up(reports))
        return answers[-1]

    answers = []
    monkeypatch.setattr(fabric_health, "is_plainly_up", check_quickly)
    for seed in range(4):
        dice = random.Random(seed)
        fabric = Fabric()
        for _ in range(300):
            step_randomly(dice, fabric)
            assessor = Assessor()
            assessor.update(fabric.inputs(fabric.view))
            quick = {name: assessor.is_as_expected(name) for name in fabric.view.state.slices}
            assert quick == {entry.name: entry.is_as_expected for entry in assessor.status().slices}
    assert min(answers.count(True), answers.count(False)) > 100


@pytest.mark.parametrize("count", [1, fabric_health.MAX_NEW_SLICES_ASSESSED_AT_ONCE + 1])
def test_only_many_new_slices_are_left_to_come_up_before_they_are_assessed_unasked(count):
    fabric = up_fabric()
    names = [f"new{number}" for number in range(count)]

    def add_slices(draft):
        for name in names:
            edits.put_slice(draft, name, Slice(endpoints={"e": {"node": "a", "port": name}}), "api", adopt=False)

    def assess_in_the_background():
        fabric.update()
        assert fabric.assessor.assess_slices(until=float("inf"))
        return {event.slice for event, _ in fabric.assessor.take_events() if event.type == "slice.state"}

    fabric.assessor.take_events()
    fabric.change(add_slices)
    fabric.report("b", {}, trouble=LOST)
    at_once = assess_in_the_background()
    fabric.clock += fabric_health.SECONDS_TO_COME_UP + 0.1
    assert at_once == ({"red", *names} if count == 1 else {"red"})
    assert at_once | assess_in_the_background() == {"red", *names}


def up_fabric():
    endpoints = {f"e{number}": {"node": "ab"[number % 2], "port": f"p{number}"} for number in range(40)}
    fabric = Fabric(red={"endpoints": endpoints})
    for node in NODES:
        fabric.report(node, is_up_to_date=True)
    assert fabric.status().healthy
    return fabric


def test_a_new_endpoint_is_the_only_part_of_its_slice_that_is_assessed_and_pending(monkeypatch):
    fabric = up_fabric()
    assessed = []
    real_problem = slice_health._endpoint_problem
    monkeypatch.setattr(
        slice_health, "_endpoint_problem", lambda *args: assessed.append(args[0]) or real_problem(*args)
    )

    fabric.change(edits.put_endpoint, "red", "new", Endpoint(node="a", port="new"), "file:f", adopt=False)
    status = fabric.status()
    assert status.slice("red").state == "pending"
    assert [name for name, entry in status.slice("red").endpoints.items() if entry.state != "up"] == ["new"]
    assert [tunnel.state for tunnel in status.tunnels] == ["up"]

    fabric.report("a", is_up_to_date=True)
    fabric.presences.set_checked_revision(fabric.view.state.revision)
    assert fabric.status().healthy
    assert set(assessed) == {"new"}


def test_a_rekey_becomes_overdue_without_any_report():
    fabric = up_fabric()
    fabric.clock = 1.5 * 3600 + 9
    assert fabric.status().healthy
    fabric.clock += 2
    assert [warning.code for warning in fabric.status().warnings] == ["rekey_overdue"]
