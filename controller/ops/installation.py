"""`pqslice install`, `restart` and `uninstall`: puts pqslice under systemd, upgrades it, and takes it off again."""

import contextlib
import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import AsyncIterator
from pathlib import Path

from pqslice.common.errors import PqsliceError
from pqslice.common.files import exclusive_lock
from pqslice.common.tasks import EXPECTED_ERRORS
from pqslice.controller.edge_client.daemon import client_lock, disconnect
from pqslice.controller.ops import installed_units, systemd_units, teardown
from pqslice.controller.ops.installed_units import has_systemd, systemctl
from pqslice.controller.ops.systemd_units import Role
from pqslice.controller.runtime import gateway_report_file, requirements
from pqslice.controller.runtime.settings import Settings
from pqslice.controller.runtime.state_directory import StateDirectory
from pqslice.dpu.userspace.engine_control import EngineControl
from pqslice.ovs.client.bridge import BRIDGE

log = logging.getLogger(__name__)

# The units have `PrivateTmp=yes`, so they cannot see a program that is installed under one of these.
TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp")


def unit_files(role: Role, settings: Settings) -> dict[str, str]:
    """The text of each unit that the role needs, by the unit's name."""
    # The PATH comes last, because it may lead to another installation.
    directories = [str(Path(sys.executable).parent), sysconfig.get_path("scripts"), *os.get_exec_path()]
    pqslice = shutil.which("pqslice", path=os.pathsep.join(directories))
    if pqslice is None:
        raise PqsliceError("the pqslice program is not on the PATH; run `make setup`, or reinstall pqslice")
    return systemd_units.render(role, settings, Path(pqslice), Path(requirements.engine_program()))


async def install(role: Role, settings: Settings) -> list[str]:
    """Writes, enables and starts the role's units, and returns the names of those that changed.

    A unit that is already running is not restarted.
    """
    _require_units_can_run()
    _require_role_is_set_up(role, settings)

    texts = unit_files(role, settings)
    present = await installed_units.find(list(texts))
    for unit in present:
        if not systemd_units.belongs_to(unit.text, settings):
            raise PqsliceError(f"{unit.name} is of an installation with another `state_dir`; uninstall that first")
    already_enabled = {unit.name for unit in present if unit.is_enabled}
    rewritten = await installed_units.write(texts)
    await systemctl("enable", "--now", *texts)
    return [name for name in texts if name in rewritten or name not in already_enabled]


async def install_guard(settings: Settings) -> None:
    """Installs only the guard unit, for an edge client that is started by hand.

    Without the unit, traffic to the slice's prefixes could leave by the default route after the next boot.
    """
    guard = systemd_units.GUARD
    # A lab's client has a state directory of its own, and must not install a unit on the real machine.
    uses_default_state_dir = settings.state_dir == Settings().state_dir
    if not uses_default_state_dir or not has_systemd() or _is_installed_in_temporary_directory():
        return
    # The client's own unit gets here too, and cannot reach systemd from its sandbox.
    if installed_units.is_enabled(guard) or (installed_units.LOCAL_DIRECTORY / guard).exists():
        return
    await installed_units.write({guard: unit_files("client", settings)[guard]})
    await systemctl("enable", guard)
    log.info("installed %s, which blocks other ways to the slice from each boot", guard)


async def restart() -> AsyncIterator[str]:
    """Moves this machine's units to the programs of this installation, and yields a description of each step.

    Each unit keeps the directories that it was installed with. A unit that is not running is not started.
    """
    _require_units_can_run()
    texts = {}
    running = {}
    for unit in await installed_units.find(systemd_units.all_unit_names()):
        directories = systemd_units.directories_of(unit.text)
        if directories is None:
            continue
        settings = directories.applied_to(Settings())
        texts[unit.name] = unit_files(systemd_units.role_of(unit.name), settings)[unit.name]
        if unit.is_running:
            running[unit.name] = settings

    for name in await installed_units.write(texts):
        yield f"Updated the unit {name}"
    for name in systemd_units.UPGRADE_ORDER:
        if name not in running:
            continue
        if name == systemd_units.ENGINE and await _engine_can_hand_over(running[name]):
            await systemctl("reload", name)
            yield f"Reloaded {name}"
        else:
            await systemctl("restart", name)
            yield f"Restarted {name}"


