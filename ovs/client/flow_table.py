"""Keeps exactly the desired flows in the bridge, changes them atomically, and detects drift.

Drift is any flow that another program has added, changed or deleted. The flows go through `ovs-ofctl`, which encodes
them ten times as fast as os-ken does. `ovs-ofctl` has no structured output, so its text is parsed with the patterns
below.
"""

import logging
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from pqslice.common.errors import PqsliceError
from pqslice.common.incremental import changed_keys, with_changes
from pqslice.common.subprocesses import StandbyTool, run_tool
from pqslice.ovs.pipeline.dhcp import MUTE_COOKIE
from pqslice.ovs.pipeline.tables import FLOOD_GROUP_ACTION, FLOOD_GROUPS, MAX_TIMEOUT_SECONDS, Flow, Table

log = logging.getLogger(__name__)

# A flow that must last longer than OpenFlow's longest timeout is reinstalled this often.
RENEW_SECONDS = 3600
# OVS may remove a flow up to this long before its `expires_at`, because timeouts are whole seconds. That is not drift.
TIMEOUT_SLACK_SECONDS = 2
# While ovs-vswitchd answers a request for flows, its slow path forwards nothing. So a large table is read in parts.
MAX_FLOWS_PER_READ = 16_384

_OFCTL = ("ovs-ofctl", "--protocols=OpenFlow14", "--no-names")

# A line of `dump-flows`:
#   cookie=0x9c1f, duration=5.2s, table=12, n_packets=3, n_bytes=294, hard_timeout=60, priority=100,ip actions=drop
_DUMPED_FLOW = re.compile(
    r"cookie=(?P<cookie>0x[0-9a-f]+), duration=(?P<age>\d+)\S* table=(?P<table>\d+), n_packets=(?P<packets>\d+), \S+ "
    r"(?:hard_timeout=(?P<timeout>\d+), )?(?P<match_and_actions>.*)"
)
# A line of `dump-flows` for table LEARNED. `hard_age` appears once the flow has been learned again:
#   ... duration=9.1s, ... hard_age=2, metadata=0x7,dl_dst=02:00:00:00:00:01 actions=set_field:0x1000->reg2
_LEARNED_FLOW = re.compile(
    r"duration=(?P<age>\d+).*?(?:hard_age=(?P<hard_age>\d+), )?"
    r"metadata=(?P<vni>\w+),dl_dst=(?P<mac>\S+) actions=\w+:(?P<member_id>0x\w+)"
)
# A line of `parse-flows`, which leaves out the table if it is 0:
#   OFPT_FLOW_MOD (OF1.4) (xid=0x1): ADD table:12 priority=100,reg2=0x1 cookie:0x9c1f hard:60 actions=drop
_PARSED_FLOW = re.compile(
    r": ADD (?:table:(?P<table>\d+) )?(?P<match>\S+) cookie:(?P<cookie>0x[0-9a-f]+) (?:hard:\d+ )?"
    r"(?P<actions>actions=.*)"
)
# The error for an input line that `ovs-ofctl` cannot parse:
#   ovs-ofctl: -:3: unknown keyword colour
_SYNTAX_ERROR = re.compile(r"ovs-ofctl: -:(?P<line_number>\d+): ")
# The error for a flow that the switch has refused:
#   Error OFPMMFC_INVALID_METER for: OFPT_FLOW_MOD (OF1.4) (xid=0x2): ADD table:6 priority=100 cookie:0x9c1f actions=...
_SWITCH_ERROR = re.compile(r"Error (?P<code>OFP\w+)")
# The cookie in that error (`cookie:0x9c1f`), or in one of our input lines (`cookie=0x9c1f`).
_COOKIE_IN_ERROR = re.compile(r"cookie:(?P<cookie>0x[0-9a-f]+)")
_COOKIE_IN_COMMAND = re.compile(r"cookie=(?P<cookie>0x[0-9a-f]+)")

# A group is a slice's flows, or the shared flows under the name "". These are not OpenFlow groups. A large group
# should come in named pieces, so that the unchanged pieces need not be looked at.
FlowGroup = Sequence[Flow] | Mapping[Hashable, Sequence[Flow]]
FlowGroups = Mapping[str, FlowGroup]


class ChangedFlows(NamedTuple):
    """The flows, by cookie, of those pieces that differ between two versions of some groups."""

    old: dict[int, Flow]
    new: dict[int, Flow]


