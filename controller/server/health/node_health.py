"""The health of one node. No I/O."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from pqslice.controller.model.units import format_duration
from pqslice.controller.protocol.base import HealthState
from pqslice.controller.protocol.report import Condition, NodeFacts, Report
from pqslice.controller.protocol.warning_codes import NormalCondition, WarningCode
from pqslice.controller.server.health.inputs import StatusInputs
from pqslice.controller.server.health.presences import NodePresence
from pqslice.controller.server.health.status import Alert, CordonStatus, NodeStatus
from pqslice.controller.server.health.warnings import (
    Health,
    code_from_node,
    list_names,
    make_warning,
    sanitize,
    severity_for,
)
from pqslice.controller.server.intent.view import View
from pqslice.controller.server.store.records import Cordon

CERTIFICATE_NOTICE = timedelta(days=30)  # how long before a certificate expires the warning appears
MAX_CLOCK_SKEW = 300  # in seconds. It warns early: a clock that is an hour behind refuses a new certificate

_NEVER_CONNECTED = NodePresence(report=None)
_UPLINK_FAILURES = (WarningCode.UPLINK_DOWN, WarningCode.UPLINK_NO_CARRIER)


class NodeAssessment(NamedTuple):
    status: NodeStatus
    warnings: list[Alert]


def assess_node(name: str, inputs: StatusInputs) -> NodeAssessment:
    health = _node_health(name, inputs)
    return NodeAssessment(_node_status(name, health, inputs), list(_node_warnings(name, health, inputs)))


def undeclared_warning(name: str) -> Alert:
    return make_warning(WarningCode.NODE_UNDECLARED, f"{name} has joined, but the topology does not have it", [name])


def has_lost_its_key(view: View, name: str) -> bool:
    """Whether the node's key was revoked, and no machine has reported under its name since. Its peers have no SAs."""
    return name in view.state.revoked_nodes and name not in view.facts


def _presence_of(name: str, inputs: StatusInputs) -> NodePresence | None:
    """A server may still remember the machine that had the node's name before it was replaced."""
    presence = inputs.presences.get(name)
    member = inputs.view.state.members.get(name)
    if presence and not presence.is_connected and presence.fingerprint:
        return presence if member and member.fingerprint == presence.fingerprint else None
    return presence


def _node_health(name: str, inputs: StatusInputs) -> Health:
    view = inputs.view
    if name not in view.state.members:
        if has_lost_its_key(view, name):
            return Health("down", "its key was revoked, and no machine has joined since", WarningCode.NODE_NOT_JOINED)
        return Health("pending", "it has not joined", WarningCode.NODE_NOT_JOINED)

    presence = _presence_of(name, inputs)
    report = presence.report if presence else None
    has_ever_reported = name in view.facts
    if report is None:
        if presence and presence.disconnect_reason:
            reason = f"its controller is not connected: {presence.disconnect_reason}"
            return Health("down", reason, presence.disconnect_code)
        if presence and presence.outdated_version is not None:
            reason = "it runs an earlier release, and keeps its last intent until it is upgraded"
            return Health("degraded", reason, WarningCode.NODE_OUTDATED)
        if has_lost_its_key(view, name):
            return Health(
                "down",
                "it was replaced, and no controller has connected with the new key; start or restart it",
                WarningCode.NODE_UNREACHABLE,
            )
        if presence or inputs.just_started:
            return Health("pending", "its controller has not reported yet")
        state: HealthState = "down" if has_ever_reported else "pending"
        return Health(state, "its controller has not connected", WarningCode.NODE_UNREACHABLE)

    condition = report.trouble
    if condition and condition.code != NormalCondition.STARTING:
        return Health("down", _describe(condition, name, view), code_from_node(condition.code))
    if condition or not has_ever_reported:
        return Health("pending", "its controller is starting")
    return Health("up")


def _describe(condition: Condition, name: str, view: View) -> str:
    """A node knows its uplink only as an interface. The topology adds where that leads."""
    if condition.code not in _UPLINK_FAILURES:
        return condition.message
    neighbours = sorted(end for link in view.underlay.links_of(name) for end in link.between if end != name)
    if not neighbours:
        return condition.message
    links = "link" if len(neighbours) == 1 else "links"
    return f"{condition.message} (the {links} to {list_names(neighbours)})"


def _summarise(health: Health, presence: NodePresence, facts: NodeFacts | None) -> str | None:
    """The node's reason without the node's own words, which may name its files, devices and addresses."""
    if presence.report is None and presence.disconnect_reason and health.code == presence.disconnect_code:
        return "its controller is not connected"
    if presence.report is None or not health.is_down:
        return health.reason
    if health.code in _UPLINK_FAILURES:
        return "its uplink is down"
    if health.code == WarningCode.BACKEND:
        return "its engine does not work" if facts and facts.backend == "engine" else "its IPsec does not work"
    return "its data path does not work"