async def _engine_can_hand_over(settings: Settings) -> bool:
    """The first release's engine cannot, and is known by not telling its PID. Nor can one that does not answer."""
    with contextlib.closing(EngineControl(settings.run_dir)) as engine:
        try:
            return "pid" in await engine.request("hello")
        except EXPECTED_ERRORS:
            return False


async def uninstall(settings: Settings, purge: bool, lift_fence: bool) -> AsyncIterator[str]:
    """Removes every role from this machine, and yields a description of each thing as it is removed.

    With `purge`, the keys, the saved state and the store go too. With `lift_fence`, the Geneve filter does.
    """
    present = await installed_units.find(systemd_units.all_unit_names())
    units = [unit.name for unit in present if systemd_units.belongs_to(unit.text, settings)]
    daemons = [name for name in units if name != systemd_units.GUARD]
    await installed_units.remove(daemons)
    for name in daemons:
        yield f"the unit {name}"
    with contextlib.ExitStack() as locks:
        _lock_out_daemons(settings, locks)
        async for removed in teardown.take_down_data_path(settings):
            yield removed
        if lift_fence and await teardown.remove_geneve_filter(settings):
            yield f"the fence against Geneve, OVN's mappings and the bridge {BRIDGE}"
        if settings.client_dir.exists():
            with client_lock():
                if await disconnect(StateDirectory(settings.client_dir)):
                    yield "the client's interface, routes and filters"
        # The guard goes last. If a step above has failed, the next boot still needs its filters.
        if systemd_units.GUARD in units:
            await installed_units.remove([systemd_units.GUARD])
            yield f"the unit {systemd_units.GUARD}"
        if purge:
            for directory in state_directories(settings):
                shutil.rmtree(directory)
                yield str(directory)


def _lock_out_daemons(settings: Settings, locks: contextlib.ExitStack) -> None:
    """Takes each daemon's lock. This fails if one was started by hand and is still running."""
    lock_files = {
        "a controller": settings.node_dir / "run.lock",
        "a server": settings.server_dir / "serve.lock",
        "a gateway daemon": gateway_report_file.directory(settings.run_dir) / "run.lock",
    }
    for daemon, lock_file in lock_files.items():
        if lock_file.parent.exists():
            locks.enter_context(exclusive_lock(lock_file, daemon))


def state_directories(settings: Settings) -> list[Path]:
    """The directories that a purge deletes."""
    candidates = [
        settings.node_dir,
        settings.server_dir,
        settings.client_dir,
        settings.ppk_dir,
        settings.run_dir / "unsaved",
    ]
    return [directory for directory in candidates if directory.exists()]


def _require_role_is_set_up(role: Role, settings: Settings) -> None:
    if role == "server" and not (settings.server_dir / "store.db").exists():
        raise PqsliceError("this machine is no server yet; run `pqslice init`, or `pqslice server join`")
    if role == "client" and not (settings.client_dir / "identity.pem").exists():
        raise PqsliceError("this machine is no client yet; run `pqslice connect` with its token first")
    if role in ("node", "gateway"):
        StateDirectory.for_node(settings).load_identity()  # raises if the node has not joined
    if role == "gateway":
        requirements.charon_program(settings.charon)
        requirements.require_tools(*requirements.GATEWAY_TOOLS)


def _is_installed_in_temporary_directory() -> bool:
    prefix = Path(sys.prefix).resolve()
    return any(prefix.is_relative_to(directory) for directory in TEMPORARY_DIRECTORIES)


def _require_units_can_run() -> None:
    if _is_installed_in_temporary_directory():
        raise PqsliceError(
            f"{sys.prefix} is temporary, and hidden from the units; install pqslice elsewhere, such as /opt"
        )
    if not has_systemd():
        raise PqsliceError(
            "systemd is not running here; `pqslice install --dry-run` prints the units, to adapt to what is"
        )
