"""The key exchange: two state machines joined in memory, with a simulated clock and seeded random faults."""

import random
from collections import deque
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqslice.common import codec
from pqslice.common.codec import ProtocolError
from pqslice.common.secret import Secret
from pqslice.pqc.kex import key_schedule, limits, messages, timing
from pqslice.pqc.kex.actions import AddInbound, RemoveInbound, Send, SetOutbound
from pqslice.pqc.kex.exchange import KeyExchange
from pqslice.pqc.kex.messages import InstalledSas, Proposal
from pqslice.pqc.kex.tunnel_state import NEVER, KeyingPolicy, TunnelKeying

SLICES = ("red", "blue")
PROPOSAL = Proposal(
    kem="ML-KEM-512", ecdh="X25519", vni=1, initiator_address="a", responder_address="b", encapsulation="udp"
)
REKEY_BYTES = 10**6


def make_policy(rekey=60, demand=0, **proposal_changes):
    return KeyingPolicy(PROPOSAL.model_copy(update=proposal_changes), rekey, REKEY_BYTES, demand)


class OutboundSa(NamedTuple):
    spi: int | None
    key: Secret | None
    epoch: int


class Node:
    """One node: its state machine, its intent, the SAs in its backend, and the messages on their way to it."""

    def __init__(self, name, peer, machine_class):
        self._new_machine = lambda: machine_class(name, peer, random.Random(0))
        self.inbound = {slice_id: {} for slice_id in SLICES}  # the keys, by slice and SPI
        self.outbound = {}  # by slice
        self.policies = dict.fromkeys(SLICES, make_policy())
        self.inbox = deque()
        self.lost_spis = set()
        self.restart()

    def installed_sas(self, slice_id):
        outbound = self.outbound.get(slice_id, OutboundSa(spi=None, key=None, epoch=0))
        return InstalledSas(epoch=outbound.epoch, sending=outbound.spi, receiving=tuple(self.inbound[slice_id]))

    def restart(self):
        """Replaces the state machine and keeps the SAs, as a restart of the controller does."""
        self.machine = self._new_machine()
        self.machine.revision = 1
        for slice_id, policy in self.policies.items():
            self.machine.handle_policy(slice_id, policy, self.installed_sas(slice_id))

    def set_policy(self, slice_id, policy):
        self.policies[slice_id] = policy
        self.machine.handle_policy(slice_id, policy, InstalledSas())

    def lose_sas(self, slice_id):
        """Drops a tunnel's SAs, as a reboot or a deletion does. The peer cannot know, and may still send under them."""
        self.lost_spis |= self.inbound[slice_id].keys()
        self.inbound[slice_id] = {}
        self.outbound.pop(slice_id, None)


