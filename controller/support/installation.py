"""Puts pqslice under systemd, and takes away all that it has put on a machine."""

import contextlib
import shutil
import socket
import sys
import sysconfig
from collections.abc import AsyncIterator
from pathlib import Path

from pqslice.common.errors import PqsliceError
from pqslice.common.files import sole_owner
from pqslice.common.tasks import run_tool
from pqslice.controller import requirements
from pqslice.controller.edge import client
from pqslice.controller.gateways import in_kernel, reports
from pqslice.controller.node import backends
from pqslice.controller.node.disk import Disk, Memory
from pqslice.controller.protocol import Intent
from pqslice.controller.settings import Settings
from pqslice.controller.support import units
from pqslice.controller.support.units import Role
from pqslice.dpu.kernel import guards
from pqslice.dpu.links import Links, find_uplink
from pqslice.dpu.port_rates import PortRates
from pqslice.dpu.shaping import Shaper
from pqslice.ovs import shield
from pqslice.ovs.bridge import BRIDGE, Bridge
from pqslice.ovs.nftables import Rules
from pqslice.ovs.ovn import fence
from pqslice.ovs.ovn.settings import ChassisSettings

UNIT_DIRECTORY = Path("/etc/systemd/system")
TEMPORARY = ("/tmp", "/var/tmp")


def unit_files(role: Role, settings: Settings) -> dict[str, str]:
    pqslice = shutil.which("pqslice", path=sysconfig.get_path("scripts")) or shutil.which("pqslice")
    if pqslice is None:
        raise PqsliceError("the pqslice program is not on the PATH; run `make setup`, or reinstall pqslice")
    return units.render(role, settings, Path(pqslice), Path(requirements.engine_program()))


def _check_ready(role: Role, settings: Settings) -> None:
    if role == "server" and not (settings.server_dir / "store.db").exists():
        raise PqsliceError("this machine is no server yet; run `pqslice init`, or `pqslice server join`")
    if role == "client" and not (settings.client_dir / "identity.pem").exists():
        raise PqsliceError("this machine is no client yet; run `pqslice connect` with its token first")
    if role in ("node", "gateway"):
        Disk.of(settings).identity()
    if role == "gateway":
        requirements.charon_program(settings.charon)
        requirements.need_tools(*requirements.GATEWAY_TOOLS)


async def install(role: Role, settings: Settings) -> list[str]:
    """Returns the units that were written. One that is running is not restarted."""
    if any(Path(sys.prefix).resolve().is_relative_to(each) for each in TEMPORARY):
        raise PqsliceError(
            f"{sys.prefix} is temporary, and hidden from the units; install pqslice elsewhere, such as /opt"
        )
    if not Path("/run/systemd/system").is_dir():
        raise PqsliceError("systemd is not running here; --dry-run prints the units, to adapt to what is")
    _check_ready(role, settings)
    wanted, written = unit_files(role, settings), []
    for name, text in wanted.items():
        file = UNIT_DIRECTORY / name
        if file.exists() and not units.belongs_to(file.read_text(), settings):
            raise PqsliceError(f"{file} is of an installation with another `state_dir`; uninstall that first")
        written += [] if file.exists() and file.read_text() == text else [name]
    for name in written:
        (UNIT_DIRECTORY / name).write_text(wanted[name])
    await run_tool("systemctl", "daemon-reload")
    await run_tool("systemctl", "enable", "--now", *wanted, timeout=300)
    return written


async def uninstall(settings: Settings, purge: bool) -> AsyncIterator[str]:
    """Says each thing as it goes."""
    files = (UNIT_DIRECTORY / name for names in units.NAMES.values() for name in names)
    if ours := [file for file in files if file.exists() and units.belongs_to(file.read_text(), settings)]:
        # Disabled first, or stopping the guard would stop Open vSwitch with it.
        for verb in ("disable", "stop"):
            await run_tool("systemctl", verb, *(file.name for file in ours), timeout=300)
        for file in ours:
            file.unlink()
            yield f"the unit {file.name}"
        await run_tool("systemctl", "daemon-reload")
    with contextlib.ExitStack() as locks:
        for lock, what in [
            (settings.node_dir / "run.lock", "a controller"),
            (settings.server_dir / "serve.lock", "a server"),
            (reports.directory(settings.run_dir) / "run.lock", "a gateway daemon"),
        ]:
            if lock.parent.exists():
                locks.enter_context(sole_owner(lock, what))
        async for each in _take_down_data_path(settings):
            yield each
        if settings.client_dir.exists():
            with client.sole_client():
                if await client.disconnect():
                    yield "the client's interface and routes"
        kept = [settings.node_dir, settings.server_dir, settings.client_dir, settings.ppk_dir]
        for directory in [*kept, settings.run_dir / "unsaved"] if purge else ():
            if directory.exists():
                shutil.rmtree(directory)
                yield str(directory)


async def _take_down_data_path(settings: Settings) -> AsyncIterator[str]:
    """Whatever forwards goes before whatever protects."""
    disk = Disk.of(settings)
    memory, ports = disk.load(Memory), disk.load(Intent).ports
    if memory.node is None or memory.backend is None:
        return
    async with Links.open() as links, Bridge.open(settings.ovs_run_dir, lambda: None) as bridge:
        present = await links.all()
        for name, attached in bridge.own_ports.items():
            if not attached.port.type and name in present:
                await links.set(present[name], up=False)
        await bridge.set_labels(ChassisSettings(bridge.labels).mapping_changes(None))
        await bridge.delete()
        yield f"the bridge {BRIDGE}; its tenants' ports are down"
        await backends.clear(memory.backend, await backends.site_of(memory.node, "", ports, settings))
        # A node that is on the engine now may have been on the kernel before, or may have no IPsec at all.
        with contextlib.suppress(*([] if memory.backend == "kernel" else [PqsliceError])):
            await guards.remove()
        with contextlib.suppress(PqsliceError):
            await in_kernel.remove_leftovers()
        await Rules(*shield.TABLES, *fence.TABLES).replace()
        yield "the keys and the block policies"
        for link in (await links.all()).values():
            await links.place_addresses(link, ())
        await links.route_pools({})
        with contextlib.suppress(PqsliceError):  # the uplink may have gone
            uplink = find_uplink(present, memory.node.address, memory.node.uplink)
            await Shaper(uplink.name).apply(None, {})
            if uplink.switch_id:
                await PortRates(uplink.name).apply({})
        yield "the tunnel addresses, routes and queues"
    disk.save(Memory())


async def guard(settings: Settings) -> list[str]:
    """Puts back what kept plaintext in when the controller last ran. Returns what is blocked."""
    disk, blocked = Disk.of(settings), []
    memory, intent = disk.load(Memory), disk.load(Intent)
    if memory.backend == "kernel":
        await guards.put(intent.ports.vxlan)
        await Rules(shield.ERRORS).replace(shield.quote_nothing(intent.ports.vxlan))
        blocked.append(f"plaintext on UDP port {intent.ports.vxlan}")
    if intent.fence:
        devices = [name for _, name in socket.if_nameindex() if name in memory.overlay_devices]
        await Rules(*fence.TABLES).replace(fence.chains(intent.fence, [fence.GENEVE_PORT], devices))
        blocked.append("slices in Geneve")
    return blocked
