"""The store's client: mirrors the OVSDB database in memory, and changes it by compare-and-set.

The database has two tables. `Record` has a row for each record. `Head` has one row with a sequence number, which every
transaction checks and increments. So a transaction fails if another server has written since this server last read.
The changes that one server is asked for at the same time share a transaction; see `write_queue.py`.
Servers that write at the same time take turns; see `turns.py`.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

from pqslice.common import formats
from pqslice.common.errors import Fatal, Unavailable, describe_error
from pqslice.common.notifications import ChangeNotifier
from pqslice.common.tasks import run_until_first_ends
from pqslice.controller.server.store import rows, runs, transactions
from pqslice.controller.server.store.integrity import ProgressNote
from pqslice.controller.server.store.records import Token
from pqslice.controller.server.store.state import State
from pqslice.controller.server.store.store_format import RECORD_TYPES, from_documents, latest_format, read_record
from pqslice.controller.server.store.transactions import Documents, RowUuids
from pqslice.controller.server.store.turns import Turns
from pqslice.controller.server.store.write_queue import Batch, Write
from pqslice.ovs.client import ovsdb
from pqslice.ovs.client.ovsdb import OvsdbError, Row, WriteConflict, WriteFailed

log = logging.getLogger(__name__)

DATABASE_NAME = "pqslice"
SCHEMA = Path(__file__).with_name("store.ovsschema")
ELECTION_TIMEOUT = 6  # seconds that a change waits for the cluster to have a quorum
COMMIT_TIMEOUT = 20  # seconds

Result = TypeVar("Result")


class _Commit(NamedTuple):
    """A transaction that this server has sent."""

    before: State
    documents: Documents
    after: State


class Store:
    """The latest `State` of the database, and the way to change it."""

    def __init__(self, changes: ChangeNotifier, progress: ProgressNote) -> None:
        """`changes` is notified whenever the state, the connection or the cluster's quorum changes."""
        self.state = State()
        self.is_leader = False  # of the RAFT cluster; a standalone store is its own leader
        self._changes = changes
        self._write_lock = asyncio.Lock()  # lets this server make one commit at a time
        self._queue: deque[Write] = deque()
        self._writer: asyncio.Task[None] | None = None  # runs while the queue has writes
        self._turns = Turns()
        self._has_started_run = False

        self._connection: ovsdb.Connection | None = None
        self._has_quorum = False
        self._is_clustered = False
        self._awaits_snapshot = True  # whether the next update holds the whole database
        self._rows: dict[str, Row] = {}  # the `Record` table, by UUID
        self._uuids: RowUuids = {}
        self._sequence = -1  # the sequence number that `state` corresponds to
        self._last_commit: _Commit | None = None

        self._progress = progress
        self._progress_lock = asyncio.Lock()
        self._highest_sequence = progress.read_sequence() or 0  # ever seen by this server, also before a restart
        self._saved_sequence = -1
        self._saved_tokens: Mapping[str, Token] | None = None

    @property
    def is_loaded(self) -> bool:
        """Whether `state` has been read from the database at least once."""
        return bool(self.state.meta)

    @property
    def is_ready(self) -> bool:
        """Whether the database is connected and has a quorum."""
        return self._connection is not None and self._has_quorum

    @property
    def has_old_format(self) -> bool:
        """Whether the database is still in an older format, for servers that are not yet upgraded.

        The records in `state` are always migrated to the newest format.
        """
        return self.state.head.format < latest_format()

    @property
    def has_lost_changes(self) -> bool:
        """Whether the database lacks changes that this server has already seen.

        Either the database was replaced by an older copy, or it has yet to catch up with its cluster. In both cases
        nothing may act on `state`.
        """
        return self._sequence < self._highest_sequence

    async def follow(self, socket: Path) -> None:
        """Keeps `state` up to date until the connection is lost. The last state stays readable after that."""
        try:
            async with ovsdb.connect(socket, DATABASE_NAME) as connection:
                self._awaits_snapshot = True
                await connection.upgrade_schema(json.loads(SCHEMA.read_text()))
                cluster_columns = {"Database": ["name", "connected", "leader", "model"]}
                await connection.monitor(cluster_columns, self._handle_cluster_update, "_Server")
                store_columns = {"Head": ["sequence"], "Record": ["kind", "key", "document"]}
                await connection.monitor(store_columns, self._handle_update)
                self._connection = connection
                self._changes.notify()
                await run_until_first_ends(connection.until_lost(), self._keep_saving_progress())
        finally:
            self._connection = None
            self._changes.notify()

    async def change(
        self, edit: Callable[[State], Result], dry_run: bool = False, in_any_format: bool = False
    ) -> tuple[Result, State]:
        """Calls `edit` on a draft of the state, and commits the draft durably. Returns `edit`'s result and the draft.

        The draft may hold other callers' changes that will be committed together with this one, so `edit` must read the
        draft and not `state`. If another server commits first, `edit` is called again on a new draft.

        While the database is in an older format, a change is refused unless it has `in_any_format`: that is for records
        that no migration touches.
        """
        return await self.change_from(lambda _before, draft: edit(draft), dry_run=dry_run, in_any_format=in_any_format)

    async def change_from(
        self, edit: Callable[[State, State], Result], *, dry_run: bool, in_any_format: bool, confirm: bool = False
    ) -> tuple[Result, State]:
        """Like `change`, but `edit` first gets the state that the draft was copied from.

        A cluster's member may lag, so an edit that changes nothing here may still change the cluster's state. With
        `confirm`, such an edit is committed too, and so runs again if this server was behind.
        """
        if dry_run:
            if self.has_lost_changes:
                raise _unreachable_error()
            draft = self.state.draft()
            return edit(self.state, draft), draft
        if not self.is_ready and not await self._changes.wait_until(lambda: self.is_ready, ELECTION_TIMEOUT):
            raise _unreachable_error()

        write = Write(
            partial(self._run_edit, edit, in_any_format=in_any_format), must_be_confirmed=confirm and self._is_clustered
        )
        self._queue.append(write)
        if self._writer is None or self._writer.done():
            # A task of its own, so that a caller that is cancelled does not take the rest of its batch with it.
            self._writer = asyncio.create_task(self._write_queue())
        return await write.reply

    def _run_edit(
        self, edit: Callable[[State, State], Result], before: State, draft: State, *, in_any_format: bool
    ) -> Result:
        if self.has_lost_changes or not self.is_ready:
            raise _unreachable_error()
        result = edit(before, draft)
        if self.has_old_format:
            if not in_any_format and draft != before:
                raise Unavailable("the store waits for every server to be upgraded, and nothing was changed")
        elif not self._has_started_run:
            is_first_new_revision = before.revision == self.state.revision and draft.revision != before.revision
            if is_first_new_revision:
                runs.start_run(draft, before.revision)
        return result

    async def _write_queue(self) -> None:
        while self._queue:
            await self._wait_for_turn()
            async with self._write_lock:
                batch = Batch(self._queue, self.state)
                try:
                    await self._write_batch(batch)
                except Exception as error:  # it is raised again in each caller's task
                    batch.fail(error)
            await asyncio.sleep(0)  # a batch that needs no commit has not let any other task run

    async def _write_batch(self, batch: Batch) -> None:
        """Commits a batch and answers its callers, or puts its writes back into the queue."""
        sequence = self._sequence
        starts_run = batch.state.meta != self.state.meta and batch.state.head.run != self.state.head.run
        try:
            documents = self._documents_to_write(batch.state)
        except ValueError:
            if len(batch) == 1:
                raise
            batch.put_back(one_by_one=True)  # so that only the write that is to blame fails
            return
        release_turn = [transactions.delete(uuid) for uuid in self._turns.finished_tickets()]
        if documents or batch.must_be_confirmed:
            operations = list(transactions.write(documents, self._uuids))
            attempt_seconds = time.monotonic() - batch.started
            self._last_commit = _Commit(self.state, documents, batch.state)
            if not await self._commit(sequence, operations + release_turn) and not self._has_stored(documents):
                log.debug("another server committed first; repeating the change", extra={"sequence": sequence})
                await self._ask_for_turn(attempt_seconds)
                batch.put_back()
                return
            self._has_started_run |= starts_run
            _log_commit(batch, operations)
        elif self._turns.has_ticket:
            await self._write_tickets(release_turn)
        batch.answer()

    async def _wait_for_turn(self) -> None:
        seconds_until_turn = self._turns.seconds_until_turn
        while seconds_until_turn() > 0:  # a ticket's expiry is not notified
            await self._changes.wait_until(lambda: seconds_until_turn() <= 0, seconds_until_turn())

    async def _ask_for_turn(self, attempt_seconds: float) -> None:
        # A server of the previous release could not read a ticket.
        if not self._turns.has_ticket and not self.has_old_format:
            await self._write_tickets([self._turns.request_operation(self._sequence, attempt_seconds)])

    async def _write_tickets(self, operations: list[Row]) -> None:
        """A failure is ignored, because nothing but fairness depends on tickets."""
        if self._connection:
            with contextlib.suppress(OvsdbError):
                await self._connection.transact(*operations, timeout=ELECTION_TIMEOUT)

    def _documents_to_write(self, state: State) -> Documents:
        documents = transactions.to_json(rows.changed_rows(self.state, state))
        return {row: document for row, document in documents.items() if document != self._stored_document(*row)}

    def _stored_document(self, kind: str, key: str) -> str | None:
        uuid = self._uuids.get((kind, key))
        return self._rows[uuid]["document"] if uuid else None

    async def accept_loss(self, edit: Callable[[State, set[str] | None], None]) -> None:
        """If the database has lost changes, commits `edit` so that the server can continue from what is left.

        `edit` gets a draft, and the IDs of the tokens that were valid before the loss, if those are known. A cluster
        member that only has yet to catch up cannot commit this, because its sequence number is not the cluster's.
        """
        async with self._write_lock:
            if self.has_lost_changes and self.is_ready:
                draft = self.state.draft()
                edit(draft, self._progress.read_token_ids())
                await self._commit(
                    self._sequence, list(transactions.write(self._documents_to_write(draft), self._uuids))
                )

    async def migrate(self) -> None:
        """If the database is in an older format, rewrites every record in the newest one, in one transaction."""
        async with self._write_lock:
            if self.has_old_format:
                draft = self.state.draft()
                draft.update_head(format=latest_format())
                delete_all: Row = {"op": "delete", "table": "Record", "where": []}
                await self._commit(self._sequence, [delete_all, *transactions.insert_all(draft)])

    def _has_stored(self, documents: Documents) -> bool:
        """Whether the transaction that wrote these documents was committed after all.

        After an election the new leader runs a transaction again, and that second run fails its compare-and-set against
        the first. Another server may have rewritten some of the records since, but no other has the same audit entries.
        """
        matches = {row: document == self._stored_document(*row) for row, document in documents.items()}
        has_audit_entry = any(matches[row] for row, document in documents.items() if row[0] == "audit" and document)
        return has_audit_entry or (bool(matches) and all(matches.values()))

    async def _commit(self, sequence: int, operations: list[Row]) -> bool:
        """Commits the operations if the database is still at `sequence`, and returns whether it was.

        In both cases `state` has moved past `sequence` when this returns.
        """
        if self._connection is None or not self.is_ready:
            raise _unreachable_error()
        next_sequence = max(sequence, self._highest_sequence) + 1
        transaction = transactions.compare_and_set(sequence, next_sequence, operations)
        is_committed = True
        try:
            await self._connection.transact(*transaction, timeout=COMMIT_TIMEOUT)
        except WriteConflict:
            is_committed = False
        except WriteFailed:  # `ovsdb-server` gives no cause
            cure = "free some space on its disk, if that is full"
            raise Unavailable(f"the store cannot write, and nothing was changed; {cure}") from None
        except OvsdbError as error:
            raise Unavailable(f"the store did not confirm the change ({error}); look, then try again") from None
        if not await self._changes.wait_until(lambda: self._sequence > sequence, COMMIT_TIMEOUT):
            raise Unavailable("the store has stopped sending updates; look, then try again")
        await self._save_progress()
        return is_committed

    async def _keep_saving_progress(self) -> NoReturn:
        """Saves the progress after every update, which covers the changes that other servers commit."""
        while True:
            change_count = self._changes.count
            await self._save_progress()
            if self._changes.count == change_count:
                await self._changes.wait_for_change()

    async def _save_progress(self) -> None:
        """Writes the sequence number and the valid tokens beside the database, so that a later loss is noticed."""
        async with self._progress_lock:
            sequence = self._sequence
            if self.has_lost_changes or sequence == self._saved_sequence:
                return
            tokens = self.state.tokens
            try:
                await asyncio.to_thread(self._progress.write_sequence, sequence)
                if tokens != self._saved_tokens:
                    valid_ids = [
                        token_id for token_id, token in tokens.items() if not (token.spent_by or token.is_suspended)
                    ]
                    await asyncio.to_thread(self._progress.write_token_ids, valid_ids)
                self._saved_sequence = sequence
                self._saved_tokens = tokens
            except OSError as error:  # only a warning, because the change itself is stored
                log.warning("cannot save the store's sequence number: %s", describe_error(error))

    def _handle_cluster_update(self, update: ovsdb.Update) -> None:
        for row in update.get("Database", {}).values():
            if row and row["name"] == DATABASE_NAME:
                self._has_quorum = row["connected"]
                self.is_leader = row["leader"]
                self._is_clustered = row["model"] == "clustered"
        self._changes.notify()

    def _handle_update(self, update: ovsdb.Update) -> None:
        is_snapshot = self._awaits_snapshot
        if is_snapshot:
            self._rows = {}
            self._uuids = {}
            self._awaits_snapshot = False

        # Deletions come first, because one update may delete a row and insert another with the same kind and key.
        changed_rows = self._turns.take_tickets_from(update.get("Record", {}), is_snapshot=is_snapshot)
        deleted = [self._forget_row(uuid) for uuid, row in changed_rows.items() if row is None]
        written = []
        for uuid, row in changed_rows.items():
            if row is not None:
                written.append(row)
                self._rows[uuid] = row
                self._uuids[row["kind"], row["key"]] = uuid

        for row in update.get("Head", {}).values():
            if row:
                self._sequence = row["sequence"]
        self._highest_sequence = max(self._highest_sequence, self._sequence)

        try:
            if is_snapshot or self.has_old_format:
                self.state = self._read_all()
            elif changed_rows:
                self.state = self._result_of_own_commit(deleted, written) or self._read_changes(deleted, written)
        except ValueError as error:
            # Skipping an unreadable record would delete its slice, node or tenant from the nodes.
            raise Fatal(f"cannot read the store: {error}; upgrade this server, or restore a backup") from None
        self._changes.notify()

    def _forget_row(self, uuid: str) -> Row:
        row = self._rows.pop(uuid)
        del self._uuids[row["kind"], row["key"]]
        return row

    def _read_all(self) -> State:
        documents: formats.Document = defaultdict(dict)
        for row in self._rows.values():
            documents[row["kind"]][row["key"]] = json.loads(row["document"])
        empty_tables: formats.Document = {kind: {} for kind in RECORD_TYPES}
        return from_documents(empty_tables | documents)

    def _result_of_own_commit(self, deleted: list[Row], written: list[Row]) -> State | None:
        """If the update is exactly what this server has sent, the records need not be parsed again."""
        commit = self._last_commit
        self._last_commit = None
        if commit is None or commit.before is not self.state:
            return None
        documents: Documents = {(row["kind"], row["key"]): None for row in deleted}
        documents |= {(row["kind"], row["key"]): row["document"] for row in written}
        return commit.after if documents == commit.documents else None

    def _read_changes(self, deleted: list[Row], written: list[Row]) -> State:
        if any(row["kind"] == "meta" for row in deleted):  # only a migration deletes that row
            return self._read_all()
        changes = [rows.RowChange(row["kind"], row["key"], None) for row in deleted]
        for row in written:
            record = read_record(row["kind"], row["key"], json.loads(row["document"]))
            changes.append(rows.RowChange(row["kind"], row["key"], record))
        return rows.with_rows(self.state, changes)


def _log_commit(batch: Batch, operations: list[Row]) -> None:
    """Logs only how many records were written, because their contents include token digests."""
    if not log.isEnabledFor(logging.DEBUG):
        return
    counts = Counter(operation["op"] for operation in operations)
    log.debug(
        "committed to the store",
        extra={
            "revision": batch.state.revision,
            "writes": len(batch),
            "records_inserted": counts["insert"],
            "records_updated": counts["update"],
            "records_deleted": counts["delete"],
        },
    )


def _unreachable_error() -> Unavailable:
    return Unavailable("the store is not reachable or has no quorum, and nothing was changed; try again")
