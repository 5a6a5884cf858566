"""The health of tunnels, and the warnings about pairs of nodes. No I/O."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from pqslice.controller.model.units import format_duration
from pqslice.controller.protocol.base import HealthState
from pqslice.controller.protocol.report import Condition, Report, TunnelReport
from pqslice.controller.protocol.warning_codes import NormalCondition, WarningCode
from pqslice.controller.server.health.slice_reports import SliceReports
from pqslice.controller.server.health.status import Alert, TunnelStatus
from pqslice.controller.server.health.warnings import (
    Health,
    code_from_node,
    make_warning,
    sanitize_for_tenant,
    severity_for,
)
from pqslice.dpu.backend import Offload

# A rekey is overdue once the keys are older than OVERDUE_FACTOR times the slice's `rekey`, plus OVERDUE_SECONDS.
# The factor must stay above RESPONDER_REKEY_FACTOR in pqc/kex/timing.py.
OVERDUE_FACTOR = 1.5
OVERDUE_SECONDS = 10

NodePair = tuple[str, str]

_EMPTY_REPORT = TunnelReport()
_format_address = functools.lru_cache(maxsize=4096)(str)  # slow, and most tunnels have their nodes' own addresses


def pair_of(node: str, peer: str) -> NodePair:
    """A tunnel's nodes, in the order in which status lists them."""
    return (node, peer) if node < peer else (peer, node)


class TunnelAssessor:
    """Combines what the two nodes of one tunnel report about it."""

    def __init__(self, reports: SliceReports, pair: NodePair) -> None:
        self._reports = reports
        self._pair = pair
        self._security = reports.spec.security
        self._ends: dict[str, TunnelReport] = {}  # by node; a node that has not reported on the tunnel is missing
        self._key_ages: dict[str, float] = {}  # by node, in seconds; a node that has no keys is missing
        for node, peer in (pair, pair[::-1]):
            end = reports.latest(node).tunnels.get(peer)
            if end is None:
                continue
            self._ends[node] = end
            key_age = reports.key_age(node, end)
            if key_age is not None:
                self._key_ages[node] = key_age

    def health(self) -> Health:
        """The first check that finds a problem decides, so causes come before their consequences."""
        health = self._check_nodes() or self._check_applied() or self._check_conditions() or self._check_keys()
        if health.code == WarningCode.NO_CHANNEL:
            return dataclasses.replace(health, detail=_channel_problem(self._pair, self._reports.by_node))
        return health

    def overdue_at(self) -> float:
        """When the tunnel's rekey will be overdue, on this server's monotonic clock. Infinite if it is already."""
        seconds_left = self._max_key_age() - max(self._key_ages.values(), default=-math.inf)
        return self._reports.clock + seconds_left if seconds_left >= 0 else math.inf

    def _max_key_age(self) -> float:
        return OVERDUE_FACTOR * self._security.rekey + OVERDUE_SECONDS

    def _check_nodes(self) -> Health | None:
        nodes = [self._reports.nodes[name] for name in self._pair]
        for node in nodes:
            if self._reports.is_known_to_be_down(node.name):
                return Health("down", f"{node.name}: {node.summary}")
        for node in sorted(nodes, key=lambda node: (node.state != "down", node.state)):
            if node.state == "up":
                continue
            state = node.state
            is_disconnected = state != "pending" and node.name not in self._reports.by_node
            if is_disconnected:
                # A disconnected controller stops no traffic, so only a report can show that the tunnel is down.
                state = "down" if self._first_failure() else "degraded"
            return Health(state, f"{node.name}: {node.summary}", unknown_since=self._reports.unknown_since(self._pair))
        return None

    def _check_applied(self) -> Health | None:
        for node in self._pair:
            if node not in self._ends or self._reports.current(node) is None:
                return Health("pending", f"waiting for {node} to apply it")
        for node in self._pair:
            refusal = self._reports.latest(node).refusal
            if refusal:
                return Health("down", f"{node}: {refusal}")
        return None

    def _check_conditions(self) -> Health | None:
        failure = self._first_failure()
        if failure:
            node, condition = failure
            awaits_first_keys = condition.code == WarningCode.NO_KEYS and not self._ends[node].ever_up
            state: HealthState = "pending" if awaits_first_keys else "down"
            # A lost channel explains a lack of keys, but not lost probes.
            if self._has_no_channel() and condition.code != WarningCode.PROBE_LOST:
                code: str = WarningCode.NO_CHANNEL
            else:
                code = code_from_node(condition.code)
            return Health(state, f"{node}: {condition.message}", code)
        for end in self._ends.values():
            if end.trouble:
                return Health("pending", end.trouble.message)
        return None

    def _check_keys(self) -> Health:
        """Assesses a tunnel that carries traffic, by whether its keys are as the slice asks and can be renewed."""
        has_no_channel = self._has_no_channel()
        rekey_problem = next((end.rekey_problem for end in self._ends.values() if end.rekey_problem), "")
        if self._security.psk_file and rekey_problem and not has_no_channel:
            reason = f"it carries traffic under its old keys, but gets no new ones: {rekey_problem}"
            return Health("degraded", reason, WarningCode.PSK)
        if not all(map(self._has_desired_settings, self._ends.values())):
            code = WarningCode.NO_CHANNEL if has_no_channel else None
            return Health("pending", "changing to its new MTU or algorithms", code)
        if has_no_channel:
            return Health("degraded", f"it carries traffic, but cannot rekey: {rekey_problem}", WarningCode.NO_CHANNEL)
        key_age = max(self._key_ages.values(), default=0)
        if key_age > self._max_key_age():
            reason = f"its keys are older than `rekey`, {format_duration(self._security.rekey)}"
            if rekey_problem:
                reason += f": {rekey_problem}"
            return Health("degraded", reason, WarningCode.REKEY_OVERDUE)
        return Health("up")

    def _first_failure(self) -> tuple[str, Condition] | None:
        """The first node that reports a condition other than `starting`, and that condition."""
        for node, end in self._ends.items():
            if end.trouble and end.trouble.code != NormalCondition.STARTING:
                return node, end.trouble
        return None

    def _has_no_channel(self) -> bool:
        return bool(_channel_problem(self._pair, self._reports.by_node))

    def _has_desired_settings(self, end: TunnelReport) -> bool:
        return (
            end.mtu == self._reports.view.mtu(self._reports.name)
            and end.kem == self._security.kem
            and end.ecdh == self._security.ecdh
            and end.psk_file == (self._security.psk_file or "")
        )

    def status(self, health: Health) -> TunnelStatus:
        """The tunnel's entry in the status document, without what `Readings` adds."""
        ends = self._ends
        any_end = next(iter(ends.values()), _EMPTY_REPORT)
        # If only one node has reported, its inbound SPI is the one that the other node sends under.
        spis = [ends[node].outbound_spi if node in ends else any_end.inbound_spi for node in self._pair]
        return TunnelStatus(
            slice=self._reports.name,
            nodes=list(self._pair),
            state=health.state,
            reason=sanitize_for_tenant(health.reason) or None,
            unknown_since=health.unknown_since,
            kem=any_end.kem or self._security.kem,
            ecdh=any_end.ecdh or self._security.ecdh,
            psk_file=any_end.psk_file or None,
            epoch=min((end.epoch for end in ends.values()), default=0),
            spis=format_spis(spis),
            addresses=[self._tunnel_address(node) for node in self._pair],
            offload=self._weaker_offload(),
            bytes=[],
            drops={},
        )

    def _tunnel_address(self, node: str) -> str:
        node_address = self._reports.view.topology.nodes[node].address
        return _format_address(self._reports.record.addresses.get(node, node_address))

    def _weaker_offload(self) -> Offload:
        modes = {end.offload for end in self._ends.values()}
        if not modes or "none" in modes:
            return "none"
        return "packet" if modes == {"packet"} else "crypto"


