"""Deltas: the difference between two versions of a record, from which the receiver rebuilds the newer one. No I/O.

A delta follows the record's type. It descends into models, mappings and long lists, so that it holds only the parts
that have changed, and a new field needs no code here. The receiver validates each part as it would in the whole record.
In the rebuilt record, every unchanged part is the same object as before, which makes the next comparison quick.
"""

import dataclasses
import functools
import itertools
import typing
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from pqslice.common.codec import ProtocolError
from pqslice.common.incremental import changed_keys, with_changes
from pqslice.controller.protocol.base import Record

MAX_ENTRIES = 1 << 17  # in one mapping or list, however many deltas have added to it
_MIN_LIST_LENGTH = 16  # a shorter list is sent whole

Whole = TypeVar("Whole")


class Delta(Record):
    """How one value has changed. Its parts are named by field, by key, or by position in a list."""

    put: dict[str, Any] = Field(default_factory=dict)  # the parts that are new or replaced, in their JSON form
    change: dict[str, "Delta"] = Field(default_factory=dict)  # the parts that have changed within
    remove: list[str] = Field(default_factory=list)

    @property
    def changed_parts(self) -> set[str]:
        return {*self.put, *self.change, *self.remove}


def between(old: Whole, new: Whole) -> Delta:
    """For the sender: the delta from one version of a model or dataclass to another."""
    record_type: type = type(new)
    return _fields_of(record_type).delta(old, new)


def apply(old: Whole, delta: Delta) -> Whole:
    """For the receiver: the version that results from a delta. Raises `ProtocolError` if the delta does not fit."""
    record_type: type = type(old)
    try:
        new: Whole = _fields_of(record_type).apply(old, delta)
    except ValidationError:
        raise ProtocolError("the other end sent a change that this version cannot read") from None
    return new


def reuse_unchanged(old: Whole, new: Whole) -> Whole:
    """Returns a value equal to `new`, in which each part that has not changed is the object from `old`."""
    return apply(old, between(old, new))


def _misfit() -> ProtocolError:
    return ProtocolError("the other end sent a change that does not fit what it sent before")


class _Part:
    """One field, or the keys, values or items of a collection: how such a value is sent, whole or as a delta."""

    def __init__(self, annotation: Any, constraints: Sequence[object] = ()) -> None:
        value_type = Annotated[annotation, *constraints] if constraints else annotation
        # An adapter for a model refuses a configuration, so the value goes into a tuple.
        self._adapter = TypeAdapter(tuple[value_type], config=ConfigDict(allow_inf_nan=False))  # type: ignore[valid-type]
        has_limit = any(hasattr(constraint, "max_length") for constraint in constraints)
        self._inside = None if has_limit else _inside_of(annotation)  # only a whole value is checked against a limit

    def dump(self, value: object) -> object:
        return self._adapter.dump_python((value,), mode="json", exclude_defaults=True)[0]

    def load(self, document: object) -> Any:
        return self._adapter.validate_python((document,))[0]

    def record_change(self, delta: Delta, name: str, old: Any, new: Any) -> None:
        """Adds to `delta` how this part, which is called `name` there, has changed."""
        inner = None
        if self._inside and old is not None and new is not None:
            inner = self._inside.delta(old, new)
        if inner is None:
            delta.put[name] = self.dump(new)
        else:
            delta.change[name] = inner

    def apply(self, old: Any, delta: Delta) -> Any:
        if self._inside is None or old is None:
            raise _misfit()
        return self._inside.apply(old, delta)


