"""`pqslice doctor`: checks what this machine can do, and says how to fix what it cannot. It changes nothing."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

from pqslice.common.errors import PqsliceError, describe_error
from pqslice.common.subprocesses import run_tool
from pqslice.common.tasks import EXPECTED_ERRORS
from pqslice.controller.ike_gateway import capabilities, plan
from pqslice.controller.ops import card_checks
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.runtime import gateway_report_file, requirements
from pqslice.controller.runtime.addresses import parse_host_and_port
from pqslice.controller.runtime.nftables_support import check_nftables
from pqslice.controller.runtime.settings import NODE_PORT, Settings
from pqslice.controller.runtime.state_directory import Enrolment, StateDirectory
from pqslice.dpu.fast_path import classifier
from pqslice.dpu.host import tc_filters
from pqslice.dpu.host.links import Links, find_uplink
from pqslice.dpu.nic.machine import Machine
from pqslice.dpu.userspace.engine_control import EngineControl
from pqslice.dpu.xfrm.kernel_support import find_kernel_problem
from pqslice.ovs.client.bridge import Bridge
from pqslice.pqc.primitives import hybrid
from pqslice.pqc.transport import tls, tls_parameters

REQUIRED_TOOLS = ("ovs-vswitchd", "ovs-ofctl", "ip", "tc", "nft", "ethtool")


@dataclass(frozen=True)
class CheckResult:
    """One line of the report. The field names are the keys of `pqslice doctor --json`."""

    check: str
    state: Literal["ok", "warning", "error"]
    detail: str


@dataclass(frozen=True)
class _Check:
    name: str
    # Returns what it found, or raises an error that names the cause and the cure.
    run: Callable[[], str | None]
    # A failure is an error if this machine cannot do its job without the thing checked, and otherwise a warning.
    is_required: bool


def run_checks(settings: Settings) -> list[CheckResult]:
    """Runs every check that applies to this machine."""
    results = []
    for check in _applicable_checks(settings):
        try:
            detail = check.run() or "yes"
        except EXPECTED_ERRORS as error:
            is_error = check.is_required or isinstance(error, card_checks.CardUnusable)
            results.append(CheckResult(check.name, "error" if is_error else "warning", describe_error(error)))
        else:
            results.append(CheckResult(check.name, "ok", detail))
    return results


def next_step(results: list[CheckResult]) -> str | None:
    """The error to fix first. The checks are in such an order that an error may be the cause of later ones."""
    for result in results:
        if result.state == "error":
            return f"{result.check}: {result.detail}"
    return None


def _applicable_checks(settings: Settings) -> list[_Check]:
    state_dir = StateDirectory(settings.node_dir)
    is_root = os.geteuid() == 0
    is_node = os.access(state_dir.identity_file, os.F_OK)
    kernel_backend_problem = find_kernel_problem() if is_root else "only root can ask"
    uses_engine = bool(kernel_backend_problem) or settings.backend == "engine"

    checks = [
        _Check("root", partial(requirements.require_root, "a node or a lab"), is_required=is_node),
        _Check("tools", partial(requirements.require_tools, *REQUIRED_TOOLS), is_required=True),
        _Check("post-quantum", _check_algorithms, is_required=True),
        _Check("AES in the CPU", _check_aes_instructions, is_required=False),
        _Check("kernel backend", partial(_check_kernel_backend, kernel_backend_problem), is_required=False),
        _Check("engine program", requirements.engine_program, is_required=True),
        _Check("dashboard", requirements.require_dashboard, is_required=False),
        _Check("TUN", requirements.require_tun, is_required=uses_engine and is_root),
    ]
    if is_root:
        checks += [
            _Check("packet filters", tc_filters.check_support, is_required=is_node),
            _Check("nftables", lambda: asyncio.run(check_nftables()), is_required=is_node),
            _Check("classifier", classifier.check_support, is_required=False),
            _Check("card", lambda: asyncio.run(_check_card(settings)), is_required=False),
            _Check("Open vSwitch", lambda: asyncio.run(_check_ovs(settings)), is_required=is_node),
            _Check("offload", lambda: asyncio.run(card_checks.check_offload(settings)), is_required=is_node),
            _Check("strongSwan", partial(_check_strongswan, settings), is_required=False),
        ]
    if is_node:
        checks += [
            _Check("engine", lambda: asyncio.run(_check_engine(settings)), is_required=uses_engine),
            _Check("certificate", partial(_check_certificate, state_dir), is_required=True),
            _Check("address", lambda: asyncio.run(_check_address(state_dir)), is_required=True),
            _Check("server", lambda: asyncio.run(_check_servers(state_dir)), is_required=False),
            _Check("gateways", partial(_check_ike_gateways, state_dir, settings), is_required=True),
        ]
    return checks


def _check_algorithms() -> str:
    initiator = hybrid.Initiator("ML-KEM-1024", "X25519")
    reply, secret = hybrid.respond("ML-KEM-1024", "X25519", initiator.shares)
    if initiator.finish(reply) != secret:
        raise PqsliceError("liboqs disagrees with itself; reinstall pqslice")
    tls_parameters.new_context()
    return f"ML-KEM works, and TLS has {tls_parameters.GROUP} and ML-DSA-87"


def _check_aes_instructions() -> None:
    if not re.search(r"\baes\b", Path("/proc/cpuinfo").read_text()):
        raise PqsliceError("no AES instructions, so software ESP is slow; in a VM, pass the host's CPU through")


def _check_kernel_backend(problem: str | None) -> str:
    if problem:
        raise PqsliceError(f"{problem}; the engine takes its place. For offload, load esp4, esp6 and openvswitch")
    return "ESP and the openvswitch module are there"


async def _check_card(settings: Settings) -> str:
    return await card_checks.check_card(Machine(settings.ovs_run_dir), card_checks.saved_node(settings))


async def _check_ovs(settings: Settings) -> str:
    async with Bridge.open(settings.ovs_run_dir, lambda: None) as bridge:
        await run_tool("env", f"OVS_RUNDIR={settings.ovs_run_dir}", "ovs-appctl", "--timeout=5", "version")
        return f"it is running, with hw-offload {bridge.get_other_config('hw-offload') or 'false'}"


async def _check_engine(settings: Settings) -> str:
    engine = EngineControl(settings.run_dir)
    hello = await engine.request("hello")
    engine.close()
    return f"version {hello['version']} is running, with {hello['workers']} workers"


def _check_certificate(state_dir: StateDirectory) -> str:
    identity = state_dir.load_identity()
    valid_from = identity.chain[0].not_valid_before_utc
    if not valid_from < datetime.now(UTC) < identity.expires:
        raise PqsliceError("it is not valid at this time; set the clock, or run `pqslice join --replace`")
    return f"for {identity.subject.name}, until {identity.expires:%Y-%m-%d}"


def _check_strongswan(settings: Settings) -> str:
    try:
        program = requirements.charon_program(settings.charon)
    except PqsliceError:
        if settings.charon:
            raise
        return "not installed; only IKEv2 gateways need it"
    requirements.require_tools(*requirements.GATEWAY_TOOLS)
    found = asyncio.run(capabilities.probe(program))
    return f"{found.version} at {program} {found.describe()}"


def _check_ike_gateways(state_dir: StateDirectory, settings: Settings) -> str:
    desired = plan.plan_gateways(state_dir.load(Intent))
    if not desired:
        return "this node has none"
    charon = requirements.charon_program(settings.charon)
    requirements.require_tools(*requirements.GATEWAY_TOOLS)
    reported = gateway_report_file.read(settings.run_dir)
    if desired.keys() - reported.keys():
        raise PqsliceError("their daemon is not running; run `pqslice install gateway`")
    return f"the daemon has taken up {len(desired)}, with {charon}"


async def _check_address(state_dir: StateDirectory) -> str:
    node = state_dir.load(Intent).node
    if node is None:
        return "the topology does not have this node yet"
    async with Links.open() as links:
        uplink = find_uplink(await links.list_links(), node.address, node.uplink)
    if not uplink.up:
        raise PqsliceError(f"the uplink is down; run `ip link set {uplink.name} up`")
    return f"{node.address}, by {uplink.name} with an MTU of {uplink.mtu}"


async def _check_servers(state_dir: StateDirectory) -> str:
    """Connects without the node's certificate. With it, the server would close the controller's own connection."""
    servers = state_dir.load(Intent).servers or state_dir.load(Enrolment).servers
    for server in servers:
        try:
            anonymous = tls.TlsContext([state_dir.load_identity().root])
            host, port = parse_host_and_port(server, NODE_PORT)
            channel = await anonymous.connect(host, port, "server")
        except EXPECTED_ERRORS as error:
            raise PqsliceError(f"{server}: {describe_error(error)}; check that `pqslice serve` runs there") from None
        with contextlib.closing(channel):
            await channel.drain()
    return f"{', '.join(servers)} answers"
