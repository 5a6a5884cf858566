"""Mappings that are cheap to copy and to compare with their copies, however large they are.

The server never changes its state in place: a change edits a copy, and other code finds out what has changed by
comparing two versions. With a `dict`, both steps take time for every entry. With a `Table`, they take time only for the
entries that changed lately. Where a real `dict` is needed, as in a message, use `incremental.with_changes`.
"""

import itertools
import math
from collections.abc import (
    Callable,
    Hashable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    ValuesView,
)
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, overload

Key = TypeVar("Key", bound=Hashable)
Group = TypeVar("Group", bound=Hashable)
Value = TypeVar("Value")
Default = TypeVar("Default")

_MIN_RECENT_CHANGES = 16  # a table keeps this many changes apart from its base, plus the square root of its size
_ABSENT: Any = object()


# These two are not frozen, because a frozen dataclass takes three times as long to create, and tables are many.
@dataclass(slots=True)
class _Base(Generic[Key, Value]):
    """The entries that a table shares with its copies. They never change."""

    entries: dict[Key, Value]
    id: object
    # Where this base came from. An ID stands in for the earlier base, so that the earlier one can be freed.
    parent_id: object = None
    changed_since_parent: tuple[Key, ...] = ()


@dataclass(slots=True)
class _Layers(Generic[Key, Value]):
    """A table's contents: the base, without the keys in `removed`, and then with the entries in `written`."""

    base: _Base[Key, Value]
    removed: dict[Key, None]
    written: dict[Key, Value]

    def merged(self) -> dict[Key, Value]:
        """All entries, in order. The caller must not change the result."""
        if not self.removed and not self.written:
            return self.base.entries
        entries = dict(self.base.entries)
        for key in self.removed:
            del entries[key]
        entries.update(self.written)
        return entries

    def keys_touched_since(self, base_id: object) -> Iterable[Key]:
        """The keys that may differ from those of this base, or of its parent."""
        older = () if base_id is self.base.id else self.base.changed_since_parent
        return itertools.chain(older, self.written, self.removed)

    def keys_that_may_differ(self, other: "_Layers[Key, Any]") -> list[Key]:
        """Only the keys that were touched since both had the same base, if that was recently enough to know."""
        if self is other:
            return []
        for base_id in (self.base.id, self.base.parent_id):
            if base_id is not None and base_id in (other.base.id, other.base.parent_id):
                keys = dict.fromkeys(
                    itertools.chain(self.keys_touched_since(base_id), other.keys_touched_since(base_id))
                )
                ours, theirs = self.written, other.written
                break
        else:
            ours, theirs = self.merged(), other.merged()
            keys = dict.fromkeys(itertools.chain(ours, theirs))
        return [key for key in keys if key not in ours or ours[key] is not theirs.get(key, _ABSENT)]


_EMPTY: _Layers[Any, Any] = _Layers(_Base({}, id=object()), removed={}, written={})


