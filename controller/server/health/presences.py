"""What a server knows of every node: from its own connections, and from those that the other servers relay. No I/O."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from pqslice.common.codec import ProtocolError
from pqslice.controller.protocol import server_messages
from pqslice.controller.protocol.counters import NO_COUNTERS, Counters
from pqslice.controller.protocol.report import Report, TunnelReport
from pqslice.controller.protocol.warning_codes import WarningCode

THIS_SERVER = ""  # in place of a server's address
# A node's last report stands for this long while the node gets a new connection, because it has said that it will or
# because its server was lost.
RECONNECT_SECONDS = 10


@dataclass(frozen=True)
class NodePresence:
    """What a server knows from a node's current connection, or from the end of its last one."""

    report: Report | None  # None before the first report, after the connection has ended, and for an outdated node
    certificate_expires: datetime | None = None
    disconnect_reason: str = ""  # why the connection ended; empty while it lasts
    disconnect_code: str = WarningCode.NODE_UNREACHABLE  # the warning to raise once the connection has ended
    clock_skew: float = 0  # how many seconds the node's clock is ahead of its server's
    clock_offset: float = 0  # the node's monotonic clock minus this server's
    fingerprint: str = ""  # of the node's key
    root: str = ""  # the fingerprint of the root CA that the node's certificate chains to
    since: float = 0  # the Unix time at which the connection began, or ended
    heard_at: float = 0  # the Unix time of the last message on a connection that has ended; 0 if it is not known
    # The node has applied all that its server has for it. So it has in effect also applied every later revision that
    # its server has checked, although it was sent none of them.
    is_up_to_date: bool = False
    outdated_version: str | None = None  # the node's release, if that is too old to be sent an intent
    is_reconnecting: bool = False  # the connection has ended in good order, and `report` stands until the next one

    @property
    def is_connected(self) -> bool:
        return not self.disconnect_reason and not self.is_reconnecting

    def key_age(self, tunnel: TunnelReport, now: float) -> float | None:
        """The age in seconds of a tunnel's outbound key, when this server's monotonic clock shows `now`."""
        return tunnel.key_age(now + self.clock_offset)


class EncodedCounters:
    """A node's `Counters` message, which is decoded only if someone reads it."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def decoded(self) -> Counters:
        try:
            message = server_messages.decode(self.text.encode())
        except ProtocolError:
            return NO_COUNTERS
        return message if isinstance(message, Counters) else NO_COUNTERS


@dataclass
class Share:
    """The nodes that are, or last were, connected to one server."""

    presences: dict[str, NodePresence] = field(default_factory=dict)
    counters: dict[str, EncodedCounters] = field(default_factory=dict)
    checked_revision: int = 0  # the server has sent its nodes whatever the revisions up to this one hold for them

    def applied_revision(self, node: str) -> int:
        presence = self.presences[node]
        if presence.report is None:
            return 0
        if presence.is_up_to_date:
            return max(presence.report.applied_revision, self.checked_revision)
        return presence.report.applied_revision

    def frozen_presence(self, node: str) -> NodePresence:
        """The node's presence as it is now, for a connection that has ended: it gains no further revision."""
        presence = self.presences[node]
        if presence.report is None:
            return presence
        report = presence.report.model_copy(update={"applied_revision": self.applied_revision(node)})
        return dataclasses.replace(presence, report=report, is_up_to_date=False, heard_at=time.time())


class Watch:
    """Collects the names of the nodes whose presences have changed, for one reader."""

    def __init__(self, on_change: Callable[[], None], only_own: bool) -> None:
        self.on_change = on_change
        self.only_own = only_own  # the reader wants only the nodes of this server
        self.changed: set[str] = set()

    def take(self) -> set[str]:
        changed = self.changed
        self.changed = set()
        return changed


