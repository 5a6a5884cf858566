"""Admission control: whether the underlay has a path for each slice, and room for its MTU and its guarantee."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pqslice.common.errors import Clash, Problem
from pqslice.common.tables import Totals
from pqslice.controller.model.topology import Slice, Topology
from pqslice.controller.model.units import format_rate
from pqslice.controller.model.validation.underlay import Hop, Underlay, tenant_mtu


@dataclass(frozen=True)
class MtuFit:
    """The largest MTU that a slice can have, and what limits it."""

    mtu: int
    bottleneck: str  # for messages, like "the uplink of dpu-a has an MTU of 1500"
    node: str | None = None  # the node whose uplink is the bottleneck; None if a link is


class _MtuLimit(NamedTuple):
    mtu: int  # on the underlay
    description: str
    node: str | None


def fit_mtu(slice_: Slice, topology: Topology, underlay: Underlay, uplink_mtus: Mapping[str, int]) -> MtuFit | None:
    """The largest MTU that the slice's links and uplinks carry, or None if the MTU of none of them is known."""
    members = slice_.members
    limits = [_MtuLimit(uplink_mtus[node], f"the uplink of {node}", node) for node in members if node in uplink_mtus]
    if link := underlay.link_with_smallest_mtu(slice_):
        limits.append(_MtuLimit(link.mtu, f"the link between {' and '.join(link.between)}", node=None))
    if not limits:
        return None
    smallest = min(limits, key=lambda limit: (limit.mtu, limit.description))
    ip_version = topology.nodes[members[0]].address.version
    return MtuFit(
        mtu=tenant_mtu(smallest.mtu, ip_version),
        bottleneck=f"{smallest.description} has an MTU of {smallest.mtu}",
        node=smallest.node,
    )


def booked_bandwidth(slice_: Slice, underlay: Underlay) -> Mapping[Hop, int]:
    """The bit/s that the slice's guarantee takes on each link, in each direction.

    The guarantee covers all that a node sends. So each node is booked once on a link, however many peers lie beyond.
    """
    rate = slice_.guaranteed
    if not rate:
        return {}
    booked = Counter[Hop]()
    members = slice_.members
    for node in members:
        for hop in underlay.hops(node, slice_.peers(node, members)):
            booked[hop] += rate
    return booked


def admit(
    topology: Topology,
    uplink_mtus: Mapping[str, Mapping[str, int]] = {},
    others: tuple[Underlay, Totals[Hop]] | None = None,
) -> Iterator[Problem]:
    """Admits the slices in their order, so a shortage is reported for the later slices.

    `topology` must have passed the rules in `checks.py`. `uplink_mtus` has, for each slice that must fit its nodes'
    uplinks, the MTUs that those nodes have reported. `others` is the underlay, and the bandwidth that the fabric's
    other slices have booked on it. The bookings of the admitted slices are added there.
    """
    underlay, booked = others or (Underlay(topology), Totals[Hop]())
    for name, slice_ in topology.slices.items():
        if problem := _check_paths(name, slice_, underlay):
            yield problem
            continue
        if slice_.mtu:
            fit = fit_mtu(slice_, topology, underlay, uplink_mtus.get(name, {}))
            if fit and slice_.mtu > fit.mtu:
                message = f"{slice_.mtu} does not fit: {fit.bottleneck}, which leaves {fit.mtu}; lower or remove it"
                yield Problem(("slices", name, "mtu"), message)
        needed = booked_bandwidth(slice_, underlay)
        if problem := _check_capacity(name, needed, booked, underlay):
            yield problem
        else:
            booked.add_all(needed)


def _check_paths(name: str, slice_: Slice, underlay: Underlay) -> Problem | None:
    if not underlay.links:
        return None
    for node, peer in slice_.tunnels():
        if not underlay.has_path(node, peer):
            message = f"no path joins {node} and {peer}; add links (only switches forward)"
            return Problem(("slices", name, "endpoints"), message)
    return None


def _check_capacity(name: str, needed: Mapping[Hop, int], booked: Totals[Hop], underlay: Underlay) -> Problem | None:
    for hop, rate in sorted(needed.items()):
        capacity = underlay.links[hop].capacity
        if capacity and booked[hop] + rate > capacity:
            sender, receiver = hop
            remaining = f"{format_rate(capacity - booked[hop])} of {format_rate(capacity)} left"
            shortage = f"needs {format_rate(rate)} on the link from {sender} to {receiver}, which has {remaining}"
            path = ("slices", name, "bandwidth", "guaranteed")
            return Clash(
                path, f"{shortage}; lower it, or add capacity", message_for_tenant="is more than is left; lower it"
            )
    return None