class Table(MutableMapping[Key, Value]):
    """A mapping that behaves like a `dict`, order included, and whose copies share their unchanged entries.

    Looking up, setting and deleting an entry take constant time. Iterating first builds a `dict` of all entries.
    A table that is no longer changed may be read from any thread.
    """

    __slots__ = ("_layers", "_length", "_owns_layers")

    def __init__(self, entries: Mapping[Key, Value] | Iterable[tuple[Key, Value]] = ()) -> None:
        self._layers: _Layers[Key, Value] = _EMPTY
        self._owns_layers = False  # False while a copy may share them
        initial = dict(entries.items() if isinstance(entries, Table) else entries)
        self._length = len(initial)
        if initial:
            self._layers = _Layers(_Base(initial, id=object()), _EMPTY.removed, _EMPTY.written)

    @classmethod
    def copy_of(cls, entries: Mapping[Key, Value]) -> Self:
        """A table with these entries, which is a cheap copy if they are in a table already."""
        return entries.copy() if isinstance(entries, cls) else cls(entries)

    def copy(self) -> Self:
        layers = self._layers
        if len(layers.written) + len(layers.removed) > _MIN_RECENT_CHANGES + math.isqrt(len(layers.base.entries)):
            changed = tuple(layers.keys_touched_since(layers.base.id))
            base = _Base(layers.merged(), id=object(), parent_id=layers.base.id, changed_since_parent=changed)
            self._layers = _Layers(base, _EMPTY.removed, _EMPTY.written)
        self._owns_layers = False
        duplicate = object.__new__(type(self))
        duplicate._layers = self._layers
        duplicate._length = self._length
        duplicate._owns_layers = False
        return duplicate

    def changed_since(self, earlier: "Table[Key, Any]") -> list[Key]:
        """The keys that were added or changed, and then those that were removed."""
        changed = []
        removed = []
        for key in self._layers.keys_that_may_differ(earlier._layers):
            old_value = earlier.get(key, _ABSENT)
            new_value = self.get(key, _ABSENT)
            if old_value is new_value:
                continue
            if new_value is _ABSENT:
                removed.append(key)
            elif old_value is _ABSENT or old_value != new_value:
                changed.append(key)
        return changed + removed

    @overload
    def get(self, key: Key, /) -> Value | None: ...
    @overload
    def get(self, key: Key, default: Value, /) -> Value: ...
    @overload
    def get(self, key: Key, default: Default, /) -> Value | Default: ...
    def get(self, key: Key, default: Any = None, /) -> Any:
        layers = self._layers
        value = layers.written.get(key, _ABSENT)
        if value is not _ABSENT:
            return value
        return default if key in layers.removed else layers.base.entries.get(key, default)

    def __getitem__(self, key: Key) -> Value:
        layers = self._layers
        if key in layers.written:
            return layers.written[key]
        if key in layers.removed:
            raise KeyError(key)
        return layers.base.entries[key]

    def __contains__(self, key: object) -> bool:
        layers = self._layers
        return key in layers.written or (key in layers.base.entries and key not in layers.removed)

    def __setitem__(self, key: Key, value: Value) -> None:
        if key not in self:
            self._length += 1
        self._own_layers().written[key] = value

    def __delitem__(self, key: Key) -> None:
        if key not in self:
            raise KeyError(key)
        self._length -= 1
        layers = self._own_layers()
        layers.written.pop(key, None)
        if key in layers.base.entries:
            layers.removed[key] = None

    def _own_layers(self) -> _Layers[Key, Value]:
        if not self._owns_layers:
            shared = self._layers
            self._layers = _Layers(shared.base, dict(shared.removed), dict(shared.written))
            self._owns_layers = True
        return self._layers

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Key]:
        return iter(self._layers.merged())

    def __reversed__(self) -> Iterator[Key]:
        """Unlike the other ways to iterate, this finds its first keys without visiting every entry."""
        layers = self._layers
        for key in reversed(layers.written):
            if key not in layers.base.entries or key in layers.removed:
                yield key
        for key in reversed(layers.base.entries):
            if key not in layers.removed:
                yield key

    def keys(self) -> KeysView[Key]:
        return self._layers.merged().keys()

    def values(self) -> ValuesView[Value]:
        return self._layers.merged().values()

    def items(self) -> ItemsView[Key, Value]:
        return self._layers.merged().items()

    def clear(self) -> None:
        for key in self:
            del self[key]

    def __or__(self, other: Mapping[Key, Value]) -> Self:
        duplicate = self.copy()
        duplicate.update(other)
        return duplicate

    def __ror__(self, other: Mapping[Key, Value]) -> dict[Key, Value]:
        return {**other, **self._layers.merged()}

    def __ior__(self, other: Mapping[Key, Value]) -> Self:
        self.update(other)
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Table):
            return len(self) == len(other) and not self.changed_since(other)
        if isinstance(other, dict):
            return len(self) == len(other) and self._layers.merged() == other
        return NotImplemented

    def __reduce__(self) -> tuple[type[Self], tuple[dict[Key, Value]]]:
        return type(self), (self._layers.merged(),)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._layers.merged()!r})"


