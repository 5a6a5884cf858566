"""Manages nftables tables that only pqslice uses. They stay in force while OVS and the controller are not running.

Drift is detected by comparing the text of `nft list table` with the text that it prints just after a load.
The text is never parsed. `nft --json` is not used, because older releases of nft, such as those in Ubuntu 22.04 and
Debian 12, read freed memory and print broken JSON when they list a table that someone has made dormant.
"""

import logging
from collections.abc import Sequence

from pqslice.common.errors import PqsliceError
from pqslice.common.subprocesses import run_tool

log = logging.getLogger(__name__)

# Every rule must work with this release. Ubuntu 22.04, which BlueField runs, has 1.0.2.
MIN_NFT_VERSION = "0.9.8"


class NftablesTables:
    """The content of some tables, each named by its family and name, as in `inet pqslice`."""

    def __init__(self, *tables: str) -> None:
        self._tables = tables
        self._applied_lines: Sequence[str] | None = None  # None if the tables may differ from what was last applied
        self._intact_listings: list[str] | None = None  # None until the first check for drift after a change

    async def replace(self, lines: Sequence[str] = ()) -> None:
        """Replaces the content of all the tables in one atomic step.

        Each line is an `nft` command that adds a chain or a rule. A table that no line mentions is deleted.
        """
        if lines == self._applied_lines:
            return
        log.debug("replacing nftables tables", extra={"tables": ", ".join(self._tables), "commands": len(lines)})
        self._applied_lines = None
        await self._load(lines)
        self._intact_listings = None
        self._applied_lines = lines

    async def check(self, lines: Sequence[str]) -> None:
        """Raises if nft or the kernel lacks something that these lines use. Changes nothing."""
        await self._load(lines, "--check")

    async def _load(self, lines: Sequence[str], *options: str) -> None:
        commands = []
        for table in self._tables:
            # Deleting a table that does not exist is an error, and adding a table that exists is not.
            commands += [f"add table {table}", f"delete table {table}"]
        commands += [f"add table {table}" for table in self._tables_used_by(lines)]
        commands += lines
        try:
            await run_tool("nft", *options, "-f", "-", stdin="\n".join(commands) + "\n")
        except PqsliceError as error:
            # nft's message goes last, because it quotes the rule and may be cut short.
            needs = f"nft {MIN_NFT_VERSION} or later, and a kernel with nftables' inet, arp and netdev families"
            raise PqsliceError(f"cannot load the nftables rules, which need {needs}: {error}") from None

    def _tables_used_by(self, lines: Sequence[str]) -> list[str]:
        return [table for table in self._tables if _is_mentioned(table, lines)]

    async def has_drifted(self) -> bool:
        """Whether another program, such as a firewall that flushes all rules, has changed a table.

        If so, the next `replace` restores the tables.
        """
        lines = self._applied_lines
        if not lines:
            return False
        self._applied_lines = None
        listings = await self._list(lines)
        if self._intact_listings is None:
            # A new port waits for `replace`, so that lists nothing. Loading the same lines again shows what is right.
            await self._load(lines)
            self._intact_listings = await self._list(lines)
        if not all(listings) or listings != self._intact_listings:
            return True
        self._applied_lines = lines
        return False

    async def _list(self, lines: Sequence[str]) -> list[str]:
        return [await _list_table(table) for table in self._tables_used_by(lines)]


def _is_mentioned(table: str, lines: Sequence[str]) -> bool:
    return any(f" {table} " in line for line in lines)


async def _list_table(table: str) -> str:
    """The table's content without its counters, or an empty string if the table does not exist."""
    try:
        return await run_tool("nft", "--stateless", "list", "table", *table.split())
    except PqsliceError:
        return ""
