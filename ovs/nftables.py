"""nftables tables that are ours alone. They stay while OVS and the controller are down."""

from collections.abc import Sequence

from pqslice.common.errors import PqsliceError
from pqslice.common.tasks import run_tool


class Rules:
    def __init__(self, *tables: str) -> None:
        self._tables = tables
        self._made_from: object = None
        self._listing: dict[str, str] | None = None  # by table; None unless they stand as we made them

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
            if await _listing(table) != listing:
                self._listing = None
                return True
        return False


async def _listing(table: str) -> str:
    """Of its rules. Its chains are left out, since one goes by itself with its last device."""
    try:
        printed = await run_tool("nft", "--stateless", "list", "table", *table.split())
    except PqsliceError:
        return ""
    return "\n".join(line for line in printed.splitlines() if line.startswith("table") or line.endswith(" drop"))