class Presences(Mapping[str, NodePresence]):
    """Each node's presence, by its name. If several servers know of a node, its newest live connection counts."""

    def __init__(self) -> None:
        self.own = Share()
        self.unreachable_servers: dict[str, str] = {}  # why each server's nodes are not being relayed, by address
        self.version = 0  # grows with each change, counters included
        self._shares = {THIS_SERVER: self.own}  # by the server's address
        self._left_behind = Share()  # the last that was heard of the nodes of servers that are now unreachable
        self._chosen: dict[str, Share] = {}  # by node
        self._last_counters: dict[str, EncodedCounters] = {}  # by node; kept when its connection ends
        self._watches: list[Watch] = []

    def __getitem__(self, node: str) -> NodePresence:
        return self._chosen[node].presences[node]

    def __iter__(self) -> Iterator[str]:
        return iter(self._chosen)

    def __len__(self) -> int:
        return len(self._chosen)

    def server_of(self, node: str) -> str | None:
        """The address of the server that the node is connected to, which may be `THIS_SERVER`."""
        share = self._chosen.get(node)
        if share is None or not share.presences[node].is_connected:
            return None
        return next((server for server, candidate in self._shares.items() if candidate is share), None)

    def counters(self, node: str) -> Counters:
        share = self._chosen.get(node)
        encoded = share.counters.get(node) if share else None
        return encoded.decoded if encoded else NO_COUNTERS

    def last_counters(self, node: str) -> Counters:
        """Like `counters`, but a node that has gone away keeps its last ones. A 0 would look like a reset."""
        encoded = self._last_counters.get(node)
        return encoded.decoded if encoded else NO_COUNTERS

    def applied_revision(self, node: str) -> int:
        """The latest revision that is in effect on the node, whether or not that revision concerned the node."""
        share = self._chosen.get(node)
        return share.applied_revision(node) if share else 0

    def highest_checked_revision(self) -> int:
        """The latest revision that this server, or any that it reaches, has had from the store."""
        return max(share.checked_revision for share in self._shares.values())

    def watch(self, on_change: Callable[[], None] = lambda: None, *, only_own: bool = False) -> Watch:
        """Starts collecting changes. All nodes that are known now count as changed."""
        watch = Watch(on_change, only_own)
        watch.changed.update(self.own.presences if only_own else self._chosen)
        self._watches.append(watch)
        return watch

    def unwatch(self, watch: Watch) -> None:
        self._watches.remove(watch)

    def set(self, node: str, presence: NodePresence | None, server: str = THIS_SERVER) -> None:
        """Records a node's latest report or its disconnection. None makes the server forget the node."""
        share = self._share_of(server)
        _store(share, node, presence)
        if presence and presence.is_connected:
            _store(self._left_behind, node, None)
        self._choose(node)
        self._announce(node, is_own=share is self.own)

    def set_counters(self, node: str, counters: EncodedCounters, server: str = THIS_SERVER) -> None:
        share = self._share_of(server)
        if node in share.presences:
            share.counters[node] = counters
            self._last_counters[node] = counters
            self.version += 1

    def set_checked_revision(self, revision: int, server: str = THIS_SERVER) -> None:
        share = self._share_of(server)
        if share.checked_revision != revision:
            share.checked_revision = revision
            self._announce(None, is_own=share is self.own)

    def set_unreachable(self, server: str, reason: str | None) -> None:
        """Records why a server cannot be reached, or with None that it can."""
        if self.unreachable_servers.get(server) != reason:
            self.unreachable_servers.pop(server, None)
            if reason:
                self.unreachable_servers[server] = reason
            self._announce(None, is_own=False)

    def lose_server(self, server: str) -> dict[str, NodePresence]:
        """Keeps the last reports of a server's nodes while those move to other servers. Returns what is kept."""
        share = self._shares.pop(server, Share())
        kept = {}
        for node in share.presences:
            if self._chosen[node] is share:
                kept[node] = share.frozen_presence(node)
                _store(self._left_behind, node, kept[node])
                if node in share.counters:
                    self._left_behind.counters[node] = share.counters[node]
            self._choose(node)
            self._announce(node, is_own=False)
        return kept

    def give_up(self, kept: Mapping[str, NodePresence], reason: str) -> None:
        """Marks as disconnected those of the nodes from `lose_server` that have not been heard of since."""
        for node, presence in kept.items():
            if self._left_behind.presences.get(node) is presence and not presence.disconnect_reason:
                ended = dataclasses.replace(presence, report=None, disconnect_reason=reason, since=time.time())
                _store(self._left_behind, node, ended)
                self._choose(node)
                self._announce(node, is_own=False)

    def expect_reconnection(self, node: str) -> NodePresence:
        """Keeps the last report of one of this server's nodes, which has left in good order. Returns what is kept."""
        kept = dataclasses.replace(self.own.frozen_presence(node), is_reconnecting=True, since=time.time())
        self.set(node, kept)
        return kept

    def _share_of(self, server: str) -> Share:
        if server not in self._shares:
            self._shares[server] = Share()
        return self._shares[server]

    def _choose(self, node: str) -> None:
        def preference(share: Share) -> tuple[bool, bool, float]:
            presence = share.presences[node]
            is_live = presence.is_connected and share is not self._left_behind
            return is_live, presence.is_connected, presence.since

        candidates = [share for share in (*self._shares.values(), self._left_behind) if node in share.presences]
        if candidates:
            self._chosen[node] = max(candidates, key=preference)
        else:
            self._chosen.pop(node, None)
            self._last_counters.pop(node, None)

    def _announce(self, node: str | None, *, is_own: bool) -> None:
        self.version += 1
        for watch in self._watches:
            if is_own or not watch.only_own:
                if node:
                    watch.changed.add(node)
                watch.on_change()


def _store(share: Share, node: str, presence: NodePresence | None) -> None:
    if presence is None:
        share.presences.pop(node, None)
    else:
        share.presences[node] = presence
    if presence is None or presence.report is None:
        share.counters.pop(node, None)


class AppliedRevisions(Mapping[str, int]):
    """`Presences.applied_revision` as a mapping, by node."""

    def __init__(self, presences: Presences) -> None:
        self._presences = presences

    def __getitem__(self, node: str) -> int:
        if node not in self._presences:
            raise KeyError(node)
        return self._presences.applied_revision(node)

    def __iter__(self) -> Iterator[str]:
        return iter(self._presences)

    def __len__(self) -> int:
        return len(self._presences)
