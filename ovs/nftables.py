"""nftables tables that are ours alone. They stay while OVS and the controller are down."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from pqslice.common.errors import PqsliceError
from pqslice.common.tasks import run_tool

_SHUTS = re.compile(r"hook ingress devices? (?:= \{ )?(.+?)(?: \})? priority .*policy drop;")


@dataclass(frozen=True)
class _Listing:
    lines: list[str]  # not the chains' own, since a chain may go by itself with its last device
    shut: dict[str, int | None]  # the devices whose chain drops everything, with their interface indexes

    def is_kept_by(self, later: "_Listing") -> bool:
        """A device that is gone, or whose name another has taken, may have left its chain."""
        opened = (name for name, index in self.shut.items() if name not in later.shut and index)
        return later.lines == self.lines and not any(_index_of(name) == self.shut[name] for name in opened)


class Rules:
    def __init__(self, *tables: str) -> None:
        self._tables = tables
        self._made_from: object = None
        self._listing: dict[str, _Listing] | None = None  # by table; None unless they stand as we made them

    def stand_for(self, inputs: object) -> bool:
        return self._listing is not None and inputs == self._made_from

    async def replace(self, chains: Sequence[str] = (), inputs: object = None) -> None:
        """In one atomic step. Each line adds a chain or a rule. A table that gets none goes."""
        used = [table for table in self._tables if any(f" {table} " in line for line in chains)]
        lines = [f"{verb} table {table}" for table in self._tables for verb in ("add", "delete")]
        lines += [*(f"add table {table}" for table in used), *chains]
        self._listing = None
        await run_tool("nft", "-f", "-", stdin="\n".join(lines) + "\n")
        self._made_from, self._listing = inputs, {table: await _listing(table) for table in used}

    async def were_changed(self) -> bool:
        """By something else, such as a firewall that flushes everything. They then no longer stand."""
        for table, listing in (self._listing or {}).items():
            if not listing.is_kept_by(await _listing(table)):
                self._listing = None
                return True
        return False


async def _listing(table: str) -> _Listing:
    try:
        printed = await run_tool("nft", "--stateless", "list", "table", *table.split())
    except PqsliceError:
        printed = ""
    lines = [line for line in map(str.strip, printed.splitlines()) if not re.match(r"chain |type |\}|$", line)]
    devices = [name.strip('"') for names in _SHUTS.findall(printed) for name in names.split(", ")]
    return _Listing(lines, {name: _index_of(name) for name in devices})


def _index_of(device: str) -> int | None:
    try:
        return socket.if_nametoindex(device)
    except OSError:
        return None
