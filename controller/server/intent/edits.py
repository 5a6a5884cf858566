"""What each kind of request does to a draft of the state. No I/O.

These functions only record what was asked for. `allocation.py` then checks the draft and completes it.

Every node, tenant, slice and fabric-wide key has a manager: the API, one topology file, or OVN. Each edit names its
manager in `owner`, and may change what another manager has only with `adopt`, which takes the object over.
"""

import secrets
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pqslice.common.errors import Clash, Conflict, Problem
from pqslice.controller.model.parsing.reader import input_error
from pqslice.controller.model.section import Json
from pqslice.controller.model.topology import Defaults, Endpoint, Fabric, Slice, Tenant, Topology, in_reading_order
from pqslice.controller.server.intent import removals
from pqslice.controller.server.store.records import (
    MANAGED_BY_KUBERNETES,
    MANAGED_BY_OVN,
    SINGLETON_KEY,
    FabricRecord,
    NodeRecord,
    OperatorsPart,
    SliceRecord,
    TenantRecord,
)
from pqslice.controller.server.store.state import State

_FILE_PREFIX = "file:"  # with a topology file's `name` appended, the manager of what that file declares


def _managed_elsewhere(path: tuple[str, ...], manager: str) -> Clash:
    return Clash(path, f"is managed by {manager}; change it there, or take it over with --adopt (?adopt=true)")


def put_slice(
    draft: State,
    name: str,
    spec: Slice,
    owner: str,
    adopt: bool,
    by_tenant: bool = False,
    restated: Collection[str] = (),
) -> None:
    """Creates or replaces a slice.

    `restated` has the paths of the settings that an operator's request names. Those settings become the operators' even
    if their values do not change.
    """
    record = draft.slices.get(name)
    if record is None:
        record = SliceRecord.create(secrets.token_hex(16), spec, managed_by=owner)
        if by_tenant:
            record = record.model_copy(update={"said_by_operators": OperatorsPart()})
        draft.slices[name] = record
        return

    is_same_spec = _is_same_spec(record.spec, spec, draft.fabric_record.spec.defaults)
    is_same_manager = record.managed_by == owner
    if not is_same_manager and not adopt:
        if is_same_spec:
            return
        raise Conflict([_managed_elsewhere(("slices", name), record.managed_by)])
    if is_same_spec and is_same_manager:
        if restated and not by_tenant:
            draft.slices[name] = record.as_edit_by_operator(record, restated)
        return

    _check_not_attached(record, name, spec.endpoints)
    edited = record.with_spec(spec)
    if spec.ovn != record.spec.ovn:
        edited = edited.model_copy(update={"chassis": []})
    draft.slices[name] = _with_author(edited, record, owner, by_tenant=by_tenant, restated=restated)


def put_endpoint(
    draft: State, slice_name: str, name: str, spec: Endpoint | None, owner: str, adopt: bool, by_tenant: bool = False
) -> None:
    """Adds or replaces one endpoint of a slice, or removes it if `spec` is None. No other endpoint is visited."""
    record = draft.slices[slice_name]
    if spec is None and name in record.endpoints.attached:  # it is not the manager's, so any writer may remove it
        draft.slices[slice_name] = record.with_endpoints({name: None})
        return
    _check_not_attached(record, slice_name, [name])
    is_same_spec = record.spec.endpoints.get(name) == spec
    if record.managed_by == owner or not adopt:
        if is_same_spec:
            return
        if record.managed_by != owner:
            raise Conflict([_managed_elsewhere(("slices", slice_name), record.managed_by)])
    edited = record.with_endpoints({name: record.endpoints.record_for(name, spec) if spec else None})
    draft.slices[slice_name] = _with_author(edited, record, owner, by_tenant=by_tenant)


def _check_not_attached(record: SliceRecord, slice_name: str, names: Collection[str]) -> None:
    for name in names:
        if name in record.endpoints.attached:
            cause = f"is a container's endpoint, which {record.endpoints[name].spec.node} has attached"
            raise Conflict([Clash(("slices", slice_name, "endpoints", name), f"{cause}; choose another name")])


def _with_author(
    edited: SliceRecord, original: SliceRecord, owner: str, *, by_tenant: bool, restated: Collection[str] = ()
) -> SliceRecord:
    """Records who has edited a slice: its manager, and whether a tenant or an operator wrote the differences."""
    if by_tenant:
        edited = edited.as_edit_by_tenant(original)
    elif original.managed_by == owner:
        edited = edited.as_edit_by_operator(original, restated)
    else:  # an operator who adopts a slice becomes the author of all of it
        edited = edited.model_copy(update={"said_by_operators": None})
    return edited.model_copy(update={"managed_by": owner})