def format_spis(spis: Sequence[int | None]) -> list[str]:
    """Formats a tunnel's SPIs in hexadecimal. Returns none unless all are known."""
    return [f"{spi:#010x}" for spi in spis] if all(spis) else []


def _channel_problem(pair: NodePair, reports: Mapping[str, Report]) -> str | None:
    """Why two nodes have no channel, as either of them reports. Both must have reported."""
    first, second = pair
    return reports[first].channels.get(second) or reports[second].channels.get(first)


def pair_warnings(
    problems_by_slice: Mapping[str, Mapping[NodePair, Health]], tunnel_counts: Mapping[NodePair, int]
) -> Iterator[Alert]:
    """The warnings about tunnels. A fault that all tunnels between two nodes share gets only one warning.

    `problems_by_slice` needs to have only the slices that have a warning. `tunnel_counts` counts all tunnels.
    """
    health_by_pair: dict[NodePair, dict[str, Health]] = defaultdict(dict)
    for slice_name, problems in problems_by_slice.items():
        for pair, health in problems.items():
            health_by_pair[pair][slice_name] = health
    for pair in sorted(health_by_pair):
        yield from _warnings_for_pair(pair, health_by_pair[pair], tunnel_counts[pair])


def _warnings_for_pair(pair: NodePair, health_by_slice: Mapping[str, Health], tunnel_count: int) -> Iterator[Alert]:
    between = " and ".join(pair)
    codes = {health.code for health in health_by_slice.values()}
    covers_all_tunnels = len(health_by_slice) == tunnel_count
    if codes == {WarningCode.PROBE_LOST} and covers_all_tunnels and tunnel_count > 1:
        yield make_warning(WarningCode.PATH_LOST, f"no slice's probes pass between {between}", pair)
        return
    if WarningCode.NO_CHANNEL in codes:
        problem = next(health.detail for health in health_by_slice.values() if health.detail)
        message = f"no channel between {between}: {problem}"
        is_any_down = any(health.is_down for health in health_by_slice.values())
        yield make_warning(WarningCode.NO_CHANNEL, message, pair, severity=severity_for(is_any_down))
    for slice_name, health in health_by_slice.items():
        if health.code and health.code != WarningCode.NO_CHANNEL:
            message = f"{slice_name} between {between}: {health.reason}"
            yield make_warning(health.code, message, pair, severity=severity_for(health.is_down), slice_name=slice_name)
