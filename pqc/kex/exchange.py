"""The key exchange for all tunnels to one peer, as a state machine. No I/O.

This module implements "The key exchange" in docs/protocol.md, and uses that page's step numbers. The node whose name
sorts first is the initiator. Each tunnel has its own state, which is the type of `TunnelKeying.exchange`. None is Idle.

The initiator:

    State           Input            Step  Actions                                    Next state
    --------------  ---------------  ----  -----------------------------------------  ---------------
    Idle            keys are due     1     send Offer                                 AwaitingAccept
    Idle            Request                none, but the keys are now due             Idle
    AwaitingAccept  Accept           3     add inbound, set outbound, send Confirm    AwaitingDone
    AwaitingDone    Done             5     schedule removal of the old inbound SAs    Idle

The responder:

    State           Input            Step  Actions                                    Next state
    --------------  ---------------  ----  -----------------------------------------  ---------------
    Idle            keys are due           send Request, and wait for an answer       Idle
    any             Offer            2     add inbound, send Accept                   AwaitingConfirm
    any             unwanted Offer         send Reject                                Idle
    AwaitingConfirm Confirm          4, 5  set outbound, send Done,                   Idle
                                           schedule removal of the old inbound SAs

Both, in any state:

    Input                                  Actions                                    Next state
    -------------------------------------  -----------------------------------------  ---------------
    bad public key, ciphertext, tag or     send Reject, back off                      Idle
      pre-shared key, or a failed action
    Reject, or the exchange times out      back off                                   Idle
    a new channel                          send Hello                                 Idle
    the channel ends, or the proposal in   none                                       Idle
      the intent changes
    the backend has lost or gained an SA   none, but the keys are now due             Idle
    Hello                                  none, but the keys are due if the two      unchanged
                                             nodes' SAs do not match
    an old inbound SA has lingered enough  remove inbound                             unchanged

An Offer is unwanted if its proposal differs from the responder's, or if the tunnel has too many SAs. Accept, Confirm,
Done and Reject name their exchange by the Offer's SPI. If that is not the current exchange, Confirm is answered with
Reject, and the others are ignored. A message that only the receiver's role may send raises `ProtocolError`, which ends
the channel. No failure removes an SA that works.

The protocol's constants are in `messages` and `key_schedule`. This implementation's own choices are in `timing`
(when keys are due, timeouts and delays) and `limits`.
"""

import hmac
import random
import secrets
from collections.abc import Callable
from typing import cast

from pqslice.common.codec import ProtocolError
from pqslice.common.errors import printable
from pqslice.common.secret import Secret
from pqslice.pqc.kex import key_schedule, limits, psk, timing
from pqslice.pqc.kex.actions import Action, AddInbound, Completed, RemoveInbound, Send, SetOutbound
from pqslice.pqc.kex.alarms import AlarmQueue
from pqslice.pqc.kex.messages import (
    MAX_REASON_LENGTH,
    SPI_RANGE,
    Accept,
    Confirm,
    Done,
    Hello,
    InstalledSas,
    Message,
    Offer,
    Ping,
    Proposal,
    Reject,
    Request,
    TunnelMessage,
)
from pqslice.pqc.kex.psk import BadPsk
from pqslice.pqc.kex.tunnel_state import (
    IMMEDIATELY,
    NEVER,
    AwaitingAccept,
    AwaitingConfirm,
    AwaitingDone,
    KeyingPolicy,
    TunnelKeying,
)
from pqslice.pqc.primitives import hybrid
from pqslice.pqc.primitives.hybrid import BadShare, Shares
from pqslice.pqc.primitives.suite import Ecdh, Kem

_MAX_SHOWN_REASON_LENGTH = 300  # of a peer's Reject, in status reports


