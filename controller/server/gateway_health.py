"""The health of an IKEv2 gateway. Pure."""

from pqslice.controller.gateways.reports import GatewayReport
from pqslice.controller.server.alerts import Verdict
from pqslice.controller.server.gateway_status import GatewayStatus
from pqslice.controller.server.status import Alert
from pqslice.controller.topology.gateways import Gateway


def judge(
    slice_name: str, name: str, gateway: Gateway, report: GatewayReport | None, port: Verdict
) -> tuple[GatewayStatus, list[Alert]]:
    """`port` says how its node is, and whether its router has joined the bridge."""
    return GatewayStatus(slice=slice_name, name=name, node=gateway.node, state=port.state, reason=port.reason), []