@dataclass(frozen=True)
class LearnedMac:
    """A MAC address that OVS has learned."""

    vni: int
    mac: str
    member_id: int  # the ID of the member that has the address
    age: int  # seconds since OVS last learned it


@dataclass(frozen=True)
class Inspection:
    """The result of reading the flows back from the bridge."""

    drops: Counter[tuple[int, str]]  # dropped packets, by VNI and cause
    drift_count: int  # the number of flows that another program has added, changed or deleted


@dataclass(frozen=True)
class _RefusedGroup:
    """A group that is left out because OVS has refused one of its flows."""

    flows: FlowGroup
    reason: str


class _FlowRefused(PqsliceError):
    """OVS has refused this flow, and with it the whole batch."""

    def __init__(self, reason: str, flow: Flow) -> None:
        super().__init__(reason)
        self.flow = flow


class FlowTable:
    """The flows of one bridge. `replace` sets the desired flows, and `inspect` compares the bridge with them.

    A flow is identified by its cookie, which is a hash of its content.
    """

    def __init__(self, management_socket: Path) -> None:
        self._target = f"unix:{management_socket}"
        self._bundle_arguments = ("--bundle", "add-flows", self._target, "-")
        self._standby = StandbyTool(*_OFCTL, *self._bundle_arguments)
        self._groups: FlowGroups = {}  # as last passed to `replace`, without the refused groups
        self._desired: dict[int, Flow] = {}  # the flows of those groups, by cookie
        self._fingerprints: dict[int, int] = {}  # by cookie, a hash of each desired flow as OVS prints it

        # The cookies for the next batch.
        self._to_add: set[int] = set()
        self._to_delete: set[int] = set()
        self._to_delete_first: set[int] = set()  # desired cookies that the bridge has on a flow with other content

        self._is_bridge_known = False  # false at the start and after a failed batch, until the bridge is read back
        self._refused: dict[str, _RefusedGroup] = {}
        self._should_retry_refused = False

    def __len__(self) -> int:
        return len(self._desired)

    async def keep_ofctl_ready(self) -> NoReturn:
        """While this runs, a change need not wait for `ovs-ofctl` to start."""
        await self._standby.keep_ready()

    def drop_causes(self, cookies: Iterable[int]) -> list[str]:
        """The causes under which the flows with these cookies count their drops. Other flows are skipped."""
        causes = []
        for cookie in cookies:
            flow = self._desired.get(cookie)
            if flow and flow.counted_as:
                causes.append(flow.counted_as.cause)
        return causes

    async def replace(self, groups: FlowGroups) -> dict[str, str]:
        """Makes the bridge hold exactly these flows, in one atomic step. An unchanged piece costs nothing.

        If OVS refuses a flow, that flow's group gets no flows at all, and the other groups are installed without it.
        The result gives the reason for each refused group. A refused group is tried again when it changes, and after
        each `inspect`. If OVS refuses one of the shared flows, this method raises instead.
        """
        refused = self._still_refused(groups)
        while True:
            accepted = with_changes(groups, dict.fromkeys(refused))
            try:
                await self._install(accepted)
                break
            except _FlowRefused as error:
                name = _group_with(error.flow, accepted)
                if not name:
                    raise
                refused[name] = _RefusedGroup(groups[name], str(error))
                log.debug("OVS refused a group of flows", extra={"group": name, "reason": str(error)})
        self._refused = refused
        self._should_retry_refused = False
        return {name: group.reason for name, group in refused.items()}

    async def add_until_replaced(self, flows: Sequence[Flow]) -> None:
        """Adds flows beside those that the bridge has. The next `replace` removes them in its one atomic step."""
        self._to_delete.update(flow.cookie for flow in flows)
        await self._ofctl("add-flows", self._target, "-", lines=[flow.text(time.monotonic()) for flow in flows])

    async def inspect(self) -> Inspection:
        """Reads the flows back, to count drops and find drift. The next `replace` repairs the drift."""
        await self._compute_missing_fingerprints()

        drops = Counter[tuple[int, str]]()
        intact: set[int] = set()
        unexpected: set[int] = set()  # foreign or changed
        async for line in self._dump_in_parts():
            cookie = int(line["cookie"], 16)
            flow = self._desired.get(cookie)
            if flow is None and int(line["table"]) == Table.LEARNED:
                continue
            if cookie == MUTE_COOKIE and int(line["table"]) == Table.DHCP and line["timeout"]:
                continue
            if flow is None or not self._is_intact(flow, line):
                unexpected.add(cookie)
                continue
            intact.add(cookie)
            if flow.counted_as:
                drops[flow.counted_as] += int(line["packets"])
            if _is_due_for_renewal(line):
                self._to_add.add(cookie)

        now = time.monotonic()
        absent = self._desired.keys() - intact
        missing = {cookie for cookie in absent if self._desired[cookie].expires_at > now + TIMEOUT_SLACK_SECONDS}
        changed = unexpected & self._desired.keys()
        self._to_add |= missing | changed
        self._to_delete |= unexpected
        self._to_delete_first = changed

        # If the bridge's state was unknown, the differences may be an earlier controller's or a failed batch's.
        damaged = len(missing | unexpected) if self._is_bridge_known else 0
        self._is_bridge_known = True
        self._should_retry_refused = True
        return Inspection(drops, damaged)

    async def _dump_in_parts(self) -> AsyncIterator[re.Match[str]]:
        """Yields every flow of the bridge. Cookies are hashes, so their lowest bits divide the flows evenly."""
        part_count = 1 << (len(self._desired) // MAX_FLOWS_PER_READ).bit_length()
        for part in range(part_count):
            dump = await self._ofctl("dump-flows", self._target, f"cookie={part:#x}/{part_count - 1:#x}")
            for line in _DUMPED_FLOW.finditer(dump):
                yield line

    async def read_learned_macs(self) -> list[LearnedMac]:
        """Reads the MAC addresses that OVS has learned, for all slices."""
        dump = await self._ofctl("dump-flows", self._target, f"table={Table.LEARNED:d}")
        return [
            LearnedMac(
                vni=int(line["vni"], 16),
                mac=line["mac"],
                member_id=int(line["member_id"], 16),
                age=int(line["hard_age"] or line["age"]),
            )
            for line in _LEARNED_FLOW.finditer(dump)
        ]

    async def has_flow_with_timeout(self, table: Table) -> bool:
        """Whether a table of the bridge holds a flow that will time out, whichever controller installed it."""
        dump = await self._ofctl("dump-flows", self._target, f"table={table:d}")
        return any(line["timeout"] and int(line["table"]) == table for line in _DUMPED_FLOW.finditer(dump))

    def _still_refused(self, groups: FlowGroups) -> dict[str, _RefusedGroup]:
        """The groups that OVS refused last time, and that there is no reason to try again yet."""
        if self._should_retry_refused:
            return {}
        return {name: group for name, group in self._refused.items() if groups.get(name) is group.flows}

    async def _install(self, groups: FlowGroups) -> None:
        """Sends one batch with the changes since the last call, and the repairs that `inspect` has found necessary."""
        if not self._is_bridge_known:
            await self.inspect()
        self._update_desired(groups)

        now = time.monotonic()
        additions = self._unexpired_additions(now)
        deletions = self._to_delete - additions.keys()
        # Additions come before deletions. Adding a flow replaces any flow with the same match and keeps the MAC
        # addresses that the old flow had learned, whereas deleting the old flow would delete them. The exception is a
        # cookie that is also on a wrong flow: deleting that cookie afterwards would remove the right flow too.
        commands = [_delete_command(cookie) for cookie in self._to_delete_first]
        commands += [f"add {flow.text(now)}" for flow in additions.values()]
        commands += [_delete_command(cookie) for cookie in deletions]
        if commands:
            counts = {"added": len(additions), "deleted": len(commands) - len(additions), "desired": len(self)}
            log.debug("sending flows to OVS", extra=counts)
            self._is_bridge_known = False
            await self._send_batch(commands, additions)
            self._is_bridge_known = True
        self._to_add = set()
        self._to_delete = set()
        self._to_delete_first = set()

    def _update_desired(self, groups: FlowGroups) -> None:
        """Records the new groups, and which flows must be added and deleted. Only changed pieces are looked at."""
        old_flows, new_flows = changed_flows(self._groups, groups, changed_keys(self._groups, groups))
        for cookie in old_flows.keys() - new_flows.keys():
            del self._desired[cookie]
            self._fingerprints.pop(cookie, None)
            self._to_delete.add(cookie)
        self._to_add |= new_flows.keys() - old_flows.keys()
        self._desired |= new_flows
        self._groups = groups

    def _unexpired_additions(self, now: float) -> dict[int, Flow]:
        """The flows to add, by cookie, without those that have expired or are no longer desired."""
        additions = {}
        for cookie in self._to_add:
            flow = self._desired.get(cookie)
            if flow and flow.expires_at > now:
                additions[cookie] = flow
        return additions

    async def _send_batch(self, commands: list[str], additions: Mapping[int, Flow]) -> None:
        """Runs the commands as one OpenFlow bundle. Raises `_FlowRefused` if one of the additions makes it fail."""
        if any(FLOOD_GROUP_ACTION in flow.actions for flow in additions.values()):
            await self._ofctl("--may-create", "mod-group", self._target, "-", lines=FLOOD_GROUPS)
        try:
            if not await self._standby.try_run("\n".join(commands)):
                await self._ofctl(*self._bundle_arguments, lines=commands)
        except PqsliceError as error:
            message = str(error)
            cookie = _refused_cookie(message, commands)
            if cookie is None or cookie not in additions:
                raise
            self._is_bridge_known = True  # a refused bundle changes nothing
            switch_error = _SWITCH_ERROR.search(message)
            cause = switch_error["code"] if switch_error else message
            raise _FlowRefused(f"Open vSwitch refuses its flows: {cause}", additions[cookie]) from None

    def _is_intact(self, flow: Flow, line: re.Match[str]) -> bool:
        """Whether a line of `dump-flows` shows this flow unchanged."""
        if self._fingerprints.get(flow.cookie) != _fingerprint(line["table"], line["match_and_actions"]):
            return False
        return bool(line["timeout"]) == flow.has_timeout

    async def _compute_missing_fingerprints(self) -> None:
        """Asks `ovs-ofctl` how it prints each new flow, because OVS normalises the text that a flow was given in."""
        new_flows = [self._desired[cookie] for cookie in self._desired.keys() - self._fingerprints.keys()]
        for start in range(0, len(new_flows), MAX_FLOWS_PER_READ):
            texts = [flow.text(now=0) for flow in new_flows[start : start + MAX_FLOWS_PER_READ]]
            output = await self._ofctl("parse-flows", "/dev/stdin", lines=texts)
            for line in _PARSED_FLOW.finditer(output):
                cookie = int(line["cookie"], 16)
                self._fingerprints[cookie] = _fingerprint(line["table"] or "0", f"{line['match']} {line['actions']}")

    async def _ofctl(self, *arguments: str, lines: Sequence[str] = ()) -> str:
        return await run_tool(*_OFCTL, *arguments, stdin="\n".join(lines))


def changed_flows(before: FlowGroups, after: FlowGroups, names: Iterable[str]) -> ChangedFlows:
    """Compares two versions of the groups that have these names."""
    changed = ChangedFlows(old={}, new={})
    for name in names:
        old_pieces = _pieces_of(before.get(name, ()))
        new_pieces = _pieces_of(after.get(name, ()))
        for key in changed_keys(old_pieces, new_pieces):
            changed.old.update({flow.cookie: flow for flow in old_pieces.get(key, ())})
            changed.new.update({flow.cookie: flow for flow in new_pieces.get(key, ())})
    return changed


def _pieces_of(group: FlowGroup) -> Mapping[Hashable, Sequence[Flow]]:
    return group if isinstance(group, Mapping) else {"all": group}


def _group_with(flow: Flow, groups: FlowGroups) -> str:
    """The name of the group that has this flow."""
    return next(name for name, group in groups.items() if any(flow in piece for piece in _pieces_of(group).values()))


def _fingerprint(table: str, match_and_actions: str) -> int:
    return hash((table, match_and_actions))


def _delete_command(cookie: int) -> str:
    return f"delete cookie={cookie:#x}/-1"


def _is_due_for_renewal(line: re.Match[str]) -> bool:
    """Whether a line of `dump-flows` shows a flow whose timeout was capped, and that is old enough to reinstall."""
    if not line["timeout"]:
        return False
    return int(line["timeout"]) == MAX_TIMEOUT_SECONDS and int(line["age"]) >= RENEW_SECONDS


def _refused_cookie(error_message: str, commands: list[str]) -> int | None:
    """The cookie of the flow that an error from `ovs-ofctl` is about, or None if the error names no flow."""
    syntax_error = _SYNTAX_ERROR.search(error_message)
    if syntax_error:
        command = commands[int(syntax_error["line_number"]) - 1]
        mention = _COOKIE_IN_COMMAND.search(command)
    else:
        mention = _COOKIE_IN_ERROR.search(error_message)
    return int(mention["cookie"], 16) if mention else None
