"""Connects the key exchange, which does no I/O, to the backend and to the peers' channels.

The key exchange (`pqc.kex.exchange`) is a state machine with one instance for each peer. The key manager gives it
its inputs: the desired tunnels, the peer's messages, the time, and what the backend really holds. The state machine
answers with actions, such as "install this SA" or "send this message", and the key manager carries them out.
"""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from pqslice.common import codec
from pqslice.common.incremental import changed_keys
from pqslice.common.notifications import ChangeNotifier, Trigger
from pqslice.common.secret import Secret
from pqslice.controller.keying import exchange_log
from pqslice.controller.keying.backend_cache import BackendCache
from pqslice.controller.keying.batches import run_in_batches, try_in_batches
from pqslice.controller.keying.exchange_log import LogFields, format_spi
from pqslice.controller.keying.key_status import BackendReading, ExchangeStatus, KeyStatus, suite_of
from pqslice.controller.keying.pending_keys import PendingKeys
from pqslice.controller.keying.tunnel_spec import DesiredTunnel, OutboundKey, TunnelId, key_for_flow_timeout
from pqslice.controller.protocol.crypto_report import Handshake, Suite
from pqslice.controller.runtime.crypto_inventory import describe_handshake
from pqslice.dpu.backend import Backend, BackendError, TunnelRoute
from pqslice.pqc.kex import messages, psk
from pqslice.pqc.kex.actions import Action, AddInbound, Completed, RemoveInbound, SaChange, Send, SetOutbound
from pqslice.pqc.kex.alarms import AlarmQueue
from pqslice.pqc.kex.exchange import KeyExchange
from pqslice.pqc.kex.tunnel_state import TunnelKeying
from pqslice.pqc.transport.channel import Channel

log = logging.getLogger(__name__)

MAX_SECONDS_FOR_EXPECTED_TUNNELS = 3.0  # well below the time after which the peer gives an exchange up
_SA_CHANGE_MESSAGES = {
    AddInbound: "inbound SA installed",
    SetOutbound: "outbound SA installed",
    RemoveInbound: "inbound SA removed",
}


@dataclass
class _KeyHistory:
    """What is remembered of a tunnel's exchanges for as long as the tunnel is desired, even if its SAs are lost."""

    rekeys: int = 0
    exchange_seconds: float | None = None  # how long the last exchange took
    # These three are of the last outbound SA that this process installed.
    epoch: int = 0
    spi: int | None = None
    suite: Suite | None = None