def _is_same_spec(old: Slice, new: Slice, defaults: Defaults) -> bool:
    """Whether both specs state the same settings, and describe the same slice."""
    return (
        old.explicit_settings() == new.explicit_settings()
        and old.resolved(defaults).canonical() == new.resolved(defaults).canonical()
    )


def delete_slice(draft: State, name: str, owner: str, adopt: bool) -> None:
    manager = draft.slices[name].managed_by
    if manager != owner and not adopt:
        raise Conflict([_managed_elsewhere(("slices", name), manager)])
    del draft.slices[name]


def request_rekey(draft: State, name: str) -> None:
    """Makes the nodes rekey every tunnel of the slice when they receive the next revision."""
    draft.update_slice(name, rekey_demand=draft.revision + 1)


def put_tenant(draft: State, name: str, spec: Tenant, owner: str, adopt: bool) -> None:
    """Creates or replaces a tenant. The tenant's slices lose their endpoints on ports that are no longer granted."""
    record = draft.tenants.get(name)
    if record and record.managed_by != owner and not adopt:
        if record.spec != spec:
            raise Conflict([_managed_elsewhere(("tenants", name), record.managed_by)])
        return
    removals.withdraw_ports(draft, name, kept=spec.ports)
    new_record = TenantRecord(spec=spec, managed_by=owner)
    if record != new_record:
        draft.tenants[name] = new_record


def delete_tenant(draft: State, name: str, owner: str, adopt: bool) -> None:
    manager = draft.tenants[name].managed_by
    if manager != owner and not adopt:
        raise Conflict([_managed_elsewhere(("tenants", name), manager)])
    removals.remove_tenant(draft, name)


@dataclass(frozen=True)
class _Leftovers:
    """The names of what a topology file once declared and no longer does."""

    nodes: list[str]
    tenants: list[str]
    slices: list[str]

    def describe(self) -> list[str]:
        return [
            *(f"node {name}" for name in self.nodes),
            *(f"tenant {name}" for name in self.tenants),
            *(f"slice {name}" for name in self.slices),
        ]


def apply_topology(draft: State, topology: Topology, prune: bool, adopt: bool) -> list[str]:
    """Applies a topology file, and reports all of its conflicts in one error.

    What the file once declared and no longer does is deleted with `prune`. Without `prune` it stays, and is returned as
    a list of lines like "slice red".
    """
    owner = _FILE_PREFIX + topology.name

    def no_longer_declared(
        stored: Mapping[str, NodeRecord | TenantRecord | SliceRecord], declared: Collection[str]
    ) -> list[str]:
        return [name for name, record in stored.items() if record.managed_by == owner and name not in declared]

    leftovers = _Leftovers(
        nodes=no_longer_declared(draft.nodes, topology.nodes),
        tenants=no_longer_declared(draft.tenants, topology.tenants),
        slices=no_longer_declared(draft.slices, topology.slices),
    )
    keeps_old_nodes = bool(leftovers.nodes) and not prune
    problems = _apply_fabric_keys(draft, topology, owner, adopt=adopt, keeps_old_nodes=keeps_old_nodes)
    problems += _apply_nodes(draft, topology, owner, adopt=adopt)
    for name, slice_spec in topology.slices.items():
        try:
            put_slice(draft, name, slice_spec, owner, adopt)
        except Conflict as conflict:
            problems += conflict.problems
    for name, tenant_spec in topology.tenants.items():
        try:
            put_tenant(draft, name, tenant_spec, owner, adopt)
        except Conflict as conflict:
            problems += conflict.problems
    if prune:
        problems += _prune(draft, leftovers)
    if problems:
        raise input_error(problems)
    return [] if prune else leftovers.describe()


def _apply_nodes(draft: State, topology: Topology, owner: str, *, adopt: bool) -> list[Problem]:
    problems: list[Problem] = []
    for name, node in topology.nodes.items():
        record = draft.nodes.get(name)
        if record is None:
            draft.nodes[name] = NodeRecord(spec=node, managed_by=owner)
            continue
        is_changed = record.spec.resolved() != node.resolved()
        is_same_manager = record.managed_by == owner
        if not is_same_manager and not adopt:
            if is_changed:
                problems.append(_managed_elsewhere(("nodes", name), record.managed_by))
        elif is_changed or not is_same_manager:
            draft.nodes[name] = NodeRecord(spec=node, managed_by=owner)
    return problems


