"""The health of one slice, from the health of its tunnels, endpoints, IKEv2 gateways and logical switch. No I/O."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from pqslice.common.incremental import with_changes
from pqslice.controller.model.gateways import Gateway, gateway_port_name
from pqslice.controller.model.topology import Endpoint
from pqslice.controller.model.units import format_rate
from pqslice.controller.protocol.base import HealthState
from pqslice.controller.protocol.report import EndpointReport
from pqslice.controller.protocol.warning_codes import WarningCode
from pqslice.controller.server.health import client_health, endpoint_health, gateway_health, ovn_health
from pqslice.controller.server.health.gateway_status import GatewayStatus
from pqslice.controller.server.health.slice_reports import SliceReports
from pqslice.controller.server.health.status import (
    Alert,
    ClientStatus,
    EndpointStatus,
    Guarantee,
    SliceStatus,
    TunnelStatus,
)
from pqslice.controller.server.health.tunnel_health import NodePair, TunnelAssessor
from pqslice.controller.server.health.warnings import Health, make_warning, sanitize_for_tenant
from pqslice.controller.server.intent import client_records


@dataclass
class StaleParts:
    """The tunnels and endpoints of a slice whose inputs have changed. They need not exist."""

    tunnels: set[NodePair] = field(default_factory=set)
    endpoints: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class _Tunnels:
    """The assessed tunnels of one slice."""

    statuses: Mapping[NodePair, TunnelStatus] = field(default_factory=dict)
    problems: Mapping[NodePair, Health] = field(default_factory=dict)  # of those that are not up
    awaiting: Collection[NodePair] = ()  # those for which a node has yet to apply a revision
    overdue_at: float = math.inf


@dataclass(frozen=True, slots=True)
class _Endpoints:
    """The assessed endpoints of one slice, by name."""

    statuses: Mapping[str, EndpointStatus] = field(default_factory=dict)
    problems: Mapping[str, Health] = field(default_factory=dict)  # of those that count against the slice
    waiting: Mapping[str, EndpointStatus] = field(default_factory=dict)  # those whose ports hold the slice up
    warnings: Mapping[str, list[Alert]] = field(default_factory=dict)  # of those that have any
    awaiting: Collection[str] = ()


_NO_TUNNELS = _Tunnels()
_NO_ENDPOINTS = _Endpoints()


@dataclass(frozen=True, slots=True)
class SliceAssessment:
    """Everything that one slice adds to the status document."""

    status: SliceStatus
    # The tunnels' warnings are made later from `tunnel_problems`, because they depend on other slices' tunnels too.
    warnings: list[Alert]
    assessed_tunnels: _Tunnels
    assessed_endpoints: _Endpoints

    @property
    def tunnels(self) -> Mapping[NodePair, TunnelStatus]:
        return self.assessed_tunnels.statuses

    @property
    def tunnel_problems(self) -> Mapping[NodePair, Health]:
        return self.assessed_tunnels.problems

    @property
    def overdue_at(self) -> float:
        """No rekey becomes overdue before this time on the monotonic clock. The slice must then be assessed again."""
        return self.assessed_tunnels.overdue_at

    @property
    def has_warnings(self) -> bool:
        return bool(self.warnings) or any(health.code for health in self.tunnel_problems.values())


def assess_slice(reports: SliceReports) -> SliceAssessment:
    """Returns the status and the warnings of one slice."""
    assessor = _SliceAssessor(reports)
    tunnels = assessor.tunnels(_NO_TUNNELS, reports.spec.tunnels())
    return assessor.assess(tunnels, assessor.endpoints(_NO_ENDPOINTS, reports.spec.endpoints))


def reassess_slice(reports: SliceReports, earlier: SliceAssessment, stale: StaleParts) -> SliceAssessment:
    """Like `assess_slice`, but keeps the earlier results for the tunnels and endpoints that are not stale."""
    assessor = _SliceAssessor(reports)
    tunnels = earlier.assessed_tunnels
    endpoints = earlier.assessed_endpoints
    pairs = [pair for pair in sorted(stale.tunnels.union(tunnels.awaiting)) if pair in tunnels.statuses]
    names = sorted(stale.endpoints.union(endpoints.awaiting))
    return assessor.assess(assessor.tunnels(tunnels, pairs), assessor.endpoints(endpoints, names))


class _SliceAssessor:
    """Goes through the parts of one slice, and collects their warnings on the way. Use an instance only once."""

    def __init__(self, reports: SliceReports) -> None:
        self._reports = reports
        self._view = reports.view
        self._name = reports.name
        self._spec = reports.spec
        self._record = reports.record
        self._warnings: list[Alert] = []

    def tunnels(self, earlier: _Tunnels, pairs: Iterable[NodePair]) -> _Tunnels:
        """Assesses these tunnels, which must include all that `earlier` was awaiting."""
        statuses: dict[NodePair, TunnelStatus] = {}
        problems: dict[NodePair, Health | None] = {}
        awaiting = []
        overdue_at = earlier.overdue_at
        for pair in pairs:
            unapplied_count = self._reports.unapplied_count
            assessor = TunnelAssessor(self._reports, pair)
            health = assessor.health()
            statuses[pair] = assessor.status(health)
            problems[pair] = None if health.state == "up" else health
            overdue_at = min(overdue_at, assessor.overdue_at())
            if self._reports.unapplied_count != unapplied_count:
                awaiting.append(pair)
        return _Tunnels(
            statuses=with_changes(earlier.statuses, statuses),
            problems=with_changes(earlier.problems, problems),
            awaiting=tuple(awaiting),
            overdue_at=overdue_at,
        )

    def endpoints(self, earlier: _Endpoints, names: Iterable[str]) -> _Endpoints:
        """Assesses these endpoints, which must include all that `earlier` was awaiting. Removed ones are dropped."""
        statuses: dict[str, EndpointStatus | None] = {}
        problems: dict[str, Health | None] = {}
        waiting: dict[str, EndpointStatus | None] = {}
        warnings: dict[str, list[Alert] | None] = {}
        awaiting = []
        for name in names:
            unapplied_count = self._reports.unapplied_count
            endpoint = self._spec.endpoints.get(name)
            status = self._endpoint_status(name, endpoint) if endpoint else None
            statuses[name] = status
            problems[name] = _endpoint_problem(name, status) if status else None
            waiting[name] = status if status and endpoint_health.holds_up_its_slice(status) else None
            warnings[name] = self._warnings or None
            self._warnings = []
            if self._reports.unapplied_count != unapplied_count:
                awaiting.append(name)
        return _Endpoints(
            statuses=with_changes(earlier.statuses, statuses),
            problems=with_changes(earlier.problems, problems),
            waiting=with_changes(earlier.waiting, waiting),
            warnings=with_changes(earlier.warnings, warnings),
            awaiting=tuple(awaiting),
        )

    def assess(self, tunnels: _Tunnels, endpoints: _Endpoints) -> SliceAssessment:
        for name in sorted(endpoints.warnings):
            self._warnings += endpoints.warnings[name]
        status = self._slice_status(tunnels, endpoints)
        return SliceAssessment(status, self._warnings, tunnels, endpoints)

    def _slice_status(self, tunnels: _Tunnels, endpoints: _Endpoints) -> SliceStatus:
        refusals = self._check_refusals()
        self._check_offload()
        if tunnels.statuses:
            self._check_mtu()
        missing_hub = self._check_hub()
        missing_ports = self._check_waiting_endpoints(endpoints.waiting)
        gateways = {name: self._gateway_status(name, gateway) for name, gateway in (self._spec.gateways or {}).items()}
        clients = self._client_statuses()
        switch_record = self._view.state.switches.get(self._record.id)
        switch = ovn_health.assess_switch(self._name, self._record, switch_record, self._localnet_health)
        self._warnings += switch.warnings

        # Among equally bad parts, the first gives the slice its reason. Edge clients never affect their slice.
        parts = [
            *switch.parts,
            *refusals,
            *_unhealthy_tunnels(tunnels),
            *missing_hub,
            *(endpoints.problems[name] for name in sorted(endpoints.problems)),
            *_unhealthy_gateways(gateways),
            *self._check_applied(),
        ]
        all_endpoints = {**switch.endpoints, **endpoints.statuses} if switch.endpoints else endpoints.statuses
        is_all_down = (
            _are_all_down(switch.parts)
            or _are_all_down(tunnels.statuses.values())
            or _are_all_down(all_endpoints.values())
        )
        health = _health_from_parts([*parts, *missing_ports])
        is_rest_as_expected = all(map(self._is_up_or_on_away_node, parts))
        # Validation is skipped, because it would take time for every endpoint.
        return SliceStatus.model_construct(
            name=self._name,
            state="down" if is_all_down else health.state,
            reason=health.reason,
            unknown_since=self._reports.unknown_since(self._spec.nodes),
            in_maintenance=health.state != "up" and is_rest_as_expected and not missing_ports,
            awaits_ports=bool(missing_ports) and is_rest_as_expected,
            tenant=self._spec.tenant,
            managed_by=self._record.managed_by,
            mtu=self._view.mtu(self._name),
            vni=self._record.vni,
            guarantee=self._guarantee() if self._spec.guaranteed else None,
            ovn=switch.status,
            endpoints=cast(dict[str, EndpointStatus], all_endpoints),
            clients=clients,
            gateways=gateways or None,
        )

    def _is_up_or_on_away_node(self, part: Health) -> bool:
        return part.state == "up" or any(self._reports.nodes[node].is_away for node in part.nodes)

    def _warn(self, code: WarningCode, message: str, node: str | None = None) -> None:
        nodes = [node] if node else []
        self._warnings.append(make_warning(code, message, nodes, slice_name=self._name))

    def _check_applied(self) -> list[Health]:
        """Returns a `pending` part for each connected node that lacks the slice's latest change, whatever that was."""
        return [
            Health("pending", f"waiting for {node} to apply it", nodes=[node])
            for node in self._spec.nodes
            if node in self._reports.by_node and not self._reports.has_applied(node, self._record.revision)
        ]

    def _check_refusals(self) -> list[Health]:
        """Returns a `down` part for each node on which OVS refuses the slice's flows."""
        parts: list[Health] = []
        for node in self._spec.nodes:
            refusal = sanitize_for_tenant(self._reports.latest(node).refusal)
            if refusal:
                parts.insert(0, Health("down", f"{node}: {refusal}"))
                self._warn(WarningCode.FLOWS_REFUSED, f"{self._name} on {node}: {refusal}", node)
        return parts

    def _check_offload(self) -> None:
        for node in self._spec.nodes:
            reason = sanitize_for_tenant(self._reports.latest(node).why_in_software)
            if reason:
                self._warn(WarningCode.FLOWS_IN_SOFTWARE, f"{self._name} on {node}: {reason}", node)

    def _check_mtu(self) -> None:
        mtu = self._view.mtu(self._name)
        fit = self._view.mtu_fit(self._name)
        if fit and mtu > fit.mtu:
            message = f"{self._name} has an MTU of {mtu}, but {fit.bottleneck}, which leaves {fit.mtu}"
            self._warn(WarningCode.MTU_TOO_LARGE, message, fit.node)

    def _check_hub(self) -> list[Health]:
        """Returns a `down` part if the slice has several nodes and no tunnels between them."""
        if self._spec.connectivity != "none" or len(self._spec.members) <= 1:
            return []
        reason = "it has no hub, so its nodes do not reach each other"
        self._warn(WarningCode.NO_HUB, f"{self._name}: {reason}")
        return [Health("down", reason)]

    def _check_waiting_endpoints(self, waiting: Mapping[str, EndpointStatus]) -> list[Health]:
        """Returns one `pending` part, and raises one warning, however many endpoints are waiting for their ports."""
        if not waiting:
            return []
        name = min(waiting)
        first = waiting[name]
        others = f"; {len(waiting) - 1:,} more waiting" if len(waiting) > 1 else ""
        self._warn(
            WarningCode.PORT_NOT_READY, f"{self._name}/{name} on {first.node}: {first.reason}{others}", first.node
        )
        return [Health("pending", f"endpoint {name}: {first.reason}{others}")]

    def _endpoint_status(self, name: str, endpoint: Endpoint) -> EndpointStatus:
        attachment = self._record.endpoints.attached.get(name)
        # A guest that moves is on only one of its two ports, and a container's port comes and goes with it.
        may_lack_port = endpoint.is_moving or attachment is not None
        ports = [
            self._port_status(name, location.node, location.port, may_lack_port=may_lack_port)
            for location in endpoint.locations
        ]
        return endpoint_health.combine(endpoint, ports, attachment)

    def _port_status(self, name: str, node: str, port: str, *, may_lack_port: bool = False) -> EndpointStatus:
        slice_report = self._reports.current(node, endpoint=name)
        if slice_report is None or name not in slice_report.endpoints:
            health = self._reports.health_if_unreported(node)
            return EndpointStatus(
                state=health.state, reason=health.reason, unknown_since=health.unknown_since, node=node, port=port
            )
        if slice_report.refusal:
            return EndpointStatus(state="down", reason=sanitize_for_tenant(slice_report.refusal), node=node, port=port)

        report = slice_report.endpoints[name]
        subject = f"{self._name}/{name} on {node}"
        state = "waiting" if may_lack_port and report.port_fault else report.state
        if state == "down":
            code = WarningCode.PORT_LOST if report.port_fault else WarningCode.ENDPOINT_DOWN
            self._warn(code, f"{subject}: {report.reason}", node)
        if report.floods_dhcp:
            self._warn(WarningCode.DHCP_FLOOD, f"{subject} sends too many DHCP requests, so they are dropped", node)
        if report.sends_too_big:
            mtu = self._view.mtu(self._name)
            self._warn(WarningCode.PACKETS_TOO_BIG, f"{subject} sends packets over the slice's MTU, {mtu}", node)
        return EndpointStatus(
            state=state,
            reason=sanitize_for_tenant(report.reason) or None,
            node=node,
            port=port,
            interface=sanitize_for_tenant(report.interface) or None,
            is_idle_tap=report.port_fault == "idle_tap",
            pci=sanitize_for_tenant(report.pci) or None,
            ip=[],
            mac=sanitize_for_tenant(report.mac) or None,
        )

    def _client_statuses(self) -> dict[str, ClientStatus] | None:
        clients = self._spec.clients
        if not clients:
            return None
        statuses: dict[str, ClientStatus] = {}
        for name in self._record.seats:
            client = clients.members[name]
            steering_port = None
            if client.node and client.port:
                steering_port = self._port_status(name, client.node, client.port)
            statuses[name] = client_health.assess_client(
                self._view,
                self._name,
                name,
                gateway_report=self._reports.by_node.get(clients.gateway),
                is_current=self._reports.has_applied_settings(clients.gateway),
                health_if_unreported=self._reports.health_if_unreported(clients.gateway),
                steering_port=steering_port,
            )
        return statuses | self._revoked_client_statuses(statuses)

    def _revoked_client_statuses(self, present: Mapping[str, ClientStatus]) -> dict[str, ClientStatus]:
        """A client counts as revoked until it is out, and after that until it is given a new token."""
        state = self._view.state
        statuses = {}
        for key in sorted(state.revoked_clients_by_slice[self._record.id]):
            revoked = state.revoked_clients[key]
            is_out = revoked.is_out or (
                revoked.gateway in self._spec.nodes and self._reports.has_applied(revoked.gateway, revoked.revision)
            )
            is_invited_again = client_records.has_credentials(self._record.seats.get(revoked.name))
            if revoked.tenant == self._spec.tenant and not (is_out and is_invited_again):
                statuses[revoked.name] = client_health.assess_revoked_client(
                    self._name, revoked, present.get(revoked.name), is_out=is_out
                )
        return statuses

    def _gateway_status(self, name: str, gateway: Gateway) -> GatewayStatus:
        slice_report = self._reports.current(gateway.node)
        port_name = gateway_port_name(self._record.id, name)
        port_report = slice_report.endpoints.get(port_name) if slice_report else None
        gateway_report = slice_report.gateways.get(name) if slice_report else None
        port_health = self._automatic_port_health(gateway.node, port_report)
        if self._reports.nodes[gateway.node].uplink_state == "down" and self._reports.is_known_to_be_down(gateway.node):
            port_health = self._reports.health_if_unreported(gateway.node)
        is_port_missing = bool(port_report and port_report.port_fault)
        assessment = gateway_health.assess_gateway(
            self._name, name, gateway, self._spec.security, gateway_report, port_health, is_port_missing=is_port_missing
        )
        self._warnings += assessment.warnings
        return assessment.status

    def _localnet_health(self, node: str) -> Health:
        slice_report = self._reports.current(node)
        health = self._automatic_port_health(node, slice_report.localnet if slice_report else None)
        return replace(health, nodes=[node])

    def _automatic_port_health(self, node: str, report: EndpointReport | None) -> Health:
        """The health of a port that OVN or the gateway daemon creates.

        While such a port is missing it is `pending` and not `waiting`, because it should appear without an operator.
        """
        if report is None:
            return self._reports.health_if_unreported(node)
        if report.state == "up":
            return Health("up")
        state: HealthState = "pending" if report.state == "waiting" or report.port_fault else "down"
        return Health(state, sanitize_for_tenant(f"{node}: {report.reason}"))

    def _guarantee(self) -> Guarantee:
        rate = format_rate(self._spec.guaranteed)
        for node in self._spec.members:
            if self._reports.current(node) is None:
                problem = "it has not applied the slice"
            else:
                problem = self._reports.by_node[node].guarantee_problem
            if problem:
                return Guarantee(rate=rate, state="booked", reason=sanitize_for_tenant(f"{node}: {problem}"))
        return Guarantee(rate=rate, state="enforced")


