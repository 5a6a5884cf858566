"""`View`: everything that is computed from one state, such as resolved slices, MTUs and nodes' intents. No I/O.

A view that is built from an earlier view shares its tables, and recomputes only what differs between the two states. So
a change costs the same in a fabric of any size. A view without an earlier one starts from the empty fabric.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pqslice.common.incremental import changed_keys
from pqslice.common.tables import IndexedTable, Table, Totals
from pqslice.controller.model.topology import Client, Defaults, Node, Shape, Slice, Tenant, Topology
from pqslice.controller.model.validation.admission import MtuFit, booked_bandwidth, fit_mtu
from pqslice.controller.model.validation.claims import Claims
from pqslice.controller.model.validation.slice_change import SliceChange
from pqslice.controller.model.validation.underlay import Underlay, tenant_mtu
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.protocol.report import NodeFacts
from pqslice.controller.server.intent.intent_builder import IntentBuilder
from pqslice.controller.server.store.records import FabricRecord, JoinedNode, NodeRecord, SliceRecord, TenantRecord
from pqslice.controller.server.store.state import State

DEFAULT_UNDERLAY_MTU = 1500
MIN_UPLINK_MTU = 692  # the smallest that carries the smallest `mtu` a slice may have, over IPv4 and over IPv6


class _OvnSlice(Slice):
    """A slice on an OVN logical switch. Its members include the nodes that the switch has to reach."""

    chassis: list[str]

    @property
    def members(self) -> list[str]:
        return sorted({*super().members, *self.chassis})


def _effective_spec(record: SliceRecord, defaults: Defaults) -> Slice:
    """The slice's spec with the defaults, the allocated ports, all edge clients and OVN's nodes filled in."""
    spec = record.spec.resolved(defaults).with_endpoints(record.endpoints.effective)
    if spec.ovn:
        spec = _OvnSlice.model_construct(**dict(spec), chassis=record.chassis)
    if spec.clients:
        members = dict(spec.clients.members)
        for name, client in record.seats.items():
            members[name] = members.get(name, Client()).model_copy(update={"ip": client.ip})
        clients = spec.clients.model_copy(update={"members": members})
        spec = spec.model_copy(update={"clients": clients})
    return spec


def _nodes_of(spec: Slice) -> list[str]:
    return sorted(spec.nodes)


def _planning_inputs(member: JoinedNode | None) -> tuple[object, ...]:
    """What a joined node's slices and peers depend on. Its other facts, such as its VFs, change no intent."""
    if member is None:
        return ()
    return (member.fingerprint, member.facts and (member.facts.backend, member.facts.uplink_mtu))


def _allocations(record: SliceRecord) -> tuple[object, ...]:
    """What a slice's nodes need from its record, apart from its spec."""
    return (record.vni, record.addresses, record.mtu, record.rekey_demand, record.seats)


def _use_of(spec: Slice | None) -> dict[tuple[str, str], int]:
    """What a slice counts against its tenant's `limits`. Edge clients count as endpoints."""
    if spec is None or not spec.tenant:
        return {}
    endpoint_count = len(spec.endpoints) + (len(spec.clients.members) if spec.clients else 0)
    amounts = {"slices": 1, "endpoints": endpoint_count, "guaranteed": spec.guaranteed}
    return {(spec.tenant, limit): amount for limit, amount in amounts.items()}


class _Source(NamedTuple):
    """The records that a view was computed from. A draft may be edited further, so these are copies."""

    fabric: FabricRecord
    nodes: Mapping[str, NodeRecord]
    tenants: Mapping[str, TenantRecord]
    members: Mapping[str, JoinedNode]
    slices: Mapping[str, SliceRecord]

    @classmethod
    def of(cls, state: State) -> "_Source":
        return cls(
            fabric=state.fabric_record,
            nodes=Table.copy_of(state.nodes),
            tenants=Table.copy_of(state.tenants),
            members=Table.copy_of(state.members),
            slices=Table.copy_of(state.slices),
        )


