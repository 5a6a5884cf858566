"""Keeps the cost of a change in proportion to its size, by reusing what was computed from unchanged entries.

The mappings here are never changed in place. `with_changes` makes the next version of one, and `changed_keys` tells
two versions apart. A value of None always stands for a missing entry.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from pqslice.common.tables import Table

Key = TypeVar("Key", bound=Hashable)
Source = TypeVar("Source")
Value = TypeVar("Value")

MIN_TRACKED_ENTRIES = 32  # comparing all entries of a smaller mapping is as quick as tracking its changes
MAX_TRACKED_STEPS = 64


class _Step(NamedTuple, Generic[Key]):
    """One call of `with_changes`."""

    from_version: object
    keys: tuple[Key, ...]


class _TrackedDict(dict[Key, Value]):
    """A dict that knows in which keys it may differ from its latest ancestors. It does not keep them alive."""

    __slots__ = ("steps", "version")
    version: object
    steps: tuple[_Step[Key], ...]  # the oldest first

    def keys_touched_since(self, version: object) -> Iterable[Key] | None:
        """Returns None if no ancestor that this dict remembers has the version."""
        for index in reversed(range(len(self.steps))):
            if self.steps[index].from_version is version:
                return dict.fromkeys(key for step in self.steps[index:] for key in step.keys)
        return None


def with_changes(base: Mapping[Key, Value], changes: Mapping[Key, Value | None]) -> Mapping[Key, Value]:
    """Returns a copy of `base` with these entries set, or removed if their value is None.

    The result is `base` itself if it already has those very objects. Otherwise it is a dict that remembers the
    changes, so that `changed_keys` need not look at its other entries. Copying those takes about 10 ns each.
    """
    if not changes:
        return base
    effective = {key: value for key, value in changes.items() if base.get(key) is not value}
    if not effective:
        return base
    result: dict[Key, Value]
    if len(base) + len(effective) < MIN_TRACKED_ENTRIES:
        result = dict(base)
    else:
        result = _TrackedDict(base)
        result.version = object()
        result.steps = ()
        if isinstance(base, _TrackedDict):
            result.steps = (*base.steps, _Step(base.version, tuple(effective)))[-MAX_TRACKED_STEPS:]
    for key, value in effective.items():
        if value is None:
            del result[key]
        else:
            result[key] = value
    return result


def changed_keys(before: Mapping[Key, object], after: Mapping[Key, object]) -> list[Key]:
    """The keys that were added or changed, and then those that were removed.

    If `with_changes` has made `after` from `before`, or both are copies of one `Table`, this looks only at the changes.
    Otherwise it looks at every entry, which is still fast if unchanged values are the same objects.
    """
    if before is after:
        return []
    if not before or not after:
        return list(after or before)
    if isinstance(before, Table) and isinstance(after, Table):
        return after.changed_since(before)
    touched = None
    if isinstance(before, _TrackedDict) and isinstance(after, _TrackedDict):
        touched = after.keys_touched_since(before.version)
    if touched is not None:
        before = {key: before[key] for key in touched if key in before}
        after = {key: after[key] for key in touched if key in after}

    changed = []
    for key, value in after.items():
        old_value = before.get(key)
        if old_value is not value and old_value != value:
            changed.append(key)
    removed = [key for key in before if key not in after]
    return changed + removed


class IncrementalMap(Generic[Key, Source, Value]):
    """A cache that derives one value from each entry of a source mapping, and derives it again only if needed.

    The caller must never change a source mapping in place. `values` is replaced, and never changed in place either.
    """

    def __init__(self) -> None:
        self.values: Mapping[Key, Value] = {}
        self._sources: Mapping[Key, Source] = {}
        self._context: object = None

    def update(
        self,
        sources: Mapping[Key, Source],
        derive: Callable[[Key, Source], Value | None],
        context: object = None,
        also: Iterable[Key] = (),
    ) -> list[Key]:
        """Brings `values` up to date with `sources`. Returns the keys that were derived again or removed.

        `derive` may read more than its arguments. An input that affects all entries belongs in `context`: if that
        changes, all values are derived again. If an input of only some entries has changed, pass their keys as `also`.
        If `derive` returns None, `values` has no entry for the key.
        """
        has_same_context = context is self._context or context == self._context
        invalidated = also if has_same_context else sources
        stale = changed_keys(self._sources, sources)
        stale += (key for key in invalidated if key in sources)
        stale = list(dict.fromkeys(stale))
        changes = {key: derive(key, sources[key]) if key in sources else None for key in stale}
        self.values = with_changes(self.values, changes)
        self._sources = sources
        self._context = context
        return stale
