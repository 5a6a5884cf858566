"""Recognises a slice that is up, without building its status. No I/O.

A request that waits for thousands of new slices needs no more than that. `slice_health.py` decides every other case.
"""

from pqslice.controller.server.health.slice_reports import SliceReports
from pqslice.controller.server.health.tunnel_health import TunnelAssessor


def is_plainly_up(reports: SliceReports) -> bool:
    """True only if `assess_slice` would find the slice `up`. False means that it has to be asked."""
    spec = reports.spec
    if spec.ovn or spec.gateways or spec.connectivity == "none":
        return False
    for node in spec.nodes:
        if not reports.has_applied(node, reports.record.revision) or reports.latest(node).refusal:
            return False
    for name, endpoint in spec.endpoints.items():
        for location in endpoint.locations:
            port = reports.latest(location.node).endpoints.get(name)
            if port is None or port.state != "up" or port.port_fault:
                return False
    return all(TunnelAssessor(reports, pair).health().state == "up" for pair in spec.tunnels())
