"""The base class of every section of a topology, and helpers for a section's JSON form."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field, model_validator

from pqslice.common.errors import MAX_PROBLEMS
from pqslice.common.frozen_model import FrozenModel
from pqslice.controller.model.values import Name

Json = dict[str, Any]
KeyPath = tuple[str | int, ...]  # the keys and list indexes that lead to a value, like ("links", 0, "mtu")

Entry = TypeVar("Entry")
# Validation of these collections stops at the first wrong entry. Each pydantic error takes a kilobyte, and YAML aliases
# can repeat a mistake a million times. `parsing/schema_errors.py` finds the later mistakes, up to a limit.
ByName = Annotated[dict[Name, Entry], Field(fail_fast=True)]
ListOf = Annotated[list[Entry], Field(fail_fast=True)]


class Section(FrozenModel):
    """A mapping in a topology file or a request's body. A section is immutable, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _treat_null_as_absent(cls, data: Any) -> Any:
        """A key without a value counts as not given, and a section without a value as empty."""
        if data is None:
            return {}
        if not isinstance(data, dict):
            return data
        if len(data) > MAX_PROBLEMS:
            data = cls._drop_excess_unknown_keys(data)
        if None in data.values():
            return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        return data

    @classmethod
    def _drop_excess_unknown_keys(cls, data: Json) -> Json:
        """Each unknown key costs an error, so this keeps only a few more of them than are ever reported."""
        valid = {key: data[key] for key in cls.model_fields if key in data}
        first_keys = dict(itertools.islice(data.items(), MAX_PROBLEMS + len(valid) + 1))
        return first_keys | valid

    def declared(self) -> Json:
        """Only the keys that the user gave, with their values in canonical spelling."""
        return self.model_dump(mode="json", exclude_unset=True)

    def canonical(self) -> Json:
        """Every key that has a value, including defaults, in canonical spelling."""
        return self.model_dump(mode="json", exclude_none=True)


def flatten(document: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested mappings: yields each value other than None, with a dotted path like `security.kem`."""
    for key, value in document.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def unflatten(by_path: Json) -> Json:
    """Builds nested mappings from values with dotted paths like `security.kem`."""
    document: Json = {}
    for path, value in by_path.items():
        *parent_keys, key = path.split(".")
        parent = document
        for parent_key in parent_keys:
            parent = parent.setdefault(parent_key, {})
        parent[key] = value
    return document
