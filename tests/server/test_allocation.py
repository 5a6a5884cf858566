"""Decisions that need nodes in states that a lab cannot easily be put in."""

import pytest

from pqslice.common.errors import Conflict
from pqslice.controller.protocol import Facts
from pqslice.controller.server import allocation, edits
from pqslice.controller.server.state import ONLY, Member, Meta, State
from pqslice.controller.server.view import View
from pqslice.controller.topology.model import Topology
from pqslice.dpu.kernel.plan import MOST_OFFLOADED_TUNNELS

ENDS = {"endpoints": {node: {"node": node, "port": "auto"} for node in "ab"}}


def joined(**facts):
    member = Member(fingerprint="f", facts=Facts(backend="kernel", uplink="p0", uplink_mtu=9000, mode="dpu", **facts))
    return State(meta={ONLY: Meta(format=1, deployment="d", servers=[])}, members=dict.fromkeys("ab", member))


def applied(state, names, pool="198.18.0.0/16", progress=None):
    nodes = {"a": {"address": "192.0.2.1", "tunnel_pool": pool}, "b": {"address": "192.0.2.2"}}
    draft = state.draft()
    edits.apply_topology(draft, Topology(name="f", nodes=nodes, slices=dict.fromkeys(names, ENDS)), True, False)
    allocation.settle(View(state), draft, progress or {})
    return draft


def test_a_freed_address_waits_for_every_node():
    pool = "198.18.0.1/32"
    emptied = applied(applied(joined(), ["old"], pool), [], pool)
    with pytest.raises(Conflict, match="until every node has applied"):
        applied(emptied, ["new"], pool, {"a": 2, "b": 1})
    reused = applied(emptied, ["new"], pool, {"a": 2, "b": 2})
    assert str(reused.slices["new"].addresses["a"]) == "198.18.0.1" and not reused.holds


def test_auto_takes_only_vfs_that_exist_and_keeps_them():
    two = applied(joined(vfs=["pf0vf3", "pf1vf0"]), ["x", "y"])
    assert applied(two, ["y"]).slices["y"].ports == {"a": "pf1vf0", "b": "pf1vf0"}
    with pytest.raises(Conflict, match="no free VF"):
        applied(two, ["x", "y", "z"])


def test_a_card_is_filled_only_as_far_as_leaves_room_to_rekey():
    names = [f"s{number}" for number in range(MOST_OFFLOADED_TUNNELS + 1)]
    full = applied(joined(max_tunnels=MOST_OFFLOADED_TUNNELS), names[:-1])
    assert 2 * len(View(full).intent("a").slices) <= 2047
    with pytest.raises(Conflict, match="its card holds 1,000"):
        applied(full, names)