class _Fields:
    """The inside of a model or a dataclass."""

    def __init__(self, record_type: type) -> None:
        if issubclass(record_type, BaseModel):
            fields = record_type.model_fields
            self._parts = {name: _Part(field.annotation, field.metadata) for name, field in fields.items()}
        else:
            hints = typing.get_type_hints(record_type, include_extras=True)
            self._parts = {name: _Part(annotation) for name, annotation in hints.items()}

    def delta(self, old: Any, new: Any) -> Delta:
        delta = Delta()
        old_values = vars(old)
        new_values = vars(new)
        for name, part in self._parts.items():
            old_value = old_values[name]
            new_value = new_values[name]
            if old_value is not new_value and old_value != new_value:
                part.record_change(delta, name, old_value, new_value)
        return delta

    def apply(self, old: Any, delta: Delta) -> Any:
        """Like a whole message, a delta may have fields from a later release, which are ignored."""
        values = {}
        for name in delta.put.keys() & self._parts.keys():
            values[name] = self._parts[name].load(delta.put[name])
        for name in delta.change.keys() & self._parts.keys():
            values[name] = self._parts[name].apply(getattr(old, name), delta.change[name])
        if isinstance(old, BaseModel):
            return old.model_copy(update=values)
        return dataclasses.replace(old, **values)


class _Entries:
    """The inside of a mapping whose keys are strings."""

    def __init__(self, key_type: Any, value_type: Any) -> None:
        self._key = _Part(key_type)
        self._value = _Part(value_type)

    def delta(self, old: Mapping[str, object], new: Mapping[str, object]) -> Delta:
        delta = Delta()
        for key in changed_keys(old, new):
            if key in new:
                self._value.record_change(delta, key, old.get(key), new[key])
            else:
                delta.remove.append(key)
        return delta

    def apply(self, old: Mapping[str, object], delta: Delta) -> Mapping[str, object]:
        changes: dict[str, object] = dict.fromkeys(delta.remove)
        for key, document in delta.put.items():
            changes[self._key.load(key)] = self._value.load(document)
        for key, inner in delta.change.items():
            changes[key] = self._value.apply(old.get(key), inner)
        new = with_changes(old, changes)
        if len(new) > MAX_ENTRIES:
            raise _misfit()
        return new


class _Items:
    """The inside of a list. `remove` has positions in the old list, and `put` has positions in the new one."""

    def __init__(self, item_type: Any) -> None:
        self._item = _Part(item_type)

    def delta(self, old: list[object], new: list[object]) -> Delta | None:
        """Returns None if the list is better sent whole, or if the items that remain have changed their order."""
        if min(len(old), len(new)) < _MIN_LIST_LENGTH:
            return None
        try:
            kept = set(old).intersection(new)
        except TypeError:  # the items cannot be hashed
            return None
        if [item for item in old if item in kept] != [item for item in new if item in kept]:
            return None
        return Delta(
            remove=[str(position) for position, item in enumerate(old) if item not in kept],
            put={str(position): self._item.dump(item) for position, item in enumerate(new) if item not in kept},
        )

    def apply(self, old: list[object], delta: Delta) -> list[object]:
        removed = set(delta.remove)
        kept = [item for position, item in enumerate(old) if str(position) not in removed]
        length = len(kept) + len(delta.put)
        if length > MAX_ENTRIES:
            raise _misfit()
        remaining = iter(kept)
        new = []
        for position in map(str, range(length)):
            if position in delta.put:
                new.append(self._item.load(delta.put[position]))
            else:
                new.extend(itertools.islice(remaining, 1))
        if len(new) != length:
            raise _misfit()
        return new


@functools.cache
def _fields_of(record_type: type) -> _Fields:
    return _Fields(record_type)


def _inside_of(annotation: Any) -> _Fields | _Entries | _Items | None:
    """How a delta descends into a value of this type. None if such a value is always sent whole."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (UnionType, typing.Union):
        alternatives = [argument for argument in arguments if argument is not NoneType]
        return _inside_of(alternatives[0]) if len(alternatives) == 1 else None
    if origin in (dict, Mapping):
        return _Entries(*arguments)
    if origin is list:
        return _Items(*arguments)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and not _has_validators(annotation):
        return _fields_of(annotation)
    return None


def _has_validators(model: type[BaseModel]) -> bool:
    """A validator, as every section of a topology has, must see the whole model."""
    decorators = model.__pydantic_decorators__
    return bool(decorators.model_validators or decorators.field_validators)
