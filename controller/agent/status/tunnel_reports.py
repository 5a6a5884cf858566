"""Decides whether a tunnel is up, and describes the tunnel for the node's report. No I/O."""

import time
from typing import NamedTuple

from pqslice.controller.agent.peers.client_listener import ClientStatus
from pqslice.controller.agent.reconcile.snapshot import TunnelStatus
from pqslice.controller.keying.tunnel_spec import DesiredTunnel, OutboundKey, TunnelId, key_for_flow_timeout
from pqslice.controller.model.units import format_duration
from pqslice.controller.protocol.report import ClientReport, Condition, TunnelReport
from pqslice.controller.protocol.warning_codes import NormalCondition, WarningCode


class ObservedTunnel(NamedTuple):
    """Everything that a tunnel's report is made from."""

    id: TunnelId
    desired: DesiredTunnel
    status: TunnelStatus
    timeout_key: OutboundKey | None  # the key from which the installed send flow's timeout counts
    backend_failure: Condition | None
    was_ever_up: bool


def node_tunnel_report(tunnel: ObservedTunnel, channel_problem: str) -> TunnelReport:
    """Reports on a tunnel to another node. The tunnel is up if it has valid keys and its probes come back."""
    rekey_problem = tunnel.status.keys.problem
    if channel_problem:
        rekey_problem = f"no channel to {tunnel.id.peer}: {channel_problem}"
    condition = _key_condition(tunnel, rekey_problem) or _probe_condition(tunnel)
    return _tunnel_report(tunnel, condition, rekey_problem)


def client_tunnel_report(tunnel: ObservedTunnel) -> ClientReport:
    """Reports on a tunnel to an edge client.

    Only the client can open a path through NAT. So the client sends the probes, and reports whether they come back.
    """
    client = tunnel.status.client
    assert client, "the tunnel leads to an edge client"
    rekey_problem = tunnel.status.keys.problem.replace(tunnel.id.peer, "the client")
    condition = _key_condition(tunnel, rekey_problem) or _session_condition(client)
    fields = dict(_tunnel_report(tunnel, condition, rekey_problem))
    if not client.is_connected:
        fields["trouble"] = _session_condition(client)  # which is the cause of any problem with the keys
    if client.info:
        fields |= client.info.model_dump(include={"version", "backend", "path_mtu"})
    in_backend = tunnel.status.keys.in_backend
    esp_source = in_backend.peer_address if in_backend else None
    return ClientReport(**fields, is_connected=client.is_connected, heard_from=esp_source or client.address)


def _key_condition(tunnel: ObservedTunnel, rekey_problem: str) -> Condition | None:
    """Says why the tunnel has no keys that it may send under, or returns None if it has."""
    if tunnel.backend_failure:
        return tunnel.backend_failure
    outbound = tunnel.status.keys.outbound
    if outbound is None:
        if rekey_problem:
            return Condition(code=WarningCode.NO_KEYS, message=rekey_problem)
        return Condition(code=NormalCondition.STARTING, message="exchanging keys")
    expire = tunnel.desired.expire
    expires_at = key_for_flow_timeout(tunnel.timeout_key, outbound, expire).since + expire
    if time.monotonic() < expires_at:
        return None
    message = f"no rekey succeeded for {format_duration(expire)}"
    if rekey_problem:
        message += f": {rekey_problem}"
    return Condition(code=WarningCode.EXPIRED, message=message)


def _probe_condition(tunnel: ObservedTunnel) -> Condition | None:
    if tunnel.status.probe == "starting":
        return Condition(code=NormalCondition.STARTING, message="waiting for the first probe")
    if tunnel.status.probe == "lost":
        return Condition(
            code=WarningCode.PROBE_LOST, message=f"probes of {tunnel.desired.config.mtu} bytes do not come back"
        )
    return None


def _session_condition(client: ClientStatus) -> Condition | None:
    if not client.is_connected:
        return Condition(code=NormalCondition.AWAY, message=client.disconnect_reason)
    if not client.info or not client.info.path_mtu:
        return Condition(code=NormalCondition.STARTING, message="waiting for one of its probes to come back")
    return None


def _tunnel_report(tunnel: ObservedTunnel, condition: Condition | None, rekey_problem: str) -> TunnelReport:
    policy = tunnel.desired.policy
    keys = tunnel.status.keys
    exchange = keys.exchange
    agreed = exchange.proposal if exchange else None
    algorithms = agreed or policy.proposal
    psk_file = agreed.psk_file if agreed else None  # named only when the keys are known to have used it
    return TunnelReport(
        trouble=condition,
        ever_up=tunnel.was_ever_up or condition is None,
        mtu=tunnel.desired.config.mtu,
        kem=algorithms.kem,
        ecdh=algorithms.ecdh,
        psk_file=psk_file or "",
        suite=keys.suite,
        epoch=keys.epoch,
        inbound_spi=exchange.inbound_spi if exchange else None,
        outbound_spi=keys.outbound.spi if keys.outbound else None,
        demand_met=exchange.demand_met if exchange else 0,
        keyed_at=round(keys.outbound.since, 3) if keys.outbound else None,
        rekey_after=exchange.rekey_factor * policy.rekey_interval if exchange else None,
        rekey_problem=rekey_problem,
        rekeys=keys.rekeys,
        exchange_seconds=keys.exchange_seconds,
        offload=keys.in_backend.offload if keys.in_backend else "none",
    )