class Index(Generic[Group, Key]):
    """Keys in groups, such as slices' names by node. Like a table, it is cheap to copy and to compare.

    A group is a table that serves as an ordered set. It exists while it has keys. Copies of an index share a group
    until one of them changes it.
    """

    __slots__ = ("_own_groups", "groups")

    def __init__(self, pairs: Iterable[tuple[Group, Key]] = ()) -> None:
        groups: dict[Group, dict[Key, bool]] = {}
        for group, key in pairs:
            groups.setdefault(group, {})[key] = True
        self.groups: Table[Group, Table[Key, bool]] = Table((group, Table(keys)) for group, keys in groups.items())
        self._own_groups: dict[Group, Table[Key, bool]] = {}  # those that no copy shares

    def copy(self) -> Self:
        self._own_groups = {}
        duplicate = object.__new__(type(self))
        duplicate.groups = self.groups.copy()
        duplicate._own_groups = {}
        return duplicate

    def __getitem__(self, group: Group) -> Table[Key, bool]:
        """The group's keys, which the caller must not change. A group that does not exist is empty."""
        return self.groups.get(group, _NO_KEYS)

    def add(self, group: Group, key: Key) -> None:
        self._own_group(group)[key] = True

    def remove(self, group: Group, key: Key) -> None:
        keys = self._own_group(group)
        del keys[key]
        if not keys:
            del self.groups[group]
            del self._own_groups[group]

    def _own_group(self, group: Group) -> Table[Key, bool]:
        if group not in self._own_groups:
            self._own_groups[group] = self.groups[group] = self[group].copy()
        return self._own_groups[group]


_NO_KEYS: Table[Any, bool] = Table()


class IndexedTable(Table[Key, Value]):
    """A table whose entries can also be found by what they hold, as with a database's secondary index."""

    __slots__ = ("_groupings", "_indexes")

    def __init__(self, entries: Mapping[Key, Value] | Iterable[tuple[Key, Value]] = ()) -> None:
        super().__init__(entries)
        self._indexes: dict[Callable[[Value], Iterable[Any]], Index[Any, Key]] = {}
        # All copies share this list. So an index that was needed in a discarded draft is not built for each new draft.
        self._groupings: list[Callable[[Value], Iterable[Any]]] = []

    def index(self, groups_of: Callable[[Value], Iterable[Group]]) -> Index[Group, Key]:
        """The keys by group, where the module-level function `groups_of` names the groups that a value is in.

        The first call visits every entry. From then on, the table and its copies keep the index up to date.
        """
        index = self._indexes.get(groups_of)
        if index is None:
            index = Index((group, key) for key, value in self.items() for group in groups_of(value))
            self._indexes = self._indexes | {groups_of: index}
            if groups_of not in self._groupings:
                self._groupings.append(groups_of)
        return index

    def copy(self) -> Self:
        duplicate = super().copy()
        duplicate._groupings = self._groupings
        duplicate._indexes = {}
        for groups_of in self._groupings:
            duplicate._indexes[groups_of] = self.index(groups_of).copy()
        return duplicate

    def __setitem__(self, key: Key, value: Value) -> None:
        self._update_indexes(key, value)
        super().__setitem__(key, value)

    def __delitem__(self, key: Key) -> None:
        self._update_indexes(key, _ABSENT)
        super().__delitem__(key)

    def _update_indexes(self, key: Key, value: Value) -> None:
        if not self._indexes:
            return
        old_value = self.get(key, _ABSENT)
        for groups_of, index in self._indexes.items():
            old_groups = {} if old_value is _ABSENT else dict.fromkeys(groups_of(old_value))
            new_groups = {} if value is _ABSENT else dict.fromkeys(groups_of(value))
            for group in old_groups:
                if group not in new_groups:
                    index.remove(group, key)
            for group in new_groups:
                if group not in old_groups:
                    index.add(group, key)


class Totals(Generic[Key]):
    """Running totals by key, like a `Counter` that is cheap to copy."""

    __slots__ = ("nonzero",)

    def __init__(self) -> None:
        self.nonzero: Table[Key, int] = Table()

    def copy(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.nonzero = self.nonzero.copy()
        return duplicate

    def __getitem__(self, key: Key) -> int:
        return self.nonzero.get(key, 0)

    def add(self, key: Key, amount: int) -> None:
        if total := self[key] + amount:
            self.nonzero[key] = total
        else:
            self.nonzero.pop(key, None)

    def add_all(self, amounts: Mapping[Key, int]) -> None:
        for key, amount in amounts.items():
            self.add(key, amount)

    def subtract_all(self, amounts: Mapping[Key, int]) -> None:
        for key, amount in amounts.items():
            self.add(key, -amount)
