"""Keeps the nodes' intents up to date, at a cost that depends only on what has changed. No I/O.

What has not changed stays the same object, at every level of an intent, and each changed mapping remembers its changes
(see `with_changes`). So comparing an intent with the one that was last sent is as cheap as making it.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from pqslice.common.incremental import changed_keys, with_changes
from pqslice.controller.model.endpoint_table import EndpointTable
from pqslice.controller.model.topology import Endpoint
from pqslice.controller.model.validation.slice_change import SliceChange
from pqslice.controller.protocol.intent import Intent, Peer, RemoteEnd, RemoteEndpoint, SliceIntent
from pqslice.controller.server.intent.changes import changes_between, concerned_nodes
from pqslice.controller.server.intent.view import View
from pqslice.dpu.backend import Address

_Value = TypeVar("_Value")


@dataclass
class _Member:
    """One node's endpoints in one slice, as the node itself and as its peers are told of them."""

    endpoints: Mapping[str, Endpoint]
    end: RemoteEnd

    def update(self, changes: Mapping[str, Endpoint | None], address: Address) -> None:
        """Sets these endpoints, or removes them where the value is None, and sets the node's tunnel address."""
        self.endpoints = with_changes(self.endpoints, changes)
        remote_changes = {name: RemoteEndpoint.of(endpoint) if endpoint else None for name, endpoint in changes.items()}
        remote_endpoints = with_changes(self.end.endpoints, remote_changes)
        if remote_endpoints is not self.end.endpoints or address != self.end.address:
            self.end = self.end.model_copy(update={"address": address, "endpoints": remote_endpoints})


@dataclass
class _NodeIntent:
    """The slices and peers in one node's intent, and what must be done to bring them up to date."""

    slices: Mapping[str, SliceIntent] = field(default_factory=dict)  # by slice ID
    peers: Mapping[str, Peer] = field(default_factory=dict)
    slice_ids: dict[str, str] = field(default_factory=dict)  # by slice name
    tunnel_counts: Counter[str] = field(default_factory=Counter)  # by peer
    # For each outdated slice, the nodes whose endpoints have changed. None if more than endpoints has changed.
    outdated: dict[str, set[str] | None] = field(default_factory=dict)


