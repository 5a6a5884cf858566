"""The tables of the OpenFlow pipeline, the order in which a frame passes them, and the `Flow` type.

A member of a slice is an endpoint, an edge client or a tunnel. Each has a member ID (see `layout.py`). While a frame
is in the pipeline, these fields describe it:

    metadata   the VNI of the frame's slice
    reg1       the ID of the member that the frame came from
    reg2       the ID of the member that the frame goes to
    reg3       which part of a large flood is being sent
    xreg2      the MAC address that answers an ARP request or a neighbour solicitation

A frame that matches no flow in a table is dropped.
"""

import functools
import hashlib
import math
import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple


class Table(IntEnum):
    """The OpenFlow tables, with their numbers."""

    CLASSIFY = 0  # finds the slice and the source member from the port, VLAN tag or tunnel
    FROM_TUNNEL = 1  # answers probes
    SOURCE_MAC = 2  # checks the Ethernet source address
    CLAIMED_MAC = 3  # checks the MAC address inside ARP and neighbour discovery
    SOURCE_IP = 4  # checks the IP source address
    CLAIMED_IP = 5  # checks the address that a neighbour advertisement claims
    METER = 6  # applies the slice's bandwidth limit
    LEARN = 7  # records which member has the source MAC address
    LOOK_UP = 8  # finds the destination member of a declared MAC address
    LEARNED = 9  # finds the destination member of a learned MAC address; OVS fills this table, not the controller
    FORWARD = 10  # chooses between sending to one member and flooding
    FLOOD = 11  # copies the frame to the slice's members
    OUTPUT = 12  # sends the frame to one member
    FLOOD_PART = 13  # copies the frame to one part of a large slice
    OFFLOAD_GATE = 14  # keeps a flow into a tunnel out of the NIC, unless the NIC would encrypt it
    NEIGHBOURS = 15  # finds the MAC address that an ARP request or a neighbour solicitation asks for
    ANSWER = 16  # turns that request into its answer
    DHCP = 17  # gives DHCP requests and router solicitations to the controller, at a limited rate
    COUNT = 18  # counts the tenants' frames into and out of each tunnel of the kernel backend
    COUNT_UNICAST = 19  # counts the frames from and to edge clients, by the kind of member at the other end


# The tables that a flow in each table may send a frame on to. Every `Flow` is checked against this.
SUCCESSORS: dict[Table, set[Table]] = {
    Table.CLASSIFY: {Table.FROM_TUNNEL, Table.SOURCE_MAC, Table.OUTPUT, Table.COUNT},
    Table.FROM_TUNNEL: {Table.LEARN, Table.OUTPUT},
    Table.SOURCE_MAC: {Table.CLAIMED_MAC},
    Table.CLAIMED_MAC: {Table.SOURCE_IP},
    Table.SOURCE_IP: {Table.CLAIMED_IP, Table.METER},
    Table.CLAIMED_IP: {Table.METER},
    Table.METER: {Table.LEARN},
    Table.LEARN: {Table.LOOK_UP},
    Table.LOOK_UP: {Table.LEARNED, Table.FORWARD, Table.OUTPUT, Table.FLOOD, Table.NEIGHBOURS, Table.DHCP},
    Table.FORWARD: {Table.FLOOD, Table.OUTPUT, Table.COUNT_UNICAST},
    Table.FLOOD: {Table.OUTPUT},
    Table.FLOOD_PART: {Table.OUTPUT},
    Table.OUTPUT: {Table.OFFLOAD_GATE, Table.COUNT},
    Table.OFFLOAD_GATE: set(),
    Table.NEIGHBOURS: {Table.ANSWER, Table.FLOOD},
    Table.ANSWER: {Table.ANSWER, Table.OUTPUT, Table.LOOK_UP},
    Table.DHCP: {Table.FLOOD},
    Table.COUNT: set(),
    Table.COUNT_UNICAST: set(),
}


class Priority:
    """The flow priorities that most tables use. Of the flows that match a frame, the highest priority wins."""

    INTERCEPT = 300  # in LOOK_UP, for a frame that the node deals with itself
    OVERRIDE = 200  # a special case that must win over a normal flow
    NORMAL = 100
    DEFAULT = 0  # applies if no other flow matches


MATCH_ALL = ""
NO_SLICE = 0  # in place of a VNI, for drops that are counted for the whole node
MAX_TIMEOUT_SECONDS = 0xFFFF  # OpenFlow has 16 bits for a timeout

# OVS limits the number of actions and resubmits for one frame, and a flood in a large slice would exceed the limits.
# A group that chooses its bucket by `dp_hash` makes the datapath recirculate the frame, which resets the limits. So
# each part of a large flood goes through such a group, group 1. Recirculation ends the action list that it
# occurs in, so group 2 wraps group 1: only that bucket ends, and the flood goes on to its next part.
FLOOD_GROUP_ACTION = "group:2"
FLOOD_GROUPS = (
    f"group_id=1,type=select,selection_method=dp_hash,bucket=resubmit(,{Table.FLOOD_PART:d})",
    "group_id=2,type=indirect,bucket=group:1",
)

# This bit is set in the cookie of every flow that the controller installs, and in no learned flow's cookie.
_CONTROLLER_COOKIE_BIT = 1 << 63
# Finds the table number in the actions `goto_table:7` and `resubmit(,12)`.
_NEXT_TABLE = re.compile(r"(?:goto_table:|resubmit\(,)(\d+)")


class DropReason(NamedTuple):
    """The slice and the cause under which status counts a dropped packet."""

    vni: int
    cause: str


# A flow is never changed. It is not frozen only because that would double the time that it takes to create one.
@dataclass(slots=True, unsafe_hash=True)
class Flow:
    """One OpenFlow flow, with its match and actions in the syntax of `ovs-ofctl`.

    The cookie is a hash of this text. Rewording a match or an action, even to one that means the same, therefore makes
    every node replace the flow at its next upgrade.
    """

    table: Table
    priority: int
    match: str
    actions: str
    counted_as: DropReason | None = None  # for a flow whose drops are shown in status
    # For a flow that times out. Changing `renewal` changes the cookie, so the flow is reinstalled with a new timeout.
    renewal: str = ""
    expires_at: float = math.inf  # when the flow times out, on the monotonic clock
    # A hash of the flow's content, so that comparing cookies is enough to see what differs on the switch.
    cookie: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for next_table in _NEXT_TABLE.findall(self.actions):
            assert int(next_table) in SUCCESSORS[self.table], f"{self.table.name} may not lead to {next_table}"
        content = f"{int(self.table)} {self.priority} {self.match} {self.actions} {self.renewal}"
        digest = hashlib.blake2b(content.encode(), digest_size=8).digest()
        self.cookie = _CONTROLLER_COOKIE_BIT | int.from_bytes(digest, "big")

    @property
    def has_timeout(self) -> bool:
        return self.expires_at < math.inf

    def text(self, now: float) -> str:
        """The flow as a line for `ovs-ofctl`, with its timeout counted from `now`."""
        timeout = 0  # which means none
        if self.has_timeout:
            seconds_left = round(self.expires_at - now)
            timeout = max(1, min(seconds_left, MAX_TIMEOUT_SECONDS))
        settings = f"cookie={self.cookie:#x},table={int(self.table)},priority={self.priority},hard_timeout={timeout}"
        return f"{settings},{self.match} actions={self.actions}"


@functools.cache
def goto(table: Table) -> str:
    """The action that continues in another table."""
    return f"goto_table:{table.value}"


@functools.cache
def resubmit(table: Table) -> str:
    """The action that runs another table and then returns, like a function call."""
    return f"resubmit(,{table.value})"