class Pair:
    """Two nodes and the channel between them. Checks the exchange's safety rules after every action."""

    def __init__(self, machine_class=KeyExchange):
        self.initiator = Node("a", "b", machine_class)
        self.responder = Node("b", "a", machine_class)
        self.nodes = (self.initiator, self.responder)
        self.now = 0.0
        self.used_keys = set()
        self.failing_action = None  # the next action of this type fails
        self.connect()

    def peer_of(self, node):
        return self.responder if node is self.initiator else self.initiator

    def connect(self):
        """Opens a new channel. The messages in flight on the old one are lost."""
        binding = Secret(str(len(self.used_keys)).encode())
        for node in self.nodes:
            node.inbox.clear()
        for node in self.nodes:
            self.perform(node, node.machine.handle_channel(binding))

    def perform(self, node, actions):
        for index, action in enumerate(actions):
            if self.failing_action is type(action):
                self._fail(node, action.slice, actions[index:])
                return
            self._perform_one(node, action)
            self._check_that_every_packet_can_be_decrypted()

    def _fail(self, node, slice_id, remaining_actions):
        self.failing_action = None
        self.perform(node, [action for action in remaining_actions if action.slice != slice_id])
        self.perform(node, node.machine.handle_failure(slice_id, node.installed_sas(slice_id), "no", self.now))

    def _perform_one(self, node, action):
        match action:
            case Send():
                self.peer_of(node).inbox.append(codec.encode(action.message))
            case AddInbound():
                node.inbound[action.slice][action.spi] = action.key
            case RemoveInbound():
                del node.inbound[action.slice][action.spi]
            case SetOutbound():
                assert action.key.reveal() not in self.used_keys, "a key is installed twice"
                assert action.epoch > node.installed_sas(action.slice).epoch or action.epoch == messages.MAX_COUNT
                self.used_keys.add(action.key.reveal())
                node.outbound[action.slice] = OutboundSa(action.spi, action.key, action.epoch)

    def _check_that_every_packet_can_be_decrypted(self):
        for sender in self.nodes:
            receiver = self.peer_of(sender)
            for slice_id, sa in sender.outbound.items():
                has_key = receiver.inbound[slice_id].get(sa.spi) == sa.key
                assert has_key or sa.spi in receiver.lost_spis, "one node sends on an SA that the other lacks"

    def deliver(self, node):
        """Delivers the next message to `node`, if there is one."""
        if not node.inbox:
            return
        message = messages.decode(node.inbox.popleft())
        if message:
            self.perform(node, node.machine.handle_message(message, self.now))

    def tick(self, seconds):
        """Advances the clock and runs the timers, without delivering messages."""
        self.now += seconds
        for node in self.nodes:
            self.perform(node, node.machine.handle_time(self.now))

    def run(self, seconds):
        """Advances the clock second by second, and delivers all messages."""
        for _ in range(seconds):
            self.tick(1)
            while any(node.inbox for node in self.nodes):
                for node in self.nodes:
                    self.deliver(node)

    def epochs(self):
        return {node.installed_sas(slice_id).epoch for node in self.nodes for slice_id in SLICES}


EVENT_WEIGHTS = {
    "deliver": 60,
    "tick": 16,
    "channel": 3,
    "intent": 6,
    "fail": 2,
    "half open": 1,
    "restart": 1,
    "reboot": 1,
    "damage": 1,
    "delete": 1,
}


def apply_random_event(pair, rng, step):
    node = rng.choice(pair.nodes)
    slice_id = rng.choice(SLICES)
    (event,) = rng.choices(list(EVENT_WEIGHTS), EVENT_WEIGHTS.values())
    match event:
        case "deliver":
            pair.deliver(node)
        case "tick":
            pair.tick(rng.choice([0, 0.3, 3, 15, 70]))
        case "channel":
            pair.connect()
        case "half open":  # only one end knows that the channel is gone
            node.inbox.clear()
            pair.perform(node, node.machine.handle_channel(None))
            pair.tick(rng.choice([0, 3, 70]))
            pair.connect()
        case "reboot":
            for lost_slice in SLICES:
                node.lose_sas(lost_slice)
            node.restart()
            pair.connect()
        case "damage":
            node.lose_sas(slice_id)
            if slice_id in node.policies:
                node.machine.handle_read_back(slice_id, node.installed_sas(slice_id))
        case "delete":
            node.policies.pop(slice_id, None)
            node.machine.handle_removal(slice_id)
            node.lose_sas(slice_id)
        case "restart":
            node.restart()
            pair.connect()
        case "intent":
            node.set_policy(slice_id, make_policy(vni=rng.choice([1, 1, 2]), demand=step))
        case "fail":
            pair.failing_action = rng.choice([AddInbound, SetOutbound, RemoveInbound])


def simulate_faults(seed, machine_class=KeyExchange):
    """Applies random events. Then gives both nodes the same intent, and checks that they converge."""
    rng = random.Random(seed)
    pair = Pair(machine_class)
    for step in range(150):
        apply_random_event(pair, rng, step)

    pair.failing_action = None
    for node in pair.nodes:
        for slice_id in SLICES:
            node.set_policy(slice_id, make_policy(rekey=3600, demand=999))
    pair.run(30)

    for node in pair.nodes:
        for slice_id in SLICES:
            assert not node.machine.tunnels[slice_id].needs_keys, "stuck"
            assert len(node.inbound[slice_id]) == 1, "stuck"
        for slice_id, sa in node.outbound.items():
            assert pair.peer_of(node).inbound[slice_id] == {sa.spi: sa.key}, "stuck"