class IntentCache:
    """Follows a sequence of views. It builds a node's intent only when that is asked for."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._members: dict[str, dict[str, _Member]] = {}  # by slice name, then by node
        self._nodes: dict[str, _NodeIntent] = {}

    def intent(self, view: View, node: str) -> Intent:
        """The same as `view.intent(node)`."""
        if view is not self._view:
            self._advance(view)
        builder = view.intent_builder
        if builder.is_steering(node):
            self._nodes.pop(node, None)
            return view.intent(node)
        if node not in self._nodes:
            self._nodes[node] = _NodeIntent(outdated=dict.fromkeys(view.slices_on.get(node, {})))
        cached = self._nodes[node]
        self._refresh(node, cached)
        return builder.without_slices(node).model_copy(update={"slices": cached.slices, "peers": cached.peers})

    def _advance(self, view: View) -> None:
        view_change = changes_between(self._view, view)
        self._view = view
        for change in view_change.slices.values():
            hosts = {location.node for location in change.endpoint_locations()}
            self._update_members(change, hosts)
            for node in concerned_nodes(change):
                if node in self._nodes:
                    self._mark_outdated(node, change, hosts)
        for node in view_change.changed_nodes:
            if node not in view.state.members:
                self._nodes.pop(node, None)

    def _mark_outdated(self, node: str, change: SliceChange, hosts: set[str]) -> None:
        cached = self._nodes[node]
        if change.only_endpoints:
            changed_hosts = cached.outdated.setdefault(change.name, set())
            if changed_hosts is not None:
                changed_hosts |= hosts
        elif change.name in cached.slice_ids or change.name in self._view.slices_on.get(node, {}):
            cached.outdated[change.name] = None
        else:  # the slice came and went while nobody asked for the node's intent
            cached.outdated.pop(change.name, None)

    def _update_members(self, change: SliceChange, hosts: set[str]) -> None:
        """Brings the slice's cached members up to date. `hosts` has the nodes of the changed endpoints."""
        if change.new is None or change.old is None:
            self._members.pop(change.name, None)
            return
        members = self._members.get(change.name, {})
        if change.only_endpoints:
            nodes = hosts & members.keys()
        else:
            for node in members.keys() - change.new.members:
                del members[node]
            nodes = set(members)

        may_have_new_gateways = not change.only_endpoints and (change.old.gateways or change.new.gateways)
        for node in nodes:
            if may_have_new_gateways:
                endpoints = self._view.intent_builder.local_endpoints(change.name, node)
                changes = {name: endpoints.get(name) for name in changed_keys(members[node].endpoints, endpoints)}
            else:
                changes = _located_on(node, change.new.endpoints, change.endpoints if node in hosts else [])
            members[node].update(changes, self._view.intent_builder.tunnel_address(change.name, node))

    def _member(self, slice_name: str, node: str) -> _Member:
        members = self._members.setdefault(slice_name, {})
        if node not in members:
            builder = self._view.intent_builder
            endpoints = builder.local_endpoints(slice_name, node)
            members[node] = _Member(endpoints, builder.tunnel_end(slice_name, node, endpoints))
        return members[node]

    def _refresh(self, node: str, cached: _NodeIntent) -> None:
        old_parts: list[SliceIntent] = []  # those that are built anew or removed, and so may have other peers
        new_parts: list[SliceIntent] = []
        removed: dict[str, SliceIntent | None] = {}  # by slice ID
        written: dict[str, SliceIntent | None] = {}
        for name, hosts in cached.outdated.items():
            if hosts is not None:
                slice_id = cached.slice_ids[name]
                written[slice_id] = self._with_new_endpoints(cached.slices[slice_id], node, hosts)
                continue
            old_part = None
            if old_id := cached.slice_ids.pop(name, None):
                old_part = cached.slices[old_id]
                old_parts.append(old_part)
                removed[old_id] = None
            if name in self._view.slices_on.get(node, {}):
                slice_id = self._view.state.slices[name].id
                cached.slice_ids[name] = slice_id
                part = self._build_part(name, node, old_part)
                new_parts.append(part)
                written[slice_id] = part
        cached.outdated = {}
        cached.slices = with_changes(cached.slices, removed | written)
        self._refresh_peers(node, cached, old_parts, new_parts)

    def _with_new_endpoints(self, part: SliceIntent, node: str, hosts: set[str]) -> SliceIntent:
        endpoints = self._member(part.name, node).endpoints
        ends = {host: self._member(part.name, host).end for host in hosts if host in part.tunnels}
        attached = self._view.intent_builder.attached(part.name, node) if node in hosts else part.attached
        tunnels = with_changes(part.tunnels, ends)
        return part.model_copy(update={"endpoints": endpoints, "attached": attached, "tunnels": tunnels})

    def _build_part(self, name: str, node: str, old_part: SliceIntent | None) -> SliceIntent:
        builder = self._view.intent_builder
        ends = {peer: self._member(name, peer).end for peer in builder.peer_names(name, node)}
        tunnels = _updated_to(old_part.tunnels, ends) if old_part else ends
        part = builder.slice_part(name, node, self._view.mtu(name), self._member(name, node).endpoints, tunnels)
        return _reuse(old_part, part)

    def _refresh_peers(
        self, node: str, cached: _NodeIntent, old_parts: list[SliceIntent], new_parts: list[SliceIntent]
    ) -> None:
        """A change of a node touches all of its slices. So only the peers of the rebuilt slices can have changed."""
        names: set[str] = set()
        for part in old_parts:
            cached.tunnel_counts.subtract(part.tunnels.keys())
            names.update(part.tunnels)
        for part in new_parts:
            cached.tunnel_counts.update(part.tunnels.keys())
            names.update(part.tunnels)

        builder = self._view.intent_builder
        changes: dict[str, Peer | None] = {}
        for name in sorted(names):
            if cached.tunnel_counts[name]:
                changes[name] = _reuse(cached.peers.get(name), builder.peer(name, local_node=node))
            else:
                changes[name] = None
                del cached.tunnel_counts[name]
        cached.peers = with_changes(cached.peers, changes)


def _located_on(node: str, endpoints: EndpointTable[Endpoint], names: list[str]) -> dict[str, Endpoint | None]:
    """Each named endpoint as it appears on the node, or None if it is not there."""
    on_node = endpoints.names_on_node(node)
    return {name: endpoints.located_on(node, name) if name in on_node else None for name in names}


def _reuse(old: _Value | None, new: _Value) -> _Value:
    """The old object if the new one equals it, so that later comparisons need only look at identity."""
    return old if old is not None and old == new else new


def _updated_to(old: Mapping[str, _Value], new: Mapping[str, _Value]) -> Mapping[str, _Value]:
    """The contents of `new`, as a version of `old` that keeps its unchanged entries."""
    return with_changes(old, {key: new.get(key) for key in changed_keys(old, new)})