def _are_all_down(parts: Collection[Health | TunnelStatus | EndpointStatus]) -> bool:
    return bool(parts) and all(part.state == "down" for part in parts)


def _unhealthy_tunnels(tunnels: _Tunnels) -> list[Health]:
    statuses = [tunnels.statuses[pair] for pair in sorted(tunnels.problems)]
    return [
        Health(tunnel.state, f"{' to '.join(tunnel.nodes)}: {tunnel.reason}", nodes=tunnel.nodes) for tunnel in statuses
    ]


def _endpoint_problem(name: str, status: EndpointStatus) -> Health | None:
    """An endpoint that is waiting for its port is counted apart, in `_Endpoints.waiting`."""
    if status.state == "up" or status.state == "waiting":
        return None
    return Health(status.state, f"endpoint {name}: {status.reason}", nodes=[status.node])


def _unhealthy_gateways(gateways: Mapping[str, GatewayStatus]) -> list[Health]:
    return [
        Health(gateway.state, f"gateway {name}: {gateway.reason}", nodes=[gateway.node])
        for name, gateway in gateways.items()
        if gateway.state != "up"
    ]


def _health_from_parts(parts: Sequence[Health]) -> Health:
    """The slice takes its reason from its worst part. One part that is down makes the slice only `degraded`."""
    for state in ("down", "degraded", "pending"):
        for part in parts:
            if part.state == state:
                return Health("pending" if state == "pending" else "degraded", part.reason)
    return Health("up")