def test_no_node_ever_sends_on_an_sa_that_the_other_lacks_and_both_converge(pytestconfig):
    for seed in range(200 + 50 * int(pytestconfig.getoption("soak"))):
        simulate_faults(seed)


class RemovesByTimer(KeyExchange):
    """A bug: schedules the removal of the old inbound SAs before the peer has reported that it has switched."""

    def _set_outbound(self, offer, **sa):
        tunnel = self.tunnels[offer.slice]
        newest_spi = list(tunnel.inbound_spis)[-1]
        tunnel.note_peer_outbound_spi(newest_spi, tunnel.exchange.started_at)
        return super()._set_outbound(offer, **sa)


class AnswersBeforeInstalling(KeyExchange):
    """A bug: sends Accept before it adds the inbound SA."""

    def _on_offer(self, *arguments):
        return super()._on_offer(*arguments)[::-1]


class RepeatsItsKey(KeyExchange):
    """A bug: derives the same keys in every exchange on a channel."""

    def _derive_keys(self, shared_secret, preshared_key, offer, accept):
        return key_schedule.derive(Secret(b"constant"), self._channel_binding, "a", "b", offer.slice, [])


class KeepsOldSas(KeyExchange):
    """A bug: schedules the removal of only the two newest inbound SAs."""

    class Tunnel(TunnelKeying):
        def note_peer_outbound_spi(self, spi, now):
            for inbound_spi in list(self.inbound_spis)[-2:]:
                remove_at = min(self.inbound_spis[inbound_spi], now + timing.OLD_SA_LINGER)
                self.inbound_spis[inbound_spi] = NEVER if inbound_spi == spi else remove_at

    def handle_policy(self, slice_id, policy, installed):
        super().handle_policy(slice_id, policy, installed)
        self.tunnels[slice_id] = self.Tunnel(**vars(self.tunnels[slice_id]))


@pytest.mark.parametrize(
    ("machine_class", "symptom"),
    [
        (RemovesByTimer, "the other lacks"),
        (AnswersBeforeInstalling, "the other lacks"),
        (RepeatsItsKey, "installed twice"),
        (KeepsOldSas, "stuck"),
    ],
)
def test_the_fault_simulation_catches_a_seeded_bug(machine_class, symptom):
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(200):
            simulate_faults(seed, machine_class)


def test_a_flood_of_offers_fills_neither_the_backend_nor_the_timer_queue():
    pair = Pair()
    pair.run(2)
    pair.initiator.set_policy("red", make_policy(demand=1))
    pair.tick(0)
    responder = pair.responder
    offer = messages.decode(responder.inbox.pop())
    for number in range(300):
        repeated_offer = offer.model_copy(update={"spi": 1000 + number})
        pair.perform(responder, responder.machine.handle_message(repeated_offer, pair.now))
        pair.perform(responder, responder.machine.handle_time(pair.now))
    assert len(responder.inbound["red"]) == limits.MAX_INBOUND_SAS
    assert len(responder.machine._alarms) < 100


def test_a_tunnel_rekeys_by_time_by_volume_and_once_for_a_demand():
    pair = Pair()
    pair.run(45)
    assert pair.epochs() == {1}
    pair.run(20)
    assert pair.epochs() == {2}

    for slice_id in SLICES:
        spi = pair.responder.installed_sas(slice_id).sending
        pair.responder.machine.handle_volume(slice_id, spi, REKEY_BYTES)
    pair.run(3)
    assert pair.epochs() == {3}

    for node in (pair.responder, pair.initiator):
        for slice_id in SLICES:
            node.set_policy(slice_id, make_policy(demand=5))
        pair.run(3)
        assert pair.epochs() == {4}