class View:
    """One state, with the topology, MTUs and totals that follow from it. Do not change its tables.

    `topology` has every node and slice with its defaults and allocations filled in.
    """

    def __init__(self, state: State, earlier: "View | None" = None) -> None:
        self.state = state
        self._source = _Source.of(state)
        old_source = earlier._source if earlier else _Source.of(State())

        self._nodes: Table[str, Node] = earlier._nodes.copy() if earlier else Table()
        self._tenants: Table[str, Tenant] = earlier._tenants.copy() if earlier else Table()
        self._slices: IndexedTable[str, Slice] = earlier._slices.copy() if earlier else IndexedTable()
        # What each node has reported about its machine. A node that has not reported is missing from both.
        self.facts: Table[str, NodeFacts] = earlier.facts.copy() if earlier else Table()
        self.uplink_mtus: Table[str, int] = earlier.uplink_mtus.copy() if earlier else Table()
        self.claims: Claims = earlier.claims.copy() if earlier else Claims()  # what all slices take
        # By tenant and key of `limits`.
        self.tenant_use: Totals[tuple[str, str]] = earlier.tenant_use.copy() if earlier else Totals()
        # Two caches, by `Slice.shape`.
        self._mtu_fits: dict[Shape, MtuFit | None] = {}
        self._largest_fitting_mtus: dict[Shape, int] = {}

        self.has_new_clashes = False  # whether a slice takes something that is not free

        self._update_nodes_and_tenants(old_source)
        tables = {"nodes": self._nodes, "tenants": self._tenants, "slices": self._slices}
        self.topology: Topology
        self.underlay: Underlay
        if earlier and old_source.fabric == state.fabric_record:
            self.topology = earlier.topology.model_copy(update=tables)
            self.underlay = earlier.underlay
        else:
            self.topology = Topology.model_construct(name="", **dict(state.fabric_record.spec)).model_copy(
                update=tables
            )
            self.underlay = Underlay(self.topology)

        self._update_slices(old_source)
        if earlier:
            self._update_totals(earlier.underlay, self.slice_changes_since(earlier).values())
        else:
            new_slices = [SliceChange.between(name, None, spec) for name, spec in self._slices.items()]
            self._update_totals(self.underlay, new_slices)

    def _update_nodes_and_tenants(self, old_source: _Source) -> None:
        state = self.state
        for name in changed_keys(old_source.nodes, state.nodes):
            if name in state.nodes:
                self._nodes[name] = state.nodes[name].spec.resolved()
            else:
                del self._nodes[name]
        for name in changed_keys(old_source.tenants, state.tenants):
            if name in state.tenants:
                self._tenants[name] = state.tenants[name].spec
            else:
                del self._tenants[name]
        for name in changed_keys(old_source.members, state.members):
            member = state.members.get(name)
            if member and member.facts:
                self.facts[name] = member.facts
                self.uplink_mtus[name] = member.facts.uplink_mtu
            elif name in self.facts:
                del self.facts[name]
                del self.uplink_mtus[name]

    def _update_slices(self, old_source: _Source) -> None:
        records = self.state.slices
        defaults = self.topology.defaults
        names = changed_keys(old_source.slices, records)
        if old_source.fabric.spec.defaults is not defaults and old_source.fabric.spec.defaults != defaults:
            names += records
        for name in dict.fromkeys(names):
            if name in records:
                self._slices[name] = _effective_spec(records[name], defaults)
            else:
                del self._slices[name]

    def _update_totals(self, old_underlay: Underlay, changes: Iterable[SliceChange]) -> None:
        """A draft may have clashes. They are only noted here, and `draft_checks.py` refuses such a draft."""
        changes = list(changes)
        for change in changes:
            self.claims.release(change, old_underlay)
        for change in changes:
            if self.claims.take(change, self._nodes):
                self.has_new_clashes = True
            self.tenant_use.subtract_all(_use_of(change.old))
            self.tenant_use.add_all(_use_of(change.new))
            if change.new and not change.only_endpoints:
                self.claims.booked.add_all(booked_bandwidth(change.new, self.underlay))

    def follow_allocations(self) -> None:
        """Makes this the view of its draft again, after edits that `topology` does not show, such as a new VNI."""
        self._source = _Source.of(self.state)

    @property
    def slices_on(self) -> Mapping[str, Mapping[str, object]]:
        """The names of each node's slices, as an ordered set. A node without slices is missing."""
        return self._slices.index(_nodes_of).groups

    def redeclared_nodes_since(self, earlier: "View") -> set[str]:
        """The nodes that the topology has gained or lost, or whose keys or paths through the underlay have changed."""
        nodes = set(changed_keys(earlier._nodes, self._nodes))
        if self.underlay is not earlier.underlay:
            rerouted = self.underlay.nodes_with_other_paths(earlier.underlay)
            nodes.update(self._nodes if rerouted is None else rerouted)
        return nodes

    def slice_changes_since(self, earlier: "View", *, include_reported: bool = True) -> dict[str, SliceChange]:
        """The slices that are new, changed or deleted, and then those that a change of one of their nodes touches.

        Without `include_reported`, a node's new key or facts do not count as a change of the node.
        """
        old_records = earlier._source.slices
        records = self._source.slices
        nodes = self.redeclared_nodes_since(earlier)
        if include_reported:
            for node in changed_keys(earlier._source.members, self._source.members):
                if _planning_inputs(earlier._source.members.get(node)) != _planning_inputs(
                    self.state.members.get(node)
                ):
                    nodes.add(node)
        touched: dict[str, object] = {}  # an ordered set
        for node in sorted(nodes):
            touched.update(self.slices_on.get(node, {}).items())

        names = changed_keys(old_records, records)
        if self.topology.defaults is not earlier.topology.defaults:
            names += changed_keys(earlier._slices, self._slices)
        changes = {}
        for name in dict.fromkeys([*names, *touched]):
            old_record = old_records.get(name)
            record = records.get(name)
            is_reallocated = bool(old_record and record and _allocations(old_record) != _allocations(record))
            change = SliceChange.between(
                name,
                earlier._slices.get(name),
                self._slices.get(name),
                is_context_changed=name in touched or is_reallocated,
            )
            if old_record and record and old_record.id != record.id:  # another slice has taken the name
                endpoints = list(dict.fromkeys([*old_record.endpoints, *record.endpoints]))
                change = dataclasses.replace(change, endpoints=endpoints, has_same_settings=False, only_endpoints=False)
            changes[name] = change
        return changes

    def has_same_fabric_as(self, other: "View") -> bool:
        """Whether both views have the same nodes and fabric-wide keys, which every slice may depend on."""
        return self.state.fabric == other.state.fabric and self.state.nodes == other.state.nodes

    def mtu_fit(self, name: str) -> MtuFit | None:
        """The largest MTU that the slice's uplinks and links can carry now, and which of them is the bottleneck."""
        spec = self.topology.slices[name]
        shape = spec.shape
        if shape not in self._mtu_fits:
            self._mtu_fits[shape] = fit_mtu(spec, self.topology, self.underlay, self.uplink_mtus)
        return self._mtu_fits[shape]

    def mtu(self, name: str) -> int:
        """The slice's MTU: the one that it states, or else the pinned one, lowered to suit its IKEv2 gateways."""
        spec = self.topology.slices[name]
        if spec.mtu:
            return spec.mtu
        underlay_limit = self.state.slices[name].mtu or self.largest_fitting_mtu(name)
        if not spec.gateways:
            return underlay_limit
        return min(underlay_limit, *(gateway.mtu for gateway in spec.gateways.values()))

    def largest_fitting_mtu(self, name: str) -> int:
        """The MTU that the slice would get if it were created now.

        An uplink that is too small for any slice is ignored here. Status warns of it.
        """
        spec = self.topology.slices[name]
        shape = spec.shape
        if shape not in self._largest_fitting_mtus:
            self._largest_fitting_mtus[shape] = self._find_largest_fitting_mtu(spec)
        return self._largest_fitting_mtus[shape]

    def _find_largest_fitting_mtu(self, spec: Slice) -> int:
        nodes = spec.members
        ip_version = self.topology.nodes[nodes[0]].address.version if nodes else 4
        usable_uplinks = {
            node: self.uplink_mtus[node] for node in nodes if self.uplink_mtus.get(node, 0) >= MIN_UPLINK_MTU
        }
        limits = []
        if fit := fit_mtu(spec, self.topology, self.underlay, usable_uplinks):
            limits.append(fit.mtu)
        if len(nodes) == 1:  # the slice has no path yet, but every later path starts with one of this node's links
            limits += [tenant_mtu(link.mtu, ip_version) for link in self.underlay.links_of(nodes[0])]
        return min(limits, default=tenant_mtu(DEFAULT_UNDERLAY_MTU, ip_version))

    @functools.cached_property
    def intent_builder(self) -> IntentBuilder:
        return IntentBuilder(self.state, self.topology, self.underlay, self.facts)

    def intent(self, node: str) -> Intent:
        """Builds the node's whole intent anew. `IntentCache` gives the same, and builds only what has changed."""
        mtus = {name: self.mtu(name) for name in self.slices_on.get(node, {})}
        return self.intent_builder.whole_intent(node, mtus)