class KeyExchange:
    """Keeps all tunnels to one peer supplied with keys.

    Each `handle_` method takes one input, and some return actions. The caller must carry the actions out in order
    before it gives the next input about the same slice. That way, a message that describes this node's SAs is true
    when it is sent. The caller must also call `handle_time` at `next_alarm`.
    """

    def __init__(
        self,
        name: str,
        peer: str,
        rng: random.Random | None = None,
        read_psk: Callable[[str], Secret] = psk.read_nothing,
    ) -> None:
        """`name` is this node's name. `rng` is used only for the rekey jitter, never for keys or SPIs.

        `read_psk` is called for each exchange, so that a changed pre-shared key takes effect at the next rekey.
        """
        self.tunnels: dict[str, TunnelKeying] = {}  # by slice id
        self.is_initiator = name < peer
        self.revision = 0  # the revision of this node's intent, which Reject carries for the peer's error message
        self._name = name
        self._peer = peer
        self._rng = rng or random.Random()
        self._read_psk = read_psk
        self._channel_binding: Secret | None = None  # None while there is no channel
        self._has_received_hello = False
        self._alarms = AlarmQueue[str]()
        # Only the initiator uses these two. Both hold slice ids, and the queue is a dict used as an ordered set.
        self._unanswered_offers: set[str] = set()
        self._offer_queue: dict[str, None] = {}

    # Inputs from this node

    def handle_policy(self, slice_id: str, policy: KeyingPolicy, installed: InstalledSas) -> None:
        """Adds a tunnel, or changes its policy.

        `installed` is what the backend already holds, and matters only for a new tunnel. The state machine adopts
        those SAs, and replaces them with a rekey.
        """
        tunnel = self.tunnels.get(slice_id)
        if tunnel is None:
            self.tunnels[slice_id] = TunnelKeying(policy)
            self.handle_read_back(slice_id, installed)
        elif tunnel.policy != policy:
            if tunnel.policy.proposal != policy.proposal:
                self._end_exchange(slice_id)
            tunnel.policy = policy
            tunnel.retry_at = IMMEDIATELY
            tunnel.update_demand_met()
            self._alarms.schedule(slice_id, IMMEDIATELY)

    def handle_removal(self, slice_id: str) -> None:
        """Forgets a tunnel. The caller removes the tunnel's SAs."""
        self._unanswered_offers.discard(slice_id)
        self._offer_queue.pop(slice_id, None)
        self._alarms.remove(slice_id)
        self.tunnels.pop(slice_id, None)

    def handle_read_back(self, slice_id: str, installed: InstalledSas) -> None:
        """Adopts the SAs that the backend really holds, when they differ from the expected ones, and rekeys."""
        tunnel = self.tunnels[slice_id]
        tunnel.epoch = max(tunnel.epoch, installed.epoch)
        tunnel.outbound_spi = installed.sending
        tunnel.inbound_spis = dict.fromkeys(installed.receiving, NEVER)
        tunnel.agreed_proposal = None
        self._end_exchange(slice_id)

    def handle_failure(self, slice_id: str, installed: InstalledSas, reason: str, now: float) -> list[Action]:
        """Recovers from an action that failed. The caller must have skipped the tunnel's later actions."""
        self.handle_read_back(slice_id, installed)
        self._fail_exchange(slice_id, reason, now)
        if self._channel_binding is None:
            return []
        return [self._send_reject(slice_id, reason, offer_spi=None)]

    def handle_volume(self, slice_id: str, spi: int, sent_bytes: int) -> None:
        """Takes the byte counter of an outbound SA, and rekeys if the SA has carried `rekey_bytes`."""
        tunnel = self.tunnels[slice_id]
        if spi == tunnel.outbound_spi and sent_bytes >= tunnel.policy.rekey_bytes and tunnel.agreed_proposal:
            tunnel.agreed_proposal = None
            self._alarms.schedule(slice_id, IMMEDIATELY)

    def handle_channel(self, binding: Secret | None) -> list[Action]:
        """Switches to a new channel, given by its binding secret. None means that the channel has ended.

        In both cases unfinished exchanges are abandoned, and the SAs stay.
        """
        self._channel_binding = binding
        self._has_received_hello = False
        self._offer_queue.clear()
        for slice_id, tunnel in self.tunnels.items():
            self._end_exchange(slice_id)
            tunnel.reset_backoff()
        if binding is None:
            return []
        installed = {slice_id: tunnel.installed_sas() for slice_id, tunnel in self.tunnels.items()}
        return [Send(slice=None, message=Hello(tunnels=installed))]

    # Timers

    @property
    def next_alarm(self) -> float:
        """The time at which the caller must next call `handle_time`."""
        if self._can_start_queued_exchange():
            return IMMEDIATELY
        return self._alarms.earliest

    def handle_time(self, now: float) -> list[Action]:
        """Runs the timers that are due, and starts as many queued exchanges as the limits allow."""
        actions: list[Action] = []
        while (slice_id := self._alarms.pop_due(now)) is not None:
            actions += self._on_alarm(slice_id, self.tunnels[slice_id], now)
        for _ in range(limits.MAX_OFFERS_AT_ONCE):
            if not self._can_start_queued_exchange():
                break
            slice_id = next(iter(self._offer_queue))
            del self._offer_queue[slice_id]
            actions.append(self._start_exchange(slice_id, self.tunnels[slice_id], now))
        return actions

    def _can_start_queued_exchange(self) -> bool:
        return bool(self._offer_queue) and len(self._unanswered_offers) < limits.MAX_UNANSWERED_OFFERS

    def _on_alarm(self, slice_id: str, tunnel: TunnelKeying, now: float) -> list[Action]:
        """Does everything that is due for one tunnel, and sets the tunnel's next alarm."""
        actions: list[Action] = [RemoveInbound(slice_id, spi) for spi in tunnel.pop_expired_inbound_spis(now)]

        if tunnel.exchange and now >= tunnel.exchange.started_at + timing.EXCHANGE_TIMEOUT:
            self._fail_exchange(slice_id, f"{self._peer} did not finish the key exchange", now)

        forget_demand_at = tunnel.keyed_at + timing.MAX_DEMAND_LAG
        if now >= forget_demand_at:
            tunnel.demand_offered = 0
        elif tunnel.demand_offered > tunnel.demand_met:
            self._alarms.schedule(slice_id, forget_demand_at)

        deadline = self._next_deadline(tunnel)
        if deadline <= now:  # the keys are due
            if self.is_initiator:
                self._offer_queue[slice_id] = None
                deadline = NEVER
            else:
                actions.append(Send(slice_id, Request(slice=slice_id, demand=tunnel.policy.demand)))
                tunnel.retry_at = now + timing.REQUEST_REPEAT_DELAY
                deadline = tunnel.retry_at

        removal_times = tunnel.inbound_spis.values()
        self._alarms.schedule(slice_id, min([deadline, *removal_times]))
        return actions

    def _next_deadline(self, tunnel: TunnelKeying) -> float:
        """Returns when the tunnel's exchange times out, or for an idle tunnel, when its next exchange is due."""
        if not self._has_received_hello:
            return NEVER
        if tunnel.exchange:
            return tunnel.exchange.started_at + timing.EXCHANGE_TIMEOUT
        return tunnel.next_exchange_due_at()

    # Messages from the peer

    def handle_message(self, message: Message, now: float) -> list[Action]:
        """Takes one message from the peer. Raises `ProtocolError` if the caller must close the channel."""
        is_first_message = not self._has_received_hello
        if isinstance(message, Hello) != is_first_message:
            raise ProtocolError("the peer did not open with exactly one Hello")
        if isinstance(message, Ping):
            return []
        if isinstance(message, Hello):
            self._on_hello(message, now)
            return []
        self._check_sender_role(message)

        offer_spi = _offer_spi_of(message)
        tunnel = self.tunnels.get(message.slice)
        if tunnel is None:
            if isinstance(message, Reject):
                return []  # two nodes must not reject each other's Rejects for ever
            return [self._send_reject(message.slice, "the tunnel is not in its intent", offer_spi)]

        self._alarms.schedule(message.slice, IMMEDIATELY)  # any message may change the tunnel's deadlines
        try:
            return self._dispatch(message, tunnel, now)
        except BadShare as error:
            self._fail_exchange(message.slice, f"from {self._peer}, {error}", now)
            return [self._send_reject(message.slice, str(error), offer_spi)]
        except BadPsk as error:
            return [self._fail_for_bad_psk(message.slice, error, now, offer_spi)]

    def _check_sender_role(self, message: TunnelMessage) -> None:
        if isinstance(message, Reject):
            return  # both roles send it
        is_initiators_message = isinstance(message, Offer | Confirm)
        if is_initiators_message == self.is_initiator:
            raise ProtocolError(f"the peer sent {message.type}, which only this node may send")

    def _dispatch(self, message: TunnelMessage, tunnel: TunnelKeying, now: float) -> list[Action]:
        match message:
            case Request():
                return self._on_request(message, tunnel)
            case Offer():
                return self._on_offer(message, tunnel, now)
            case Accept():
                return self._on_accept(message, tunnel, now)
            case Confirm():
                return self._on_confirm(message, tunnel, now)
            case Done():
                return self._on_done(message, tunnel, now)
            case Reject():
                return self._on_reject(message, tunnel, now)

    def _on_hello(self, hello: Hello, now: float) -> None:
        """Compares the peer's SAs with this node's, and marks each tunnel for a rekey if they do not match."""
        self._has_received_hello = True
        for slice_id, tunnel in self.tunnels.items():
            peer_sas = hello.tunnels.get(slice_id)
            if peer_sas is None:
                tunnel.agreed_proposal = None
            else:
                tunnel.note_peer_outbound_spi(peer_sas.sending, now)
                can_receive = peer_sas.sending in tunnel.inbound_spis
                peer_can_receive = tunnel.outbound_spi in peer_sas.receiving
                if not (can_receive and peer_can_receive):
                    tunnel.agreed_proposal = None
                if peer_sas.sending is None and not self.is_initiator:
                    # The initiator knows that it has no keys, so a Request would only cross its Offer.
                    tunnel.retry_at = now + timing.FIRST_OFFER_PATIENCE
            self._alarms.schedule(slice_id, IMMEDIATELY)

    def _on_request(self, request: Request, tunnel: TunnelKeying) -> list[Action]:
        """On the initiator: makes the keys due now, because the responder asks for an exchange."""
        tunnel.demand_requested = request.demand
        # If an exchange is in progress, the Request crossed its Offer, and that Offer is the answer.
        if tunnel.exchange is None:
            tunnel.agreed_proposal = None
            tunnel.retry_at = IMMEDIATELY
        return []

    def _start_exchange(self, slice_id: str, tunnel: TunnelKeying, now: float) -> Send:
        """Step 1: Offer. The initiator generates ephemeral keys, and picks an inbound SPI."""
        proposal = tunnel.policy.proposal
        try:
            preshared_key = self._psk_for(proposal)
        except BadPsk as error:
            return self._fail_for_bad_psk(slice_id, error, now, offer_spi=None)
        private_keys = hybrid.Initiator(cast(Kem, proposal.kem), cast(Ecdh, proposal.ecdh))
        offer = Offer(
            slice=slice_id,
            spi=_new_spi(),
            epoch=tunnel.next_epoch,
            terms=proposal,
            kem_key=private_keys.shares.kem,
            ecdh_key=private_keys.shares.ecdh,
            sending=tunnel.outbound_spi,
            demand=max(tunnel.policy.demand, tunnel.demand_requested),
        )
        tunnel.exchange = AwaitingAccept(
            offer=offer, started_at=now, own_demand=tunnel.policy.demand, private_keys=private_keys, psk=preshared_key
        )
        self._unanswered_offers.add(slice_id)
        self._alarms.schedule(slice_id, now + timing.EXCHANGE_TIMEOUT)
        return Send(slice_id, offer)

    def _on_offer(self, offer: Offer, tunnel: TunnelKeying, now: float) -> list[Action]:
        """Step 2: Accept. The responder checks the proposal, derives the keys, and adds the inbound SA."""
        proposal = tunnel.policy.proposal
        self._end_exchange(offer.slice)
        tunnel.note_peer_outbound_spi(offer.sending, now)

        difference = proposal.describe_difference(offer.terms)
        if difference:
            tunnel.problem = f"{self._peer} offers {difference}"
            return [self._send_reject(offer.slice, f"it was offered {difference}", offer.spi)]
        if len(tunnel.inbound_spis) >= limits.MAX_INBOUND_SAS:
            return [self._send_reject(offer.slice, "it is asked to rekey too often", offer.spi)]

        preshared_key = self._psk_for(proposal)
        peer_shares = Shares(kem=offer.kem_key, ecdh=offer.ecdh_key)
        own_shares, shared_secret = hybrid.respond(cast(Kem, proposal.kem), cast(Ecdh, proposal.ecdh), peer_shares)
        accept = Accept(
            slice=offer.slice,
            offer=offer.spi,
            spi=_new_spi(),
            epoch=max(offer.epoch, tunnel.next_epoch),
            ciphertext=own_shares.kem,
            ecdh_key=own_shares.ecdh,
            sending=tunnel.outbound_spi,
            tag=b"",  # filled in below, because the tag is derived from the other fields
        )
        keys = self._derive_keys(shared_secret, preshared_key, offer, accept)
        accept = accept.model_copy(update={"tag": keys.responder.tag})

        tunnel.exchange = AwaitingConfirm(
            offer=offer,
            started_at=now,
            own_demand=tunnel.policy.demand,
            inbound_spi=accept.spi,
            epoch=accept.epoch,
            keys=keys,
        )
        return [
            self._add_inbound(offer.slice, spi=accept.spi, key=keys.initiator.key, epoch=accept.epoch),
            Send(offer.slice, accept),
        ]

    def _on_accept(self, accept: Accept, tunnel: TunnelKeying, now: float) -> list[Action]:
        """Step 3: Confirm. The initiator derives the keys, checks the tag, and installs both SAs."""
        exchange = tunnel.exchange
        if not isinstance(exchange, AwaitingAccept) or accept.offer != exchange.offer.spi:
            return []
        offer = exchange.offer
        if accept.epoch < offer.epoch:
            raise ProtocolError("the peer's Accept has a lower epoch than the Offer")

        shared_secret = exchange.private_keys.finish(Shares(kem=accept.ciphertext, ecdh=accept.ecdh_key))
        keys = self._derive_keys(shared_secret, exchange.psk, offer, accept)
        _check_tag(accept.tag, keys.responder.tag, offer.terms)

        tunnel.exchange = AwaitingDone(offer=offer, started_at=exchange.started_at, own_demand=exchange.own_demand)
        self._unanswered_offers.discard(accept.slice)
        tunnel.note_peer_outbound_spi(accept.sending, now)
        return [
            self._add_inbound(accept.slice, spi=offer.spi, key=keys.responder.key, epoch=accept.epoch),
            self._set_outbound(offer, spi=accept.spi, key=keys.initiator.key, epoch=accept.epoch),
            Send(accept.slice, Confirm(slice=accept.slice, offer=accept.offer, tag=keys.initiator.tag)),
        ]

    def _on_confirm(self, confirm: Confirm, tunnel: TunnelKeying, now: float) -> list[Action]:
        """Step 4: Done. The responder checks the tag, switches the outbound SA, and goes on to step 5."""
        exchange = tunnel.exchange
        if not isinstance(exchange, AwaitingConfirm) or confirm.offer != exchange.offer.spi:
            return [self._send_reject(confirm.slice, "it has abandoned this exchange", confirm.offer)]
        offer = exchange.offer
        _check_tag(confirm.tag, exchange.keys.initiator.tag, offer.terms)
        return [
            self._set_outbound(offer, spi=offer.spi, key=exchange.keys.responder.key, epoch=exchange.epoch),
            Send(confirm.slice, Done(slice=confirm.slice, offer=confirm.offer)),
            self._complete_exchange(tunnel, exchange, now, inbound_spi=exchange.inbound_spi),
        ]

    def _on_done(self, done: Done, tunnel: TunnelKeying, now: float) -> list[Action]:
        """The initiator goes on to step 5, because the responder now sends under the new key."""
        exchange = tunnel.exchange
        if not isinstance(exchange, AwaitingDone) or done.offer != exchange.offer.spi:
            return []
        return [self._complete_exchange(tunnel, exchange, now, inbound_spi=exchange.offer.spi)]

    def _on_reject(self, reject: Reject, tunnel: TunnelKeying, now: float) -> list[Action]:
        """Fails the current exchange, if the Reject names that exchange or names none."""
        names_current_exchange = tunnel.exchange is not None and reject.offer == tunnel.exchange.offer.spi
        if reject.offer is None or names_current_exchange:
            reason = printable(reject.reason, _MAX_SHOWN_REASON_LENGTH)
            self._fail_exchange(reject.slice, f"{self._peer}, at revision {reject.revision}, refused: {reason}", now)
        return []

    # Keys and SAs

    def _psk_for(self, proposal: Proposal) -> Secret | None:
        return self._read_psk(proposal.psk_file) if proposal.psk_file else None

    def _derive_keys(
        self, shared_secret: Secret, preshared_key: Secret | None, offer: Offer, accept: Accept
    ) -> key_schedule.Keys:
        assert self._channel_binding, "messages arrive only on a channel"
        initiator, responder = sorted([self._name, self._peer])
        return key_schedule.derive(
            shared_secret=shared_secret,
            channel_binding=self._channel_binding,
            initiator=initiator,
            responder=responder,
            slice_id=offer.slice,
            transcript_fields=offer.transcript_fields() + accept.transcript_fields(),
            psk=preshared_key,
        )

    def _add_inbound(self, slice_id: str, *, spi: int, key: Secret, epoch: int) -> AddInbound:
        """Records a new inbound SA, and returns the action that installs it."""
        self.tunnels[slice_id].inbound_spis[spi] = NEVER
        return AddInbound(slice=slice_id, spi=spi, key=key, epoch=epoch)

    def _set_outbound(self, offer: Offer, *, spi: int, key: Secret, epoch: int) -> SetOutbound:
        """Records a new outbound SA, and returns the action that installs it."""
        tunnel = self.tunnels[offer.slice]
        tunnel.outbound_spi = spi
        tunnel.epoch = epoch
        # Until the exchange completes, the two directions may use keys of different exchanges.
        tunnel.agreed_proposal = None
        return SetOutbound(slice=offer.slice, spi=spi, key=key, epoch=epoch, proposal=offer.terms)

    # The ways in which an exchange ends

    def _complete_exchange(
        self, tunnel: TunnelKeying, exchange: AwaitingConfirm | AwaitingDone, now: float, *, inbound_spi: int
    ) -> Completed:
        """Step 5: Retire. Each node schedules the removal of the old inbound SAs, and the next periodic rekey."""
        offer = exchange.offer
        tunnel.note_peer_outbound_spi(inbound_spi, now)
        self._end_exchange(offer.slice)
        tunnel.agreed_proposal = offer.terms
        tunnel.last_proposal = offer.terms
        tunnel.problem = ""
        tunnel.reset_backoff()

        tunnel.demand_met = exchange.own_demand
        tunnel.demand_offered = offer.demand
        tunnel.update_demand_met()

        tunnel.keyed_at = now
        tunnel.rekey_factor = timing.draw_rekey_factor(self._rng, is_initiator=self.is_initiator)
        return Completed(offer.slice, seconds=now - exchange.started_at)

    def _end_exchange(self, slice_id: str) -> None:
        """Returns the tunnel to Idle, whether or not its exchange has finished.

        An inbound SA that the exchange has added stays, because the peer may already be using it.
        """
        self.tunnels[slice_id].exchange = None
        self._unanswered_offers.discard(slice_id)
        self._alarms.schedule(slice_id, IMMEDIATELY)

    def _fail_exchange(self, slice_id: str, problem: str, now: float) -> None:
        self._end_exchange(slice_id)
        tunnel = self.tunnels[slice_id]
        tunnel.problem = problem
        tunnel.back_off(now)

    def _fail_for_bad_psk(self, slice_id: str, error: BadPsk, now: float, offer_spi: int | None) -> Send:
        self._fail_exchange(slice_id, f"on {self._name}, {error}", now)
        return self._send_reject(slice_id, str(error), offer_spi)

    def _send_reject(self, slice_id: str, reason: str, offer_spi: int | None) -> Send:
        """The peer shows the reason after "NODE refused:", so "it" in a reason means this node."""
        reject = Reject(slice=slice_id, offer=offer_spi, reason=reason[:MAX_REASON_LENGTH], revision=self.revision)
        return Send(slice_id, reject)


def _offer_spi_of(message: TunnelMessage) -> int | None:
    """Returns the Offer's SPI, which identifies the exchange that a message belongs to."""
    if isinstance(message, Offer):
        return message.spi
    if isinstance(message, Request):
        return None
    return message.offer


def _new_spi() -> int:
    """Draws a random inbound SPI. If the SPI is in use, the backend refuses it and the next exchange draws again."""
    return SPI_RANGE.start + secrets.randbelow(len(SPI_RANGE))


def _check_tag(received: bytes, expected: bytes, proposal: Proposal) -> None:
    """Raises `BadShare` unless the confirmation tag proves that the peer has derived the same keys."""
    if hmac.compare_digest(received, expected):
        return
    reason = "the key confirmation is wrong"
    if proposal.psk_file:
        reason += f", so the pre-shared key {proposal.psk_file} differs between the nodes; copy one over the other"
    raise BadShare(reason)