@pytest.mark.parametrize("lying_role", ["initiator", "responder"])
@pytest.mark.parametrize("false_demand", [5, 1 << 47])
def test_a_peer_cannot_meet_a_demand_in_advance(lying_role, false_demand):
    pair = Pair()
    liar = getattr(pair, lying_role)
    honest = pair.peer_of(liar)
    pair.run(3)
    liar.set_policy("red", make_policy(demand=false_demand))
    pair.run(int(timing.MAX_DEMAND_LAG) + 3)

    tunnel = honest.machine.tunnels["red"]
    epoch_before = tunnel.epoch
    honest.set_policy("red", make_policy(demand=5))
    assert tunnel.demand_met < 5
    pair.run(3)
    assert tunnel.epoch == epoch_before + 1
    assert tunnel.demand_met == 5


def test_differing_proposals_are_explained_and_the_working_keys_stay():
    pair = Pair()
    pair.run(2)
    pair.initiator.set_policy("red", make_policy(kem="ML-KEM-768"))
    pair.run(20)
    assert pair.epochs() == {1}
    assert "revision 1, refused: it was offered kem ML-KEM-768 where" in pair.initiator.machine.tunnels["red"].problem


def test_keys_are_bound_to_their_channel():
    pair = Pair()
    pair.responder.machine._channel_binding = Secret(b"another")
    pair.run(2)
    assert not pair.used_keys
    assert "confirmation is wrong" in pair.initiator.machine.tunnels["red"].problem


@pytest.mark.parametrize("psk_file", [None, "red.psk"])
def test_every_field_of_the_proposal_is_in_the_transcript(psk_file):
    proposal = PROPOSAL.model_copy(update={"psk_file": psk_file})
    assert proposal.transcript_fields() == list(proposal.model_dump(exclude_none=True).values())


def test_the_number_of_unanswered_offers_is_limited():
    machine = KeyExchange("a", "b")
    for number in range(200):
        machine.handle_policy(f"s{number}", make_policy(), InstalledSas())
    machine.handle_channel(Secret(b"x"))
    machine.handle_message(messages.Hello(tunnels={}), now=0)
    offer_counts = []
    while machine.next_alarm <= 0:
        offer_counts.append(len(machine.handle_time(now=0)))
    assert max(offer_counts) == limits.MAX_OFFERS_AT_ONCE
    assert sum(offer_counts) == limits.MAX_UNANSWERED_OFFERS
    assert machine.next_alarm == timing.EXCHANGE_TIMEOUT


@given(st.integers(1, 8), st.integers(0, 3000), st.binary(min_size=1, max_size=2))
def test_a_damaged_message_is_refused_or_harmless(damaged_step, position, damage):
    pair = Pair()
    try:
        for step in range(12):
            node = pair.nodes[step % 2]
            if step == damaged_step and node.inbox:
                raw = node.inbox[0]
                offset = position % len(raw)
                node.inbox[0] = raw[:offset] + damage + raw[offset + len(damage) :]
            pair.deliver(node)
            pair.tick(0)
    except ProtocolError:
        pair.connect()
    pair.run(30)
    assert 0 not in pair.epochs()


def test_a_responder_sends_no_request_that_would_cross_the_first_offer():
    pair = Pair()
    pair.deliver(pair.responder)  # the initiator's Hello
    pair.tick(1)
    assert [messages.decode(raw).type for raw in pair.initiator.inbox] == ["hello"]


def test_a_responder_does_not_crowd_a_busy_initiator_with_requests():
    pair = Pair()
    pair.deliver(pair.responder)  # the initiator's Hello
    for _ in range(20):
        pair.tick(1)
    waiting = [messages.decode(raw) for raw in pair.initiator.inbox]
    assert sorted(message.slice for message in waiting if isinstance(message, messages.Request)) == sorted(SLICES)
    pair.run(2)
    assert pair.epochs() == {1}
