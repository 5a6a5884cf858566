"""Makes the bridge hold exactly the wanted flows, in one atomic step."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pqslice.common.tasks import run_tool
from pqslice.ovs.tables import Flow, Table

_DUMPED = re.compile(r"cookie=(0x[0-9a-f]+),.* table=(\d+), n_packets=(\d+),")


class FlowTable:
    """Goes through `ovs-ofctl`, which encodes flows ten times as fast as os-ken."""

    def __init__(self, management_socket: Path) -> None:
        self._command = ("ovs-ofctl", "--protocols=OpenFlow14", "--no-names")
        self._target = f"unix:{management_socket}"
        self._installed: dict[int, Flow | None] | None = None  # by cookie; None for what we did not put there

    def drop_causes(self, cookies: Iterable[int]) -> list[str]:
        flows = ((self._installed or {}).get(cookie) for cookie in cookies)
        return [flow.counted_as[1] for flow in flows if flow and flow.counted_as]

    async def set(self, flows: Iterable[Flow]) -> None:
        if self._installed is None:
            await self.read_back()
        installed, wanted = self._installed or {}, {flow.cookie: flow for flow in flows}
        # Adding comes first. It replaces a flow with the same match, and keeps what that flow had learned.
        changes = [f"add {flow}" for cookie, flow in wanted.items() if not installed.get(cookie)]
        changes += [f"delete cookie={cookie:#x}/-1" for cookie in installed.keys() - wanted.keys()]
        if changes:
            self._installed = None  # until we know that it worked
            await run_tool(*self._command, "--bundle", "add-flows", self._target, "-", stdin="\n".join(changes))
        self._installed = dict(wanted)

    async def read_back(self) -> Counter[tuple[int, str]]:
        """Notes what is missing or foreign, for the next `set`. Returns dropped packets by VNI and cause."""
        dump = await run_tool(*self._command, "dump-flows", self._target)
        known, drops = self._installed or {}, Counter[tuple[int, str]]()
        self._installed = {}
        for cookie_text, table, packets in _DUMPED.findall(dump):
            if int(table) != Table.LEARNED:
                flow = self._installed[int(cookie_text, 16)] = known.get(int(cookie_text, 16))
                if flow and flow.counted_as:
                    drops[flow.counted_as] += int(packets)
        return drops
