"""Mirrors of OVN's two databases, and our localnet ports in the northbound one."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from pqslice.common.errors import PqsliceError, cause
from pqslice.common.tasks import EXPECTED, first_to_end, keep_trying
from pqslice.ovs import ovsdb
from pqslice.ovs.ovn.network import OWNER_KEY, PHYSNET, Localnet
from pqslice.ovs.ovsdb import OvsdbError, Row, to_map


class Mirror:
    """Follows only a cluster's leader, so that it never sees an older state after a newer one."""

    def __init__(
        self,
        database: str,
        columns: Mapping[str, Sequence[str]],
        remotes: Sequence[str],
        tls: Callable[[], ssl.SSLContext],
        changed: Callable[[], None],
    ) -> None:
        self._database, self._columns, self._remotes, self._tls, self._changed = (
            database,
            columns,
            remotes,
            tls,
            changed,
        )
        self.tables: dict[str, dict[str, Row]] = defaultdict(dict)
        self.connection: ovsdb.Connection | None = None
        self.problem = ""  # empty also before the first attempt

    async def run(self) -> NoReturn:
        await keep_trying(self._database, self._follow_any, self._note_problem)

    def _note_problem(self, problem: str) -> None:
        self.problem = f"{self._database}: {problem}"
        self._changed()

    async def _follow_any(self) -> NoReturn:
        failures = []
        for remote in self._remotes:
            try:
                await self._follow(remote)
            except EXPECTED as error:
                failures.append(cause(error) if remote in cause(error) else f"{remote}: {cause(error)}")
        raise PqsliceError("; ".join(failures))

    async def _follow(self, remote: str) -> None:
        deposed = asyncio.Event()

        def note_role(update: ovsdb.Update) -> None:
            for row in update.get("Database", {}).values():
                if row and row["name"] == self._database and not (row["leader"] and row["connected"]):
                    deposed.set()

        async def until_deposed() -> NoReturn:
            await deposed.wait()
            raise OvsdbError("it is not the leader")

        async with ovsdb.connect(
            remote, self._database, self._tls() if remote.startswith("ssl:") else None
        ) as connection:
            await connection.monitor({"Database": ["name", "leader", "connected"]}, note_role, "_Server")
            if not deposed.is_set():
                self.tables = defaultdict(dict)
                await connection.monitor(self._columns, self._update)
                self.connection, self.problem = connection, ""
                self._changed()
            try:
                await first_to_end(connection.until_lost(), connection.until_silent(), until_deposed())
            finally:
                self.connection = None

    def _update(self, update: ovsdb.Update) -> None:
        ovsdb.apply(update, self.tables)
        self._changed()


def localnet_changes(present: Sequence[Localnet], wanted: Mapping[str, tuple[str, int]], deployment: str) -> list[Row]:
    """`wanted` gives a name and a tag by switch. A port that no switch has is deleted by the database."""

    def mutate(switch: str, verb: str, port: list[str]) -> Row:
        where = [["_uuid", "==", ["uuid", switch]]]
        return {"op": "mutate", "table": "Logical_Switch", "where": where, "mutations": [["ports", verb, port]]}

    sound = {each.switch: each for each in present if wanted.get(each.switch) == (each.name, each.tag)}
    operations = [
        mutate(each.switch, "delete", ["uuid", each.uuid]) for each in present if sound.get(each.switch) != each
    ]
    for number, (switch, (name, tag)) in enumerate(wanted.items()):
        if switch not in sound:
            row = {"name": name, "type": "localnet", "addresses": "unknown", "tag_request": tag}
            labels = {"options": to_map({"network_name": PHYSNET}), "external_ids": to_map({OWNER_KEY: deployment})}
            operations.append(
                {"op": "insert", "table": "Logical_Switch_Port", "uuid-name": f"port{number}", "row": row | labels}
            )
            operations.append(mutate(switch, "insert", ["named-uuid", f"port{number}"]))
    return operations
