"""Keeps one channel open to each node with which this node shares a slice.

A channel is a mutually authenticated TLS connection that carries the key exchange. Of two nodes, the one whose name
sorts first is the initiator: it connects, and the other accepts.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

from pqslice.common.errors import PqsliceError, describe_error
from pqslice.common.incremental import IncrementalMap, changed_keys, with_changes
from pqslice.common.listener import listen
from pqslice.common.notifications import ChangeNotifier
from pqslice.common.tasks import EXPECTED_ERRORS, retry_forever, run_until_first_ends
from pqslice.controller.keying.key_manager import KeyManager
from pqslice.controller.keying.peer_session import run_peer_session
from pqslice.controller.protocol.intent import Peer
from pqslice.pqc.transport.channel import Channel, ChannelError
from pqslice.pqc.transport.tls import TlsContext

log = logging.getLogger(__name__)

NOT_CONNECTED_YET = "it has not connected yet"
# Two nodes learn of each other at about the same time. If the quicker one were refused, it would have to back off.
MAX_SECONDS_FOR_EXPECTED_PEER = 0.5


class _PeerIdentity(NamedTuple):
    """If either field changes, the channel to the peer is closed and opened again."""

    address: str
    fingerprint: str


class Channels:
    """Opens and accepts the channels to other nodes, and hands each one to the key manager."""

    def __init__(
        self,
        *,
        name: str,
        address: str,
        port: int,
        tls: TlsContext,
        keys: KeyManager,
        on_change: Callable[[], None],
    ) -> None:
        """`name` and `address` are this node's. `on_change` is called when a channel opens or fails in a new way."""
        self._name = name
        self._address = address
        self._port = port
        self._tls = tls
        self._keys = keys
        self._on_change = on_change
        # These are all by the peer's name.
        self._identities = IncrementalMap[str, Peer, _PeerIdentity]()
        self._peers: Mapping[str, _PeerIdentity] = {}
        # Why there is no channel, or an empty text if the channel is open. Replaced, never changed in place.
        self.problems: Mapping[str, str] = {}
        self._open: dict[str, Channel] = {}
        self._connect_tasks: dict[str, asyncio.Task[NoReturn]] = {}
        self._last_failures: dict[str, str] = {}
        self._peers_changed = ChangeNotifier()
        # Nothing awaits the connect tasks, so a bug in one reaches `run` through this future.
        self._crash: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()

    def set_peers(self, peers: Mapping[str, Peer]) -> None:
        """Closes the channels to peers that have been removed or changed, and starts connecting to new peers."""
        previous = self._peers
        self._identities.update(peers, lambda _, peer: _PeerIdentity(str(peer.control_address), peer.fingerprint))
        self._peers = self._identities.values
        changed = changed_keys(previous, self._peers)
        for name in changed:
            if name in previous:
                self._disconnect(name)
            if name in self._peers and self._name < name:
                self._connect_tasks[name] = asyncio.create_task(self._stay_connected(name))
        self._update_problems(changed)
        if changed:
            self._peers_changed.notify()

    def _update_problems(self, peers: list[str]) -> None:
        changes: dict[str, str | None] = dict.fromkeys(peers)
        for peer in peers:
            if peer in self._peers:
                changes[peer] = "" if peer in self._open else self._last_failures.get(peer, NOT_CONNECTED_YET)
        self.problems = with_changes(self.problems, changes)

    async def run(self) -> None:
        """Accepts channels until it is cancelled, and then closes all of them."""
        try:
            accepting = listen(self._address, self._port, self._accept, "peers")
            await run_until_first_ends(accepting, self._wait_for_crash())
        finally:
            tasks = list(self._connect_tasks.values())
            self.set_peers({})
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _wait_for_crash(self) -> None:
        await self._crash

    def _disconnect(self, peer: str) -> None:
        log.debug("dropping a peer that was removed or has a new address or key", extra={"peer": peer})
        self._last_failures.pop(peer, None)
        if peer in self._open:
            self._open[peer].close(at_once=True)
        if peer in self._connect_tasks:
            self._connect_tasks.pop(peer).cancel()

    async def _stay_connected(self, peer: str) -> NoReturn:
        async def connect() -> None:
            channel = await self._tls.connect(self._peers[peer].address, self._port, "node", self._address)
            with contextlib.closing(channel):
                responder = self._authenticate(channel)
                if responder != peer:
                    raise ChannelError(f"{responder} answers at its address")
                await self._serve(peer, channel)

        try:
            await retry_forever(f"channel to {peer}", connect, lambda reason: self._record_failure(peer, reason))
        except Exception as bug:
            self._crash.set_exception(bug)
            raise

    async def _accept(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, mark_authenticated: Callable[[], object]
    ) -> None:
        channel = await self._tls.accept(reader, writer, "node")
        assert channel.peer, "TLS has required a certificate"
        name = channel.peer.subject.name
        await self._peers_changed.wait_until(lambda: name in self._peers, MAX_SECONDS_FOR_EXPECTED_PEER)
        peer = self._authenticate(channel)
        if peer > self._name:
            raise ChannelError(f"{peer} connected to this node, but this node is the one that must connect")
        mark_authenticated()
        try:
            await self._serve(peer, channel)
        except EXPECTED_ERRORS as error:
            reason = describe_error(error)
            self._record_failure(peer, reason)
            raise PqsliceError(f"channel from {peer}: {reason}") from None

    def _authenticate(self, channel: Channel) -> str:
        """Returns the peer's name. Raises unless the intent lists that peer, with the key that it has just used."""
        assert channel.peer, "TLS has required a certificate"
        name = channel.peer.subject.name
        if name not in self._peers:
            raise ChannelError(f"{name} shares no slice with this node")
        if channel.peer.fingerprint != self._peers[name].fingerprint:
            raise ChannelError(f"{name} has a key that is not the one enrolled under its name")
        return name

    def _record_failure(self, peer: str, reason: str) -> None:
        if self._last_failures.get(peer) != reason:
            log.debug("channel failed", extra={"peer": peer, "reason": reason})
            self._last_failures[peer] = reason
            self._update_problems([peer])
            self._on_change()

    async def _serve(self, peer: str, channel: Channel) -> None:
        def on_hello() -> None:
            log.info("channel open", extra={"peer": peer})
            self._open[peer] = channel
            self._update_problems([peer])
            self._on_change()

        try:
            await run_peer_session(self._keys, peer, channel, self._tls, on_hello=on_hello)
        finally:
            if self._open.get(peer) is channel:  # otherwise a newer channel has replaced this one
                del self._open[peer]
                self._update_problems([peer])
