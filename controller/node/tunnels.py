"""Carries out the key exchange's actions on the backend, and keeps the two in step."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from pqslice.common.tasks import Nudge
from pqslice.controller.node.wanted import Keyed, TunnelId, WantedTunnel
from pqslice.dpu.backend import Backend, BackendError, BackendState, Tunnel, TunnelState
from pqslice.pqc import exchange, messages
from pqslice.pqc.actions import Action, AddInbound, Completed, RemoveInbound, Send, SetOutbound
from pqslice.pqc.exchange import Keying, Policy
from pqslice.pqc.messages import Holding
from pqslice.pqc.tls import Channel

log = logging.getLogger(__name__)


@dataclass
class History:
    rekeys: int = 0
    exchange_seconds: float | None = None
    epoch: int = 0
    ever_up: bool = False


class Tunnels:
    """`_turn` covers each input to a `Keying` with all of its actions, and each read of the backend."""

    def __init__(self, name: str, backend: Backend, changed: Callable[[], None]) -> None:
        self._name, self._backend, self._changed = name, backend, changed
        self._turn, self._alarm = asyncio.Lock(), Nudge()
        self._keyings: dict[str, Keying] = {}
        self._channels: dict[str, Channel] = {}
        self._installed: dict[int, Tunnel] = {}  # by tag, as we last set them
        self._outbound: dict[int, tuple[int, float]] = {}  # by tag: the SPI, and when it was installed
        self._known = False  # whether `state` has been read since the backend last failed
        self.active: dict[TunnelId, WantedTunnel] = {}
        self.refused: dict[TunnelId, str] = {}
        self.state, self.read_at = BackendState(), 0.0
        self.history: dict[TunnelId, History] = defaultdict(History)

    def keyed(self, tunnel: Tunnel) -> Keyed | None:
        found = self._outbound.get(tunnel.tag)
        return Keyed(found[0], time.monotonic() - found[1]) if found else None

    def exchange_of(self, tunnel_id: TunnelId) -> exchange.Tunnel | None:
        keying = self._keyings.get(tunnel_id.peer)
        return keying.tunnels.get(tunnel_id.slice) if keying else None

    async def audit(self) -> None:
        """Reads the backend. Whatever it has lost is set up and keyed again."""
        async with self._turn:
            await self._read()
            for tunnel_id, wanted in list(self.active.items()):
                found, tunnel = self.state.tunnels.get(wanted.tunnel.tag), self.exchange_of(tunnel_id)
                keying, held = self._keyings[tunnel_id.peer], _holding(found)
                if found is None or tunnel is None:
                    self._stop_keying(tunnel_id)
                elif (held.sending, set(held.receiving)) != (tunnel.sending, set(tunnel.receiving)):
                    log.warning("SAs changed behind our back; rekeying", extra=_about(tunnel_id, wanted))
                    keying.handle_read_back(tunnel_id.slice, held)
                elif found.outbound:
                    keying.handle_volume(tunnel_id.slice, found.outbound.spi, found.outbound.bytes)
        self._alarm()

    async def suspend(self) -> None:
        """The backend cannot be used. Its tunnels are adopted again when it can."""
        async with self._turn:
            self._forget()

    async def establish(self, wanted: Mapping[TunnelId, WantedTunnel], revision: int) -> None:
        """Makes the backend hold exactly these tunnels. No flow sends into any other by now."""
        async with self._turn:
            if (
                wanted == self.active
                and self._known
                and len(self.state.tunnels.keys() | self._installed) == len(wanted)
            ):
                return
            for tunnel_id, old in list(self.active.items()):
                if tunnel_id not in wanted or wanted[tunnel_id].tunnel.tag != old.tunnel.tag:
                    self._stop_keying(tunnel_id)
            await self._read()
            routes = {each.tunnel.tag: each.tunnel.route for each in wanted.values()}
            for tag, found in self.state.tunnels.items():
                if routes.get(tag) != found.route:
                    await self._backend.remove_tunnel(tag)
                    self._installed.pop(tag, None)
            self.active, self.refused = {}, {}
            for tunnel_id, each in wanted.items():
                try:
                    if self._installed.get(each.tunnel.tag) != each.tunnel:
                        await self._backend.set_tunnel(each.tunnel)
                        self._installed[each.tunnel.tag] = each.tunnel
                    self.active[tunnel_id] = each
                except BackendError as error:
                    self.refused[tunnel_id] = str(error)
            await self._read()
            self._tell_keyings(revision)
            for tunnel_id in self.history.keys() - wanted.keys():
                del self.history[tunnel_id]
        self._alarm()

    async def handle_channel(self, peer: str, channel: Channel) -> None:
        async with self._turn:
            if replaced := self._channels.get(peer):
                replaced.close(at_once=True)
            self._channels[peer] = channel
            await self._carry_out(peer, self._keying(peer).handle_channel(channel.binding))

    async def handle_channel_end(self, peer: str, channel: Channel) -> None:
        async with self._turn:
            if self._channels.get(peer) is channel:
                del self._channels[peer]
                await self._carry_out(peer, self._keying(peer).handle_channel(None))

    async def handle_message(self, peer: str, channel: Channel, message: messages.Message) -> None:
        async with self._turn:
            if self._channels.get(peer) is channel:
                await self._carry_out(peer, self._keying(peer).handle_message(message, time.monotonic()))

    async def handle_time(self) -> None:
        async with self._turn:
            for peer, keying in list(self._keyings.items()):
                if keying.next_alarm <= time.monotonic():
                    await self._carry_out(peer, keying.handle_time(time.monotonic()))

    async def keep_time(self) -> NoReturn:
        while True:
            await self.handle_time()
            soonest = min((keying.next_alarm for keying in self._keyings.values()), default=math.inf)
            await self._alarm.wait(None if soonest == math.inf else max(0, soonest - time.monotonic()))

    def _keying(self, peer: str) -> Keying:
        if peer not in self._keyings:
            self._keyings[peer] = Keying(self._name, peer)
        return self._keyings[peer]

    def _tell_keyings(self, revision: int) -> None:
        policies: dict[str, dict[str, Policy]] = {peer: {} for peer in self._keyings}
        found: dict[str, dict[str, Holding]] = defaultdict(dict)
        for tunnel_id, wanted in self.active.items():
            policies.setdefault(tunnel_id.peer, {})[tunnel_id.slice] = wanted.policy
            if not self.exchange_of(tunnel_id):
                state = self.state.tunnels.get(wanted.tunnel.tag)
                found[tunnel_id.peer][tunnel_id.slice] = _holding(state, self.history[tunnel_id].epoch)
        for peer, own in policies.items():
            self._keying(peer).handle_intent(own, found[peer], revision)

    def _stop_keying(self, tunnel_id: TunnelId) -> None:
        del self.active[tunnel_id]
        self._keyings[tunnel_id.peer].handle_removal(tunnel_id.slice)

    def _forget(self) -> None:
        for tunnel_id in list(self.active):
            self._stop_keying(tunnel_id)
        self._installed, self._outbound, self._known, self.state = {}, {}, False, BackendState()

    async def _read(self) -> None:
        self.state, now = await self._backend.read(), time.monotonic()
        self._installed = {tag: tunnel for tag, tunnel in self._installed.items() if tag in self.state.tunnels}
        sas = {tag: found.outbound for tag, found in self.state.tunnels.items() if found.outbound}
        known, self._known, self.read_at = self._outbound, True, now
        self._outbound = {
            tag: known[tag] if tag in known and known[tag][0] == sa.spi else (sa.spi, now - sa.age)
            for tag, sa in sas.items()
        }

    async def _carry_out(self, peer: str, actions: list[Action]) -> None:
        failed: dict[str, str] = {}
        for action in actions:
            if action.slice not in failed:
                try:
                    await self._perform(peer, action)
                except BackendError as error:
                    failed[action.slice or ""] = str(error)
        if failed:
            await self._recover(peer, failed)
        self._alarm()

    async def _recover(self, peer: str, failed: Mapping[str, str]) -> None:
        try:
            await self._read()
        except BackendError:
            self._forget()  # rather than tell the peer of SAs that we may not have
        for slice_id, reason in failed.items():
            if wanted := self.active.get(TunnelId(slice_id, peer)):
                log.warning("%s", reason, extra=_about(TunnelId(slice_id, peer), wanted))
                held = _holding(self.state.tunnels.get(wanted.tunnel.tag))
                for action in self._keying(peer).handle_failure(slice_id, held, reason, time.monotonic()):
                    await self._perform(peer, action)
        self._changed()

    async def _perform(self, peer: str, action: Action) -> None:
        if isinstance(action, Send):
            if channel := self._channels.get(peer):
                channel.send(messages.encode(action.message))
            return
        tunnel_id = TunnelId(action.slice, peer)
        wanted, history = self.active[tunnel_id], self.history[tunnel_id]
        tag = wanted.tunnel.tag
        match action:
            case AddInbound():
                await self._backend.add_inbound(tag, action.spi, action.key, action.epoch)
            case RemoveInbound():
                await self._backend.remove_inbound(tag, action.spi)
            case SetOutbound():
                await self._backend.set_outbound(tag, action.spi, action.key, action.epoch)
                self._outbound[tag], history.epoch = (action.spi, time.monotonic()), action.epoch
                self._changed()
            case Completed():
                history.rekeys, history.exchange_seconds = history.rekeys + 1, action.seconds
                log.info("new keys", extra=_about(tunnel_id, wanted) | {"epoch": history.epoch})
                self._changed()


def _about(tunnel_id: TunnelId, wanted: WantedTunnel) -> dict[str, object]:
    return {"slice": wanted.slice_name, "peer": tunnel_id.peer}


def _holding(state: TunnelState | None, last_epoch: int = 0) -> Holding:
    outbound, inbound = (state.outbound, state.inbound) if state else (None, ())
    epoch = max(last_epoch, outbound.epoch if outbound else 0)
    return Holding(epoch=epoch, sending=outbound.spi if outbound else None, receiving=tuple(sa.spi for sa in inbound))
