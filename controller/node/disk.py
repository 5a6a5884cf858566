"""What a node keeps on disk. None of it is a traffic key."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import ValidationError

from pqslice.common.errors import PqsliceError
from pqslice.common.files import write_private
from pqslice.controller.protocol import BackendKind, Intent, Record
from pqslice.controller.topology.model import Node
from pqslice.pqc.identity import Identity

Saved = TypeVar("Saved", bound=Record)


class Enrolment(Record):
    format: Literal[1] = 1
    servers: list[str] = []


class Numbers(Record):
    """Small numbers for names, given in rotation so that a freed one rests for as long as it can."""

    given: dict[str, int] = {}
    last: int = 0

    def assign(self, names: Collection[str], available: range) -> "Numbers":
        """A number that is freed here is not given out again by the same call, unless nothing else is left."""
        given = {name: number for name, number in self.given.items() if name in names}
        if len(given) == len(names) == len(self.given):
            return self
        in_use, resting, last = set(given.values()), set(self.given.values()), self.last
        free = sorted(set(available) - in_use, key=lambda number: (number in resting, number <= self.last, number))
        for name, last in zip((name for name in names if name not in given), free, strict=False):
            given[name] = last
        return Numbers(given=given, last=last)


class Memory(Record):
    """What lets a new controller recognise the work of the last one."""

    format: Literal[1] = 1
    node: Node | None = None
    backend: BackendKind | None = None
    tags: Numbers = Numbers()
    slices: Numbers = Numbers()


class Disk:
    _FILES: Mapping[type[Record], str] = {
        Enrolment: "enrolment.json",
        Intent: "intent.json",
        Memory: "memory.json",
    }

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.identity_file = directory / "identity.pem"

    def identity(self) -> Identity:
        if not self.identity_file.exists():
            raise PqsliceError(f"this node has not joined ({self.directory} has no identity); run `pqslice join`")
        return Identity.load(self.identity_file)

    def load(self, kind: type[Saved]) -> Saved:
        file = self.directory / self._FILES[kind]
        try:
            return kind.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return kind()
        except ValidationError:
            raise PqsliceError(f"{file} is damaged or from a later version; upgrade, or remove the file") from None

    def save(self, record: Record) -> None:
        write_private(self.directory / self._FILES[type(record)], record.model_dump_json().encode())
