"""Compares each draft that an in-process server keeps after its commit with what it would have read from the store."""

import contextlib
from collections.abc import Mapping

import pytest
from pydantic import BaseModel

from pqslice.common.incremental import changed_keys
from pqslice.controller.server.store.database import Store


def plain(value):
    """Shows the type of every part, because a list in place of a tuple would later look like a change."""
    if isinstance(value, BaseModel):
        return type(value), {name: plain(part) for name, part in vars(value).items()}
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [plain(part) for part in value]
    return type(value), value


@contextlib.contextmanager
def checked():
    differences = []
    result_of_own_commit = Store._result_of_own_commit

    def compare_with_the_rows(store, deleted, written):
        draft = result_of_own_commit(store, deleted, written)
        if draft is not None:
            for kind, read in vars(store._read_changes(deleted, written)).items():
                kept = getattr(draft, kind)
                for key in {*changed_keys(getattr(store.state, kind), kept), *changed_keys(kept, read)}:
                    if plain(kept.get(key)) != plain(read.get(key)):
                        differences.append((plain(kept.get(key)), plain(read.get(key))))
        return draft

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "_result_of_own_commit", compare_with_the_rows)
        yield
    for kept, read in differences:
        assert kept == read
