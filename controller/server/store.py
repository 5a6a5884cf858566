"""The state in OVSDB: mirrored in memory, and changed by compare-and-set with a durable commit."""

import asyncio
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from pqslice.common.errors import Fatal, Unavailable
from pqslice.common.tasks import Changes
from pqslice.controller.server.state import FORMAT, KINDS, State
from pqslice.ovs import ovsdb
from pqslice.ovs.ovsdb import Outdated, OvsdbError, Row

DATABASE = "pqslice"
SCHEMA = Path(__file__).with_name("store.ovsschema")
MIRROR_TIMEOUT = 10

Result = TypeVar("Result")


class Store:
    def __init__(self, changes: Changes) -> None:
        self.state = State()
        self._changes, self._turn = changes, asyncio.Lock()
        self._connection: ovsdb.Connection | None = None
        self._rows: dict[str, tuple[str, str]] = {}  # by UUID, the kind and key
        self._uuids: dict[tuple[str, str], str] = {}
        self._sequence = -1

    @property
    def ready(self) -> bool:
        return self._connection is not None

    async def follow(self, socket: Path) -> None:
        """Until the connection is lost. The last state stays readable."""
        try:
            async with ovsdb.connect(socket, DATABASE) as connection:
                self._rows, self._uuids = {}, {}
                await connection.monitor({"Head": ["sequence"], "Record": ["kind", "key", "document"]}, self._update)
                self._connection = connection
                self._changes.announce()
                await connection.until_lost()
        finally:
            self._connection = None

    async def change(self, edit: Callable[[State], Result], dry_run: bool = False) -> tuple[Result, State]:
        """`edit` works on a draft, and runs again if another server wrote first. Returns the state it made."""
        async with self._turn:
            while True:
                before, sequence, draft = self.state, self._sequence, self.state.draft()
                result = edit(draft)
                operations = list(writes(before, draft, self._uuids))
                if dry_run or not operations:
                    return result, draft
                if await self._commit(sequence, operations):
                    return result, draft

    async def _commit(self, sequence: int, operations: list[Row]) -> bool:
        if self._connection is None:
            raise Unavailable("the store is not reachable, and nothing was changed; try again")
        head: Row = {"table": "Head", "where": []}
        unchanged = {"timeout": 0, "columns": ["sequence"], "until": "==", "rows": [{"sequence": sequence}]}
        advance = {"op": "update", **head, "row": {"sequence": sequence + 1}}
        committed = True
        try:
            await self._connection.transact(
                {"op": "wait", **head, **unchanged}, advance, *operations, {"op": "commit", "durable": True}
            )
        except Outdated:
            committed = False
        except OvsdbError as error:
            raise Unavailable(f"the store did not confirm the change ({error}); look, then try again") from None
        if not await self._changes.until(lambda: self._sequence > sequence, MIRROR_TIMEOUT):
            raise Unavailable("the store has stopped sending updates; look, then try again")
        return committed

    def _update(self, update: ovsdb.Update) -> None:
        state = self.state.draft() if self._rows else State()
        for uuid, row in sorted(update.get("Record", {}).items(), key=lambda item: item[1] is not None):
            if row is None:
                kind, key = self._rows.pop(uuid)
                del self._uuids[kind, key], getattr(state, kind)[key]
            else:
                self._rows[uuid], self._uuids[row["kind"], row["key"]] = (row["kind"], row["key"]), uuid
                _read_into(state, row)
        for row in update.get("Head", {}).values():
            self._sequence = row["sequence"] if row else self._sequence
        if not state.meta or state.head.format > FORMAT:
            raise Fatal("the store is empty, or was written by a later version of pqslice; upgrade this server")
        self.state = state
        self._changes.announce()


def _read_into(state: State, row: Row) -> None:
    """Going on without a record would delete what it stands for from the nodes."""
    try:
        getattr(state, row["kind"])[row["key"]] = KINDS[row["kind"]].model_validate_json(row["document"])
    except (AttributeError, KeyError, ValidationError):
        raise Fatal(f"the store's record {row['kind']}/{row['key']} is damaged or of a later version") from None


def writes(before: State, after: State, uuids: dict[tuple[str, str], str]) -> Iterator[Row]:
    for kind in KINDS:
        old, new = getattr(before, kind), getattr(after, kind)
        for key in old.keys() - new.keys():
            yield {"op": "delete", "table": "Record", "where": [["_uuid", "==", ["uuid", uuids[kind, key]]]]}
        for key, record in new.items():
            if record is old.get(key):
                continue
            row = {"kind": kind, "key": key, "document": record.model_dump_json(exclude_unset=True)}
            if key not in old:
                yield {"op": "insert", "table": "Record", "row": row}
            elif row["document"] != old[key].model_dump_json(exclude_unset=True):
                where = [["_uuid", "==", ["uuid", uuids[kind, key]]]]
                yield {"op": "update", "table": "Record", "where": where, "row": row}


def first_transaction(state: State) -> str:
    return json.dumps(
        [DATABASE, {"op": "insert", "table": "Head", "row": {"sequence": 0}}, *writes(State(), state, {})]
    )
