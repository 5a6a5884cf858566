import contextlib
import os
import socket

import pytest
from hypothesis import HealthCheck, settings

from pqslice.controller.runtime.settings import API_PORT

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["PATH"] += ":/usr/sbin:/sbin"

pytest.register_assert_rewrite("support")
from support import reused_drafts  # noqa: E402

collect_ignore = ["vm/guest"]  # test_in_vm.py runs those, in the VM


def pytest_addoption(parser):
    parser.addoption("--soak", type=float, default=0, metavar="SECONDS", help="go on with chaos and fuzzing this long")
    parser.addoption("--seed", type=int, default=1, help="of the chaos run")
    parser.addoption("--update-snapshots", action="store_true", help="rewrite the files that tests compare with")


def pytest_configure(config):
    """Keeps the usual port busy. One lab would take it while another's server, which had it, is stopped."""
    if config.getoption("numprocesses", None):
        with contextlib.suppress(OSError):
            config.add_cleanup(socket.create_server(("127.0.0.1", API_PORT)).close)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    slow, system = ({item.path for item in items if item.get_closest_marker(name)} for name in ("slow", "system"))
    items.sort(key=lambda item: (item.path not in slow, item.path not in system))


def pytest_runtest_setup(item):
    if item.get_closest_marker("system") and os.geteuid() != 0:
        pytest.fail("this test needs root; `make quick` leaves such tests out")


@pytest.fixture(autouse=True, scope="session")
def check_reused_drafts():
    """A server keeps its own draft and the draft's view after a commit. Other servers must read the same from it."""
    with reused_drafts.checked():
        yield
