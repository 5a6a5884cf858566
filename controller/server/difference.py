"""What changed between two states, in the topology file's words. Pure."""

from collections.abc import Iterator
from typing import Any, Literal

from pqslice.common.derived import changed_keys
from pqslice.controller.protocol import Record
from pqslice.controller.server.state import State
from pqslice.controller.topology.model import Fabric, Json


class FieldChange(Record):
    field: str
    before: Any = None
    after: Any = None


class Change(Record):
    action: Literal["create", "update", "delete"]
    kind: Literal["fabric", "node", "slice"]
    name: str
    fields: list[FieldChange] = []


def between(before: State, after: State) -> list[Change]:
    changes = []
    old, new = before.shared, after.shared
    if old != new:
        for key in Fabric.model_fields:
            versions = [
                {key: each.spec.canonical().get(key), "managed_by": each.owners.get(key)} for each in (old, new)
            ]
            changes += _change("fabric", key, *versions)
    for name in sorted(changed_keys(before.nodes, after.nodes)):
        changes += _change("node", name, _node(before, name), _node(after, name))
    for name in sorted(changed_keys(before.slices, after.slices)):
        changes += _change("slice", name, _slice(before, name), _slice(after, name))
    return changes


def _node(state: State, name: str) -> Json | None:
    record = state.nodes.get(name)
    return record.spec.canonical() | {"managed_by": record.managed_by} if record else None


def _slice(state: State, name: str) -> Json | None:
    record, defaults = state.slices.get(name), state.shared.spec.defaults
    if record is None:
        return None
    chassis = {"chassis": record.chassis} if record.chassis else {}
    return record.spec.resolved(defaults).canonical() | {"managed_by": record.managed_by} | chassis


def _change(
    kind: Literal["fabric", "node", "slice"], name: str, before: Json | None, after: Json | None
) -> list[Change]:
    if before == after:
        return []
    if before is None or after is None:
        return [Change(action="delete" if before else "create", kind=kind, name=name)]
    return [Change(action="update", kind=kind, name=name, fields=list(_fields("", before, after)))]


def _fields(path: str, before: Any, after: Any) -> Iterator[FieldChange]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _fields(f"{path}.{key}" if path else key, before.get(key), after.get(key))
    elif before != after:
        yield FieldChange(field=path, before=before, after=after)