def _unknown_since(name: str, presence: NodePresence, inputs: StatusInputs) -> datetime | None:
    """Since when a node that may be carrying traffic has not reported."""
    if presence.report or name not in inputs.view.facts:
        return None
    if presence.heard_at:
        return datetime.fromtimestamp(presence.heard_at, UTC)
    return inputs.started_at


def _uplink_state(report: Report) -> Literal["up", "degraded", "down"] | None:
    codes = {condition.code for condition in (report.trouble, *report.warnings) if condition}
    if not codes.isdisjoint(_UPLINK_FAILURES):
        return "down"
    if WarningCode.BOND_MEMBER_DOWN in codes:
        return "degraded"
    return "up" if report.facts else None


def _node_warnings(name: str, health: Health, inputs: StatusInputs) -> Iterator[Alert]:
    presence = _presence_of(name, inputs) or _NEVER_CONNECTED
    if cordon := inputs.view.state.cordons.get(name):
        yield make_warning(WarningCode.NODE_CORDONED, _describe_cordon(name, cordon, health), [name])
    elif health.code:
        yield make_warning(health.code, f"{name}: {health.reason}", [name], severity=severity_for(health.is_down))

    expires = presence.certificate_expires
    # The warning `clock` already covers a certificate that is outside its dates.
    if expires and expires - inputs.now < CERTIFICATE_NOTICE and health.code != WarningCode.CLOCK:
        yield make_warning(WarningCode.CERTIFICATE_EXPIRING, f"{name}'s certificate ends on {expires:%Y-%m-%d}", [name])
    if abs(presence.clock_skew) > MAX_CLOCK_SKEW:
        yield make_warning(
            WarningCode.CLOCK, f"{name}: its clock is {_describe_skew(presence.clock_skew)} the server's", [name]
        )

    report = presence.report
    if report is None:
        return
    for condition in report.warnings:
        yield make_warning(code_from_node(condition.code), f"{name}: {_describe(condition, name, inputs.view)}", [name])
    if report.guarantee_problem:
        yield make_warning(WarningCode.GUARANTEE_NOT_ENFORCED, f"{name}: {report.guarantee_problem}", [name])


def _describe_cordon(name: str, cordon: Cordon, health: Health) -> str:
    message = f"{name} has been cordoned since {cordon.since:%Y-%m-%d %H:%M} UTC"
    if cordon.reason:
        message += f" ({cordon.reason})"
    if health.state != "up":
        message += f", and is away: {health.reason}"
    return message


def _describe_skew(seconds_ahead: float) -> str:
    minutes = round(abs(seconds_ahead) / 60)
    direction = "ahead of" if seconds_ahead > 0 else "behind"
    return f"{format_duration(minutes * 60)} {direction}"


def _node_status(name: str, health: Health, inputs: StatusInputs) -> NodeStatus:
    view = inputs.view
    presence = _presence_of(name, inputs) or _NEVER_CONNECTED
    member = view.state.members.get(name)
    status = NodeStatus(
        name=name,
        state=health.state,
        reason=sanitize(health.reason) or None,
        summary=_summarise(health, presence, view.facts.get(name)),
        unknown_since=_unknown_since(name, presence, inputs),
        address=str(view.topology.nodes[name].address),
        version=presence.outdated_version,
        identity=str(member.identity_algorithms) if member else None,
        certificate_expires=presence.certificate_expires,
    )
    if cordon := view.state.cordons.get(name):
        details = CordonStatus(since=cordon.since, actor=cordon.actor, reason=sanitize(cordon.reason) or None)
        status = status.model_copy(update={"cordoned": True, "cordon": details})
    if name in view.facts:
        status = _with_stored_facts(status, view.facts[name])
    if presence.report:
        status = _with_reported_details(status, presence.report)
    return status


def _with_stored_facts(status: NodeStatus, facts: NodeFacts) -> NodeStatus:
    details = {
        "backend": facts.backend,
        "mode": facts.mode,
        "uplink": facts.uplink,
        "uplink_mtu": facts.uplink_mtu,
        "max_tunnels": facts.max_tunnels,
        "vfs": facts.vfs,
        "chassis": facts.chassis,
    }
    return status.model_copy(update=details)


def _with_reported_details(status: NodeStatus, report: Report) -> NodeStatus:
    details = {
        "version": report.version,
        "uplink_state": _uplink_state(report),
        "offload": report.offload,
        "offload_reason": sanitize(report.why_not_better) or None,
        "fast_path": report.fast_path,
        "fast_path_reason": sanitize(report.fast_path_reason) or None,
        "tunnels": report.tunnels,
        "sas": report.sas,
    }
    return status.model_copy(update=details)
