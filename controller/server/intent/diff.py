"""Describes the difference between two states, with the topology file's keys. No I/O.

The result is the plan that a user sees, and the list of changes in an audit entry.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pqslice.common.incremental import changed_keys
from pqslice.controller.model.section import Json
from pqslice.controller.model.topology import Defaults, Fabric
from pqslice.controller.protocol.base import Record
from pqslice.controller.server.store.records import FabricRecord, NodeRecord, TenantRecord
from pqslice.controller.server.store.state import State

Kind = Literal["fabric", "node", "tenant", "slice"]


class FieldChange(Record):
    """One changed value. `field` is a path like `security.kem`."""

    field: str
    before: Any = None
    after: Any = None


class Change(Record):
    """A node, tenant, slice or fabric-wide key that is created, updated or deleted."""

    action: Literal["create", "update", "delete"]
    kind: Kind
    name: str
    fields: list[FieldChange] = []


class Unreached(Record):
    """A slice that a change of the defaults does not affect, because the slice has its own value for that setting."""

    slice: str
    field: str
    value: Any


def unreached_slices(before: State, after: State) -> list[Unreached]:
    """For each default that changed, the slices that state a different value of their own."""
    if before.fabric == after.fabric:
        return []
    old_defaults = before.fabric_record.spec.defaults.all_settings()
    new_defaults = after.fabric_record.spec.defaults.all_settings()
    changed_paths = changed_keys(old_defaults, new_defaults)
    if not changed_paths:
        return []
    unreached = []
    for name, record in sorted(after.slices.items()):
        stated = record.spec.explicit_settings()
        for path in changed_paths:
            if path in stated and stated[path] != new_defaults.get(path):
                unreached.append(Unreached(slice=name, field=path, value=stated[path]))
    return unreached


def changes_between(before: State, after: State) -> list[Change]:
    """The changes to fabric-wide keys, nodes, tenants and slices, in that order."""
    changes = list(_fabric_changes(before.fabric_record, after.fabric_record))
    for name in sorted(changed_keys(before.nodes, after.nodes)):
        changes += _compare("node", name, _document(before.nodes.get(name)), _document(after.nodes.get(name)))
    for name in sorted(changed_keys(before.tenants, after.tenants)):
        changes += _compare("tenant", name, _document(before.tenants.get(name)), _document(after.tenants.get(name)))
    for name in sorted(changed_keys(before.slices, after.slices)):
        changes += _slice_changes(before, after, name)
    return changes


class EndpointName(NamedTuple):
    slice_name: str
    name: str


def changed_attachments(before: State, after: State) -> Iterator[EndpointName]:
    """The attached endpoints that have come or gone. They are no part of the topology, and so of no plan."""
    for slice_name in sorted(changed_keys(before.slices, after.slices)):
        old = before.slices[slice_name].endpoints.attached if slice_name in before.slices else {}
        new = after.slices[slice_name].endpoints.attached if slice_name in after.slices else {}
        for name in sorted(changed_keys(old, new)):
            yield EndpointName(slice_name, name)


def document_of(state: State, kind: Kind, name: str) -> Json | None:
    """A whole node, tenant or slice, or None if it does not exist. This is audited for a create or delete."""
    if kind == "slice":
        return _slice_document(state, name)
    return _document(state.nodes.get(name) if kind == "node" else state.tenants.get(name))


def _fabric_changes(old: FabricRecord, new: FabricRecord) -> Iterator[Change]:
    if old == new:
        return
    old_values = old.spec.canonical()
    new_values = new.spec.canonical()
    for key in Fabric.model_fields:
        old_document = {key: old_values.get(key), "managed_by": old.owners.get(key)}
        new_document = {key: new_values.get(key), "managed_by": new.owners.get(key)}
        inheritance_changes: Iterable[FieldChange] = ()
        if key == "defaults":
            inheritance_changes = _inheritance_changes(old.spec.defaults, new.spec.defaults, prefix="defaults.")
        yield from _compare("fabric", key, old_document, new_document, inheritance_changes)


def _slice_changes(before: State, after: State, name: str) -> list[Change]:
    old = before.slices.get(name)
    new = after.slices.get(name)
    if old is None or new is None:
        return [Change(action="create" if new else "delete", kind="slice", name=name, fields=[])]
    endpoints = changed_keys(old.spec.endpoints, new.spec.endpoints)
    inheritance_changes = _inheritance_changes(old.spec, new.spec)
    old_document = _slice_document(before, name, only_endpoints=endpoints)
    new_document = _slice_document(after, name, only_endpoints=endpoints)
    return _compare("slice", name, old_document, new_document, inheritance_changes)


def _inheritance_changes(before: Defaults, after: Defaults, prefix: str = "") -> Iterator[FieldChange]:
    """The settings that were inherited and are now stated, or the reverse, described as if each kept its value."""
    old = before.explicit_settings()
    new = after.explicit_settings()
    for path in sorted(old.keys() ^ new.keys()):
        value = old[path] if path in old else new[path]
        inherited = f"{value} (by default)"
        yield FieldChange(field=prefix + path, before=old.get(path, inherited), after=new.get(path, inherited))


def _document(record: NodeRecord | TenantRecord | None) -> Json | None:
    if record is None:
        return None
    return record.spec.canonical() | {"managed_by": record.managed_by}


def _slice_document(state: State, name: str, only_endpoints: Iterable[str] | None = None) -> Json | None:
    record = state.slices.get(name)
    if record is None:
        return None
    spec = record.spec
    if only_endpoints is not None:
        spec = spec.with_endpoints({key: spec.endpoints[key] for key in only_endpoints if key in spec.endpoints})
    document = spec.resolved(state.fabric_record.spec.defaults).canonical() | {"managed_by": record.managed_by}
    if record.chassis:
        document["chassis"] = record.chassis
    return document


def _compare(
    kind: Kind, name: str, before: Json | None, after: Json | None, inheritance_changes: Iterable[FieldChange] = ()
) -> list[Change]:
    """Compares two versions of one object, where None means that it does not exist. Returns one change or none."""
    if before is None:
        return [Change(action="create", kind=kind, name=name)]
    if after is None:
        return [Change(action="delete", kind=kind, name=name)]
    fields = list(_field_changes("", before, after))
    # A setting is listed only once, so skip one whose value, or whose whole section, has changed as well.
    listed_prefixes = tuple(f"{change.field}." for change in fields)
    fields += [change for change in inheritance_changes if not f"{change.field}.".startswith(listed_prefixes)]
    if not fields:
        return []
    return [Change(action="update", kind=kind, name=name, fields=fields)]


def _field_changes(path: str, before: Any, after: Any) -> Iterator[FieldChange]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            inner_path = f"{path}.{key}" if path else key
            yield from _field_changes(inner_path, before.get(key), after.get(key))
    elif before != after:
        yield FieldChange(field=path, before=before, after=after)
