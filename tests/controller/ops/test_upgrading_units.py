"""What `install`, `restart`, `uninstall` and the package's removal do to the units, and in which order.

systemd is a stand-in that records its commands. `make test-systemd` runs the same steps under the real one.
"""

import asyncio
import dataclasses
from ipaddress import ip_network

import pytest

from pqslice.common.errors import PqsliceError
from pqslice.controller.ops import installation, installed_units, package_hooks, systemd_units, teardown
from pqslice.controller.ops.systemd_units import CONTROLLER, ENGINE, GATEWAY, GUARD, SERVER
from pqslice.controller.runtime.settings import Settings
from pqslice.controller.runtime.state_directory import SavedGeneveFilters, StateDirectory, TenantPorts
from pqslice.dpu.userspace.engine_control import EngineControl
from pqslice.ovs.ovn.geneve_filter import GeneveFilter


class Machine:
    """A machine that has the package. Its default `state_dir` is a directory of the test's."""

    def __init__(self, root):
        self.settings = Settings(state_dir=root / "state")
        self.local = root / "etc"
        self.packaged = root / "usr"
        self.wanted = self.local / "multi-user.target.wants"
        self.wanted.mkdir(parents=True)
        self.packaged.mkdir()
        self.running = set()
        self.commands = []
        self.hello = {"pid": 1}
        for role in systemd_units.UNITS_BY_ROLE:
            for name, text in installation.unit_files(role, self.settings).items():
                (self.packaged / name).write_text(text)

    def install_from_source(self, role, settings=None):
        units = systemd_units.render(role, settings or self.settings, self.local / "old", self.local / "old-engine")
        for name, text in units.items():
            (self.local / name).write_text(text)
            (self.wanted / name).symlink_to(self.local / name)
            self.running.add(name)

    async def run_tool(self, _program, verb, *arguments, timeout):
        names = [argument for argument in arguments if argument.endswith(".service")]
        if verb == "show":
            return "active\n" if names[0] in self.running else "inactive\n"
        self.commands += [(verb, name) for name in names]
        for name in names:
            if verb == "enable" and not (self.wanted / name).is_symlink():
                (self.wanted / name).symlink_to(self.packaged / name)
            elif verb == "disable":
                (self.wanted / name).unlink()
        return ""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)

    async def say_hello(_engine, _request):
        return machine.hello

    monkeypatch.setattr(installed_units, "LOCAL_DIRECTORY", machine.local)
    monkeypatch.setattr(installed_units, "PACKAGE_DIRECTORY", machine.packaged)
    monkeypatch.setattr(installed_units, "run_tool", machine.run_tool)
    monkeypatch.setattr(installed_units, "has_systemd", lambda: True)
    monkeypatch.setattr(installation, "_require_units_can_run", lambda: None)
    monkeypatch.setattr(EngineControl, "request", say_hello)
    return machine


def run_steps(steps):
    async def collect():
        return [step async for step in steps]

    return asyncio.run(collect())


def test_a_package_that_has_no_role_yet_starts_nothing(machine):
    assert run_steps(installation.restart()) == []
    assert machine.commands == [] and list(machine.local.glob("*.service")) == []


def test_installing_a_role_enables_the_packaged_unit_once(machine):
    machine.settings.server_dir.mkdir(parents=True)
    (machine.settings.server_dir / "store.db").touch()
    assert asyncio.run(installation.install("server", machine.settings)) == [SERVER]
    assert asyncio.run(installation.install("server", machine.settings)) == []
    assert (machine.wanted / SERVER).is_symlink() and not (machine.local / SERVER).exists()


def test_an_upgrade_goes_from_the_server_to_the_engine_and_leaves_the_guard_running(machine):
    for role in ("gateway", "node", "server"):
        machine.install_from_source(role)
    machine.running.remove(GATEWAY)
    run_steps(installation.restart())
    assert machine.commands == [("restart", SERVER), ("restart", CONTROLLER), ("reload", ENGINE)]


def test_the_first_releases_engine_is_restarted_because_it_cannot_hand_over(machine):
    machine.install_from_source("node")
    machine.hello = {"version": "0.1.0"}
    run_steps(installation.restart())
    assert machine.commands == [("restart", CONTROLLER), ("restart", ENGINE)]


def test_the_units_of_a_source_install_give_way_to_the_packages_and_stay_enabled(machine):
    machine.install_from_source("node")
    edited = (machine.local / CONTROLLER).read_text() + "# an edit\n"
    (machine.local / CONTROLLER).write_text(edited)
    run_steps(installation.restart())
    assert list(machine.local.glob("*.service")) == []
    assert {link.resolve() for link in machine.wanted.iterdir()} == {
        machine.packaged / name for name in (CONTROLLER, ENGINE, GUARD)
    }
    assert (machine.local / f"{CONTROLLER}.old").read_text() == edited


def test_an_upgrade_keeps_a_units_own_directories_and_leaves_a_masked_unit_alone(machine, tmp_path):
    elsewhere = dataclasses.replace(machine.settings, state_dir=tmp_path / "elsewhere")
    machine.install_from_source("server", elsewhere)
    (machine.local / GATEWAY).symlink_to("/dev/null")
    run_steps(installation.restart())
    assert (machine.local / SERVER).read_text() == installation.unit_files("server", elsewhere)[SERVER]
    assert (machine.local / GATEWAY).is_symlink()


def test_the_guard_stays_enabled_if_the_data_path_could_not_be_removed(machine, monkeypatch):
    async def fail(_settings):
        raise PqsliceError("Open vSwitch is not running")
        yield

    machine.install_from_source("node")
    with monkeypatch.context() as patch, pytest.raises(PqsliceError, match="Open vSwitch"):
        patch.setattr(teardown, "take_down_data_path", fail)
        run_steps(installation.uninstall(machine.settings, purge=False, lift_fence=False))
    assert [link.name for link in machine.wanted.iterdir()] == [GUARD]


@pytest.mark.parametrize(
    ("record", "cure"),
    [
        (TenantPorts(subnets=[ip_network("10.1.0.0/24")]), "`pqslice uninstall --state-dir"),
        (SavedGeneveFilters(by_deployment={"first": GeneveFilter()}), "`pqslice uninstall --lift-fence"),
    ],
)
def test_the_package_is_not_removed_while_only_the_guard_keeps_traffic_out_of_the_clear(tmp_path, record, cure):
    settings = Settings(state_dir=tmp_path, run_dir=tmp_path / "run")
    settings.node_dir.mkdir()
    node = StateDirectory.for_node(settings)
    node.save(TenantPorts(names=["vm0"]))
    package_hooks.require_safe_to_remove(settings)
    node.save(record)
    with pytest.raises(PqsliceError, match=cure):
        package_hooks.require_safe_to_remove(settings)