class KeyManager:
    """Keeps the desired tunnels in the backend, and keeps them supplied with fresh keys.

    `_lock` is held from each input to a `KeyExchange` until all of the resulting actions are done, and during each
    read of the backend. So whoever holds the lock sees the state machines and the backend in agreement.
    """

    def __init__(
        self,
        name: str,
        backend: Backend,
        on_change: Callable[[], None],
        read_psk: Callable[[str], Secret] = psk.read_nothing,
    ) -> None:
        """`name` is this end's name. `on_change` is called when a tunnel's flows should follow its keys."""
        self._name = name
        self._backend = backend
        self._on_change = on_change
        self._read_psk = read_psk
        self._lock = asyncio.Lock()
        self._reschedule_timers = Trigger()
        self._cache = BackendCache(backend)
        self._pending = PendingKeys()
        self._is_expecting_tunnels = False
        self._expectation_changed = ChangeNotifier()
        self._exchanges: dict[str, KeyExchange] = {}  # by peer
        self._channels: dict[str, Channel] = {}  # by peer
        self._alarms = AlarmQueue[str]()  # when each peer's state machine next needs the time
        self._handshakes: dict[str, Handshake] = {}  # of each of `_channels`
        # The arguments of the last call to `establish`.
        self._desired: Mapping[TunnelId, DesiredTunnel] = {}
        self._revision = 0
        # The tunnels that are in the backend and that a `KeyExchange` knows about.
        self._active: dict[TunnelId, DesiredTunnel] = {}
        # The tunnels that `establish` must set up again. None unless there has been an audit since its last call.
        self._to_repair: set[TunnelId] | None = None
        self._is_backend_matched = False  # whether `establish` has dealt with all that the last read found
        self._history: dict[TunnelId, _KeyHistory] = defaultdict(_KeyHistory)
        self._changed_slices: set[str] = set()
        self.refused_tunnels: dict[TunnelId, str] = {}  # why the backend would not set each of them up

    # Reading the state

    @property
    def outbound_keys(self) -> Mapping[int, OutboundKey]:
        """The outbound SA of each tunnel that has one, by tag. Exchanges change this mapping in place."""
        return self._cache.outbound_keys

    def copy_outbound_keys(self) -> Mapping[int, OutboundKey]:
        """Returns a copy of `outbound_keys` that is cheap to compare with the previous copy."""
        return self._cache.copy_outbound_keys()

    @property
    def last_reading(self) -> BackendReading:
        return BackendReading(self._cache.state, self._cache.sa_count, self._cache.read_at)

    @property
    def active_count(self) -> int:
        """How many tunnels are set up in the backend."""
        return len(self._active)

    @property
    def backlog(self) -> int:
        """How many tunnels are about to get keys that the intent has called for."""
        return self._pending.backlog

    def keying_state_of(self, tunnel_id: TunnelId) -> TunnelKeying | None:
        """Returns the key exchange's state for a tunnel, or None if the tunnel is not set up."""
        exchange = self._exchanges.get(tunnel_id.peer)
        return exchange.tunnels.get(tunnel_id.slice) if exchange else None

    def status_of(self, tunnel_id: TunnelId, tag: int) -> KeyStatus:
        """Returns a copy of everything that is known about a tunnel's keys, for status reports."""
        keying = self.keying_state_of(tunnel_id)
        history = self._history.get(tunnel_id) or _KeyHistory()
        outbound = self._cache.outbound_keys.get(tag)
        return KeyStatus(
            outbound=outbound,
            suite=history.suite if outbound and outbound.spi == history.spi else None,
            in_backend=self._cache.state.tunnels.get(tag),
            exchange=ExchangeStatus.of(keying) if keying else None,
            problem=self.refused_tunnels.get(tunnel_id) or (keying.problem if keying else ""),
            epoch=keying.epoch if keying else history.epoch,
            rekeys=history.rekeys,
            exchange_seconds=history.exchange_seconds,
        )

    def take_changed_slices(self) -> set[str]:
        """Returns the ids of the slices whose exchanges have made progress or failed since the last call.

        The state machines change in place, so a caller cannot find these slices by comparing two copies.
        """
        changed = self._changed_slices
        self._changed_slices = set()
        return changed

    async def wait_for_new_keys(self, timeout: float) -> bool:
        """Waits for the exchanges that `establish` has just made necessary. Returns whether there were any."""
        return await self._pending.wait(self._channels, timeout)

    # Keeping the backend's tunnels as desired

    async def audit(self) -> int:
        """Reads the backend, and returns how many tunnels have drifted.

        A tunnel that has lost SAs is rekeyed. The next `establish` restores lost tunnels and removes unknown ones.
        """
        async with self._lock:
            drifted = await self._read_backend()
            self._to_repair = set(self.refused_tunnels)
            for tunnel_id, desired in list(self._active.items()):
                installed = self._cache.state.tunnels.get(desired.config.tag)
                if installed is None or installed.route != desired.config.route:
                    log.debug("drift: the backend has lost a tunnel", extra=self._log_fields(tunnel_id))
                    self._deactivate(tunnel_id)
                    self._to_repair.add(tunnel_id)
                    drifted += 1
                    continue
                keying = self._keying(tunnel_id)
                outbound_spi = installed.outbound.spi if installed.outbound else None
                inbound_spis = {sa.spi for sa in installed.inbound}
                if outbound_spi != keying.outbound_spi or inbound_spis != keying.inbound_spis.keys():
                    log.debug("drift: the backend holds other SAs than expected", extra=self._log_fields(tunnel_id))
                    sas = self._cache.installed_sas(desired.config.tag)
                    self._exchanges[tunnel_id.peer].handle_read_back(tunnel_id.slice, sas)
                    drifted += 1
                elif installed.outbound:
                    self._check_byte_limit(tunnel_id, installed.outbound.spi, installed.outbound.bytes)
            for peer in list(self._exchanges):
                self._schedule(peer)
        return drifted

    async def _read_backend(self) -> int:
        self._is_backend_matched = False
        return await self._cache.refresh()

    def _check_byte_limit(self, tunnel_id: TunnelId, spi: int, sent_bytes: int) -> None:
        keying = self._keying(tunnel_id)
        is_watching = log.isEnabledFor(logging.DEBUG) and not keying.needs_keys
        self._exchanges[tunnel_id.peer].handle_volume(tunnel_id.slice, spi, sent_bytes)
        if is_watching and keying.needs_keys:
            fields = self._log_fields(tunnel_id) | {"spi": format_spi(spi), "bytes": sent_bytes}
            log.debug("the outbound SA has reached `rekey_bytes`", extra=fields)

    def disown_foreign_keys(self, desired: Mapping[TunnelId, DesiredTunnel]) -> None:
        """Makes sure that no new tunnel adopts another tunnel's keys, which the last audit found under its tag.

        That could happen after someone restores the node's saved tags from an old copy.
        """
        if self._to_repair is None or not self._cache.is_loaded:
            return
        for tunnel_id in desired.keys() - self._active.keys():
            self._cache.disown_if_foreign(desired[tunnel_id].config)

    def would_only_add(self, desired: Mapping[TunnelId, DesiredTunnel]) -> bool:
        """Whether `establish` would add tunnels, and would neither change, repair nor remove any that has flows."""
        if self._to_repair or not self._cache.is_loaded:
            return False
        changed = changed_keys(self._desired, desired)
        return bool(changed) and not any(tunnel_id in self._desired for tunnel_id in changed)

    def would_reuse_addresses(self, desired: Mapping[TunnelId, DesiredTunnel]) -> bool:
        """Whether `establish` would give a new tunnel the addresses that another tunnel has, or had a moment ago."""
        if desired is self._desired:
            return False
        return self._cache.would_reuse_route(self._routes_to_check(desired))

    def _routes_to_check(self, desired: Mapping[TunnelId, DesiredTunnel]) -> dict[int, TunnelRoute | None]:
        """Returns the desired route, or None, for each tag under which the backend may hold something else.

        After a read of the backend those are all tags. Otherwise they are the tags of the tunnels that have changed.
        """
        if self._is_backend_matched:
            changed = changed_keys(self._desired, desired)
            old_tags = [self._desired[tunnel_id].config.tag for tunnel_id in changed if tunnel_id in self._desired]
            new_tunnels = [desired[tunnel_id] for tunnel_id in changed if tunnel_id in desired]
        else:
            old_tags = list(self._cache.tags)
            new_tunnels = list(desired.values())
        routes: dict[int, TunnelRoute | None] = dict.fromkeys(old_tags)
        routes.update({tunnel.config.tag: tunnel.config.route for tunnel in new_tunnels})
        return routes

    @contextlib.contextmanager
    def expecting_tunnels(self) -> Iterator[None]:
        """Wraps the work that leads up to `establish`. Meanwhile a peer's message about an unknown tunnel waits.

        Both ends learn of a new tunnel at about the same time. Otherwise the quicker end's offer would be rejected.
        """
        self._is_expecting_tunnels = True
        try:
            yield
        finally:
            self._is_expecting_tunnels = False
            self._expectation_changed.notify()

    async def suspend(self) -> None:
        """Stops all keying, because the backend cannot be used. A later `establish` adopts its tunnels again."""
        async with self._lock:
            self._forget_all_tunnels()

    async def establish(self, desired: Mapping[TunnelId, DesiredTunnel], revision: int) -> None:
        """Makes the backend hold exactly these tunnels. The caller has already removed the flows into all others.

        `revision` is that of the intent. A peer whose offer is rejected shows it in its error message.
        """
        async with self._lock:
            if desired is self._desired and self._to_repair is None and self._cache.is_loaded:
                return
            if not self._cache.is_loaded:
                await self._read_backend()
            routes = self._routes_to_check(desired)
            self._is_backend_matched = False
            changed = {*changed_keys(self._desired, desired), *(self._to_repair or ())}
            self._desired = desired
            self._revision = revision
            self._to_repair = None

            for tunnel_id in changed:
                self._retire_if_replaced(tunnel_id)
            await self._cache.remove_stale_tunnels(routes)
            await run_in_batches([tunnel_id for tunnel_id in changed if tunnel_id in desired], self._set_up)
            self._is_backend_matched = True

            for peer in {tunnel_id.peer for tunnel_id in changed}:
                self._schedule(peer)
            self._changed_slices.update(tunnel_id.slice for tunnel_id in changed)
        self._expectation_changed.notify()

    def _retire_if_replaced(self, tunnel_id: TunnelId) -> None:
        """Stops keying a tunnel that is no longer desired, or that is desired under another tag."""
        self.refused_tunnels.pop(tunnel_id, None)
        active = self._active.get(tunnel_id)
        desired = self._desired.get(tunnel_id)
        if active and (desired is None or desired.config.tag != active.config.tag):
            log.debug("tunnel no longer desired", extra=self._log_fields(tunnel_id) | {"tag": active.config.tag})
            self._deactivate(tunnel_id)
        if desired is None:
            self._history.pop(tunnel_id, None)

    async def _set_up(self, tunnel_id: TunnelId) -> None:
        """Adds or updates a tunnel in the backend, and hands it to the key exchange with any SAs that it has."""
        desired = self._desired[tunnel_id]
        active = self._active.get(tunnel_id)
        config = desired.config
        fields: LogFields = {"slice": desired.slice_name, "peer": tunnel_id.peer, "tag": config.tag}
        try:
            if not active or active.config != config:
                await self._backend.set_tunnel(config)
        except BackendError as error:
            log.debug("the backend refused a tunnel", extra=fields | {"reason": str(error)})
            self.refused_tunnels[tunnel_id] = str(error)
            if active:
                self._deactivate(tunnel_id)
            return
        log.debug("tunnel updated" if active else "tunnel added", extra=fields)
        self._active[tunnel_id] = desired
        self._cache.record_tunnel(config)
        sas = self._cache.installed_sas(config.tag, min_epoch=self._history[tunnel_id].epoch)
        self._exchange_with(tunnel_id.peer).handle_policy(tunnel_id.slice, desired.policy, sas)
        if self._keying(tunnel_id).needs_keys:
            self._pending.add(tunnel_id)

    def _deactivate(self, tunnel_id: TunnelId) -> None:
        """Takes a tunnel away from the key exchange. Its SAs stay in the backend."""
        del self._active[tunnel_id]
        self._pending.discard(tunnel_id)
        self._exchanges[tunnel_id.peer].handle_removal(tunnel_id.slice)

    def _forget_all_tunnels(self) -> None:
        for tunnel_id in list(self._active):
            self._deactivate(tunnel_id)
        self._desired = {}
        self._is_backend_matched = False
        self._cache.clear()

    # Inputs to the key exchange

    async def handle_channel(self, peer: str, channel: Channel) -> None:
        """Starts to use a new channel to a peer, and closes any earlier one."""
        async with self._lock:
            replaced = self._channels.get(peer)
            if replaced:
                replaced.close(at_once=True)
            log.debug("channel connected", extra={"peer": peer, "replaces_another": bool(replaced)})
            self._channels[peer] = channel
            self._handshakes[peer] = describe_handshake(channel)
            actions = self._exchange_with(peer).handle_channel(channel.binding)
            await self._carry_out(peer, actions)

    async def handle_channel_end(self, peer: str, channel: Channel) -> None:
        """Stops using a channel, unless a newer one has already replaced it. The tunnels keep their keys."""
        async with self._lock:
            if self._channels.get(peer) is not channel:
                return
            log.debug("channel closed", extra={"peer": peer})
            del self._channels[peer]
            del self._handshakes[peer]
            actions = self._exchange_with(peer).handle_channel(None)
            await self._carry_out(peer, actions)

    async def handle_messages(self, peer: str, channel: Channel, batch: Sequence[messages.Message]) -> None:
        """Gives a peer's messages to the key exchange. The actions for different slices are carried out together."""
        if self._is_early(peer, batch):
            await self._expectation_changed.wait_until(
                lambda: not self._is_early(peer, batch), MAX_SECONDS_FOR_EXPECTED_TUNNELS
            )
        async with self._lock:
            exchange = self._exchange_with(peer)
            if self._channels.get(peer) is not channel:
                batch = ()  # a newer channel has replaced this one
            actions: list[Action] = []
            slices_in_actions: set[str] = set()
            try:
                for message in batch:
                    slice_id = getattr(message, "slice", "")
                    if slice_id in slices_in_actions:
                        # The state machine needs a slice's actions done before it gets the slice's next message.
                        earlier_actions = actions
                        actions = []
                        slices_in_actions = set()
                        await self._carry_out(peer, earlier_actions)
                    slices_in_actions.add(slice_id)
                    if slice_id in exchange.tunnels:
                        self._changed_slices.add(slice_id)
                    if log.isEnabledFor(logging.DEBUG):
                        log.debug("message received", extra=self._message_log_fields(peer, message))
                    actions += exchange.handle_message(message, time.monotonic())
            finally:
                # The state machine counts on these actions, even if a later message broke the protocol.
                await self._carry_out(peer, actions)

    def _is_early(self, peer: str, batch: Sequence[messages.Message]) -> bool:
        """Whether the peer has got ahead of the pass that may be about to add its tunnels here."""
        return self._is_expecting_tunnels and any(self._is_about_unknown_tunnel(peer, message) for message in batch)

    def _is_about_unknown_tunnel(self, peer: str, message: messages.Message) -> bool:
        if not isinstance(message, messages.Offer | messages.Request):
            return False
        return TunnelId(message.slice, peer) not in self._active

    async def handle_time(self) -> None:
        """Runs the timers that are due: rekeys, retries, timeouts and the removal of old inbound SAs."""
        async with self._lock:
            due_peers = list(iter(lambda: self._alarms.pop_due(time.monotonic()), None))
            for peer in due_peers:
                await self._carry_out(peer, self._exchange_with(peer).handle_time(time.monotonic()))

    async def run_timers(self) -> NoReturn:
        """Calls `handle_time` whenever a timer is due."""
        while True:
            await self.handle_time()
            next_alarm = self._alarms.earliest
            timeout = None if next_alarm == math.inf else max(0, next_alarm - time.monotonic())
            await self._reschedule_timers.wait(timeout)

    def _schedule(self, peer: str) -> None:
        """Call this after each input to a peer's state machine. It also drops a machine that has nothing left to do."""
        exchange = self._exchanges.get(peer)
        if exchange and (exchange.tunnels or peer in self._channels):
            self._alarms.schedule(peer, exchange.next_alarm)
            self._reschedule_timers()
        else:
            self._exchanges.pop(peer, None)
            self._alarms.remove(peer)

    def _exchange_with(self, peer: str) -> KeyExchange:
        """Returns the state machine for a peer, and creates it at first use."""
        if peer not in self._exchanges:
            self._exchanges[peer] = KeyExchange(self._name, peer, read_psk=self._read_psk)
        self._exchanges[peer].revision = self._revision
        return self._exchanges[peer]

    def _keying(self, tunnel_id: TunnelId) -> TunnelKeying:
        """Like `keying_state_of`, for a tunnel that is known to be active."""
        return self._exchanges[tunnel_id.peer].tunnels[tunnel_id.slice]

    # Carrying out the key exchange's actions

    async def _carry_out(self, peer: str, actions: list[Action]) -> None:
        """Performs each slice's actions in order, and different slices' concurrently.

        Messages are sent last, so the peer never learns of an SA before that SA is installed.
        """
        outbox: list[bytes] = []
        failures = await self._perform(peer, actions, outbox)
        if failures:
            await self._recover(peer, failures, outbox)
        if channel := self._channels.get(peer):
            channel.send(*outbox)
        # Only now, because the pass that this wakes would keep the messages from the peer for as long as it compiles.
        if any(isinstance(action, Completed) and action.slice not in failures for action in actions):
            self._pending.record_finished_exchange()
        self._schedule(peer)

    async def _recover(self, peer: str, failures: Mapping[str, str], outbox: list[bytes]) -> None:
        """After the backend has refused actions, tells the state machine which SAs the backend really holds."""
        try:
            await self._read_backend()
        except BackendError:
            self._forget_all_tunnels()  # otherwise the peer could be told of SAs that this node does not have
        for slice_id, reason in failures.items():
            tunnel_id = TunnelId(slice_id, peer)
            tunnel = self._active.get(tunnel_id)
            if not tunnel:
                continue
            log.warning("%s", reason, extra=self._log_fields(tunnel_id))
            self._changed_slices.add(slice_id)
            sas = self._cache.installed_sas(tunnel.config.tag)
            actions = self._exchange_with(peer).handle_failure(slice_id, sas, reason, time.monotonic())
            await self._perform(peer, actions, outbox)
        self._on_change()

    async def _perform(self, peer: str, actions: list[Action], outbox: list[bytes]) -> dict[str, str]:
        """Works in rounds, each of which changes at most one SA for each slice.

        Returns the backend's error for each slice whose remaining actions were therefore skipped.
        """
        failures: dict[str, str] = {}
        while actions:
            changes: dict[str, SaChange] = {}  # by slice
            later: list[Action] = []
            for action in actions:
                if action.slice in changes:
                    later.append(action)
                elif isinstance(action, Send):
                    outbox.append(codec.encode(action.message))
                    self._log_sent(peer, action.message)
                elif isinstance(action, Completed):
                    self._record_completed_exchange(TunnelId(action.slice, peer), action)
                else:
                    changes[action.slice] = action
            errors = await try_in_batches(list(changes.values()), functools.partial(self._change_sa, peer))
            for change, error in zip(changes.values(), errors, strict=True):
                if error:
                    failures[change.slice] = str(error)
                else:
                    self._record_sa_change(peer, change)
            actions = [action for action in later if action.slice not in failures]
        return failures

    def _change_sa(self, peer: str, change: SaChange) -> Awaitable[None]:
        tag = self._active[TunnelId(change.slice, peer)].config.tag
        if isinstance(change, AddInbound):
            return self._backend.add_inbound(tag, change.spi, change.key, change.epoch)
        if isinstance(change, SetOutbound):
            return self._backend.set_outbound(tag, change.spi, change.key, change.epoch)
        return self._backend.remove_inbound(tag, change.spi)

    def _record_sa_change(self, peer: str, change: SaChange) -> None:
        if log.isEnabledFor(logging.DEBUG):
            fields = self._sa_log_fields(TunnelId(change.slice, peer), change)
            log.debug(_SA_CHANGE_MESSAGES[type(change)], extra=fields)
        if isinstance(change, SetOutbound):
            self._record_outbound_sa(TunnelId(change.slice, peer), change)

    def _record_outbound_sa(self, tunnel_id: TunnelId, action: SetOutbound) -> None:
        tunnel = self._active[tunnel_id]
        previous = self._cache.outbound_keys.get(tunnel.config.tag)
        latest = OutboundKey(action.spi, since=time.monotonic())
        self._cache.set_outbound_key(tunnel.config.tag, latest)
        history = self._history[tunnel_id]
        history.epoch = action.epoch
        history.spi = action.spi
        history.suite = suite_of(action.proposal, self._handshakes[tunnel_id.peer])
        self._changed_slices.add(tunnel_id.slice)
        needs_new_send_flow = key_for_flow_timeout(previous, latest, tunnel.expire) is latest
        if needs_new_send_flow:
            self._on_change()

    def _record_completed_exchange(self, tunnel_id: TunnelId, action: Completed) -> None:
        history = self._history[tunnel_id]
        history.rekeys += 1
        history.exchange_seconds = action.seconds
        log.info("new keys", extra=self._log_fields(tunnel_id) | {"epoch": history.epoch})
        # If a tunnel rekeys very often, the next periodic pass reports its routine rekeys together.
        if tunnel_id in self._pending or not self._active[tunnel_id].rekeys_often:
            self._on_change()
        # The tunnel still needs keys if an operator asked for a rekey while this exchange was under way.
        if not self._keying(tunnel_id).needs_keys:
            self._pending.discard(tunnel_id)
        self._changed_slices.add(tunnel_id.slice)

    # Logging

    def _log_sent(self, peer: str, message: messages.Message) -> None:
        if not log.isEnabledFor(logging.DEBUG):
            return
        if isinstance(message, messages.Offer | messages.Request):
            tunnel_id = TunnelId(message.slice, peer)
            reason = exchange_log.rekey_reason(self._active[tunnel_id].policy, self._keying(tunnel_id))
            log.debug("rekey started", extra=self._log_fields(tunnel_id) | {"reason": reason})
        log.debug("message sent", extra=self._message_log_fields(peer, message))

    def _log_fields(self, tunnel_id: TunnelId) -> LogFields:
        """Names a tunnel in the log. A peer may mention a slice that is unknown here, which is then named by its id."""
        tunnel = self._active.get(tunnel_id)
        return {"slice": tunnel.slice_name if tunnel else tunnel_id.slice, "peer": tunnel_id.peer}

    def _message_log_fields(self, peer: str, message: messages.Message) -> LogFields:
        slice_id = getattr(message, "slice", None)
        subject: LogFields = self._log_fields(TunnelId(slice_id, peer)) if slice_id else {"peer": peer}
        return subject | exchange_log.message_fields(message)

    def _sa_log_fields(self, tunnel_id: TunnelId, action: SaChange) -> LogFields:
        fields = self._log_fields(tunnel_id) | {"spi": format_spi(action.spi)}
        if not isinstance(action, RemoveInbound):
            fields["epoch"] = action.epoch
        return fields