def _prune(draft: State, leftovers: _Leftovers) -> Iterator[Problem]:
    for name in leftovers.slices:
        del draft.slices[name]
    for name in leftovers.tenants:
        removals.remove_tenant(draft, name)
    for node in leftovers.nodes:
        slices_on_node = [name for name, record in draft.slices.items() if node in record.spec.nodes]
        if slices_on_node:
            message = f"{node} cannot be pruned while the slice {slices_on_node[0]} has an endpoint on it"
            yield Clash(("nodes",), message)
        removals.forget_node(draft, node)


def _apply_fabric_keys(
    draft: State, topology: Topology, owner: str, *, adopt: bool, keeps_old_nodes: bool
) -> list[Problem]:
    """Applies the fabric-wide keys. A file manages the keys that it sets, and gives up those that it omits."""
    stored = draft.fabric_record
    desired = {key: getattr(topology, key) for key in Fabric.model_fields}
    if keeps_old_nodes and stored.owners.get("links") == owner:
        desired |= _underlay_with_old_nodes(topology, stored.spec)

    empty_fabric = Fabric()
    problems: list[Problem] = []
    new_values = {}
    managers = dict(stored.owners)
    for key, value in desired.items():
        is_omitted = _is_same_value(key, value, getattr(empty_fabric, key))
        is_changed = not _is_same_value(key, value, getattr(stored.spec, key))
        if managers.get(key, owner) != owner:
            if is_omitted:
                continue
            if not adopt:
                if is_changed:
                    problems.append(_managed_elsewhere((key,), managers[key]))
                continue
        managers.pop(key, None)
        if not is_omitted:
            managers[key] = owner
        if is_changed:
            new_values[key] = value
    if new_values or managers != stored.owners:
        draft.fabric[SINGLETON_KEY] = FabricRecord(spec=stored.spec.model_copy(update=new_values), owners=managers)
    return problems


def _underlay_with_old_nodes(topology: Topology, stored: Fabric) -> dict[str, object]:
    """The file's `links` and `switches`, plus the stored ones that a node needs which the file no longer declares."""
    declared_names = {*topology.nodes, *topology.switches}
    declared_pairs = {frozenset(link.between) for link in topology.links}
    old_links = [
        link
        for link in stored.links
        if not declared_names.issuperset(link.between) and frozenset(link.between) not in declared_pairs
    ]
    old_switches = [switch for switch in stored.switches if switch not in declared_names]
    return {"links": [*topology.links, *old_links], "switches": [*topology.switches, *old_switches]}


def _is_same_value(key: str, first: Any, second: Any) -> bool:
    """Compares two values of the fabric-wide key `key`."""
    if key == "defaults":  # stating a built-in value matters here, because a stated default limits tenants
        return bool(first.explicit_settings() == second.explicit_settings())
    if first == second:
        return True
    return Fabric.model_construct(**{key: first}).canonical() == Fabric.model_construct(**{key: second}).canonical()


def merge_patch(target: Any, patch: Any) -> Any:
    """Applies a JSON merge patch (RFC 7396), and returns the result. Neither argument is changed."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def export(state: State, only: str | None = None) -> Json:
    """Returns everything that was declared, as a topology file's document, without OVN's and Kubernetes' slices.

    `only` is the name of a topology file, and limits the tenants and slices to those that the file manages.
    """

    def is_selected(manager: str) -> bool:
        return not only or manager == _FILE_PREFIX + only

    document = {key: value for key, value in state.fabric_record.spec.declared().items() if value}
    document["version"] = 1
    document["name"] = only or _main_file_name(state)
    document["nodes"] = {name: record.spec.declared() for name, record in sorted(state.nodes.items())}
    tenants = {
        name: record.spec.declared() for name, record in sorted(state.tenants.items()) if is_selected(record.managed_by)
    }
    if tenants:
        document["tenants"] = tenants
    document["slices"] = {
        name: record.spec.declared()
        for name, record in sorted(state.slices.items())
        if is_selected(record.managed_by) and record.managed_by not in (MANAGED_BY_OVN, MANAGED_BY_KUBERNETES)
    }
    return in_reading_order(document)


def _main_file_name(state: State) -> str:
    """The name of the topology file that manages the most nodes."""
    managers = sorted(record.managed_by for record in state.nodes.values())
    if not managers:
        return "pqslice"
    return max(managers, key=managers.count).removeprefix(_FILE_PREFIX)
