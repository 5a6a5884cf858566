"""`pqslice bundle`: an archive to attach to a bug report.

Every file in it is listed here by name, so no secret gets in by lying in the same directory.
"""

import asyncio
import contextlib
import dataclasses
import io
import json
import os
import platform
import subprocess
import tarfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pqslice.common.errors import describe_error
from pqslice.common.files import write_private
from pqslice.common.tasks import EXPECTED_ERRORS
from pqslice.common.version import installed_version
from pqslice.controller.api_client import LABS_DIR, ApiClient, api_path, lab_name
from pqslice.controller.ops import doctor
from pqslice.controller.runtime import gateway_report_file
from pqslice.controller.runtime.settings import Settings
from pqslice.controller.runtime.state_directory import (
    FILES,
    PortNumbers,
    SavedGeneveFilters,
    StateDirectory,
    TenantPorts,
)
from pqslice.dpu.userspace.engine_control import EngineControl
from pqslice.ovs.client.bridge import BRIDGE

MAX_LOG_BYTES = 4 << 20
COMMAND_TIMEOUT_SECONDS = 60

# Commands whose output is included on a node, by the name of the file that holds it.
_NODE_COMMANDS = {
    "ovs": "ovs-vsctl --timeout=5 show",
    "flows": f"ovs-ofctl --timeout=30 -O OpenFlow14 dump-flows {BRIDGE}",
    "meters": f"ovs-ofctl --timeout=30 -O OpenFlow14 meter-stats {BRIDGE}",
    "links": "ip -details -statistics address",
    "routes": "ip route show table all",
    "xfrm-states": "ip -statistics xfrm state list nokeys",
    "xfrm-policies": "ip -statistics xfrm policy",
    "queues": "tc -statistics qdisc",
    "rules": "ip rule",
    "host-filters": "nft list table inet pqslice",
    "ovn-fence": "nft list table inet pqslice-ovn",
    "devlink": "devlink port",
    "journal": "journalctl --no-pager --lines=5000 --unit=pqslice*",
}

# For each file of the archive, the function that produces its content.
Collectors = dict[str, Callable[[], bytes]]


def write_bundle(file: Path, settings: Settings, connect: Callable[[], ApiClient]) -> tuple[list[str], dict[str, str]]:
    """Writes the archive. Returns the names of its files, and for each file that is missing, the reason."""
    collectors: Collectors = {"versions.json": _versions, "doctor.json": partial(_doctor_results, settings)}
    collectors |= _server_collectors(connect)
    collectors |= _node_collectors(settings)
    collectors |= _lab_collectors()

    contents = {}
    missing = {}
    for name, collect in collectors.items():
        try:
            contents[name] = collect()
        except (*EXPECTED_ERRORS, subprocess.TimeoutExpired) as error:
            missing[name] = describe_error(error)
    archive = _pack(contents | {"missing.json": _to_json(missing)})
    write_private(file.absolute(), archive)
    return list(contents), missing


def _server_collectors(connect: Callable[[], ApiClient]) -> Collectors:
    def fetch(path: str, **query: Any) -> bytes:
        with contextlib.closing(connect()) as client:
            return client.request("GET", path, None, "", "", **query).content

    return {
        "server/status.json": partial(fetch, api_path("status")),
        "server/topology.yaml": partial(fetch, api_path("topology"), format="yaml"),
        "server/audit.json": partial(fetch, api_path("audit"), limit=1000),
        "server/events.txt": partial(fetch, api_path("events"), history=True, follow=False),
        "server/metrics.txt": partial(fetch, "/metrics"),
    }


def _node_collectors(settings: Settings) -> Collectors:
    is_node = os.access(StateDirectory(settings.node_dir).identity_file, os.F_OK)
    if not is_node:
        return {}
    collectors: Collectors = {}
    for name in ("intent.json", "memory.json", "enrolment.json"):
        collectors[f"node/{name}"] = (settings.node_dir / name).read_bytes
    # A healthy node may lack these, so their absence is not reported.
    for record_type in (PortNumbers, TenantPorts, SavedGeneveFilters):
        file = settings.node_dir / FILES[record_type]
        if file.exists():
            collectors[f"node/{file.name}"] = file.read_bytes
    for name, command in _NODE_COMMANDS.items():
        collectors[f"node/{name}.txt"] = partial(_command_output, command, settings)
    gateway_reports = gateway_report_file.directory(settings.run_dir) / gateway_report_file.FILE_NAME
    if gateway_reports.exists():
        collectors["node/gateways.json"] = gateway_reports.read_bytes
    collectors["node/engine.json"] = lambda: asyncio.run(_engine_dump(settings))
    return collectors


def _lab_collectors() -> Collectors:
    lab_directory = LABS_DIR / lab_name()
    if not os.access(lab_directory, os.R_OK):
        return {}
    logs = sorted(lab_directory.glob("*/*.log"))
    return {f"lab/{log.relative_to(lab_directory)}": partial(_tail, log) for log in logs}


def _versions() -> bytes:
    versions = {"pqslice": installed_version(), "python": platform.python_version(), "system": platform.platform()}
    return _to_json(versions)


def _doctor_results(settings: Settings) -> bytes:
    return _to_json([dataclasses.asdict(result) for result in doctor.run_checks(settings)])


def _command_output(command: str, settings: Settings) -> bytes:
    environment = os.environ | {"OVS_RUNDIR": str(settings.ovs_run_dir)}
    finished = subprocess.run(
        command.split(),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    return finished.stdout


def _tail(log: Path) -> bytes:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - MAX_LOG_BYTES))
        return stream.read()


async def _engine_dump(settings: Settings) -> bytes:
    """The engine's tunnels and counters. The engine never includes keys in a reply."""
    engine = EngineControl(settings.run_dir)
    try:
        return _to_json(await engine.request("dump"))
    finally:
        engine.close()


def _to_json(document: object) -> bytes:
    return json.dumps(document, indent=2).encode()


def _pack(contents: Mapping[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, content in contents.items():
            entry = tarfile.TarInfo(f"pqslice-bundle/{name}")
            entry.size = len(content)
            entry.mtime = int(time.time())
            entry.mode = 0o600
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()
