import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["PATH"] += ":/usr/sbin:/sbin"

pytest.register_assert_rewrite("support")
collect_ignore = ["vm/guest"]  # test_in_vm.py runs those, in the VM


def pytest_addoption(parser):
    parser.addoption("--soak", type=float, default=0, metavar="SECONDS", help="go on with chaos and fuzzing this long")
    parser.addoption("--seed", type=int, default=1, help="of the chaos run")


def pytest_collection_modifyitems(items):
    """First what needs a quiet machine. The VM then runs beside the rest, most of which only waits."""

    def turn(item):
        return 0 if item.get_closest_marker("quiet") else 2 if item.get_closest_marker("in_vm") else 1

    items.sort(key=turn)


def pytest_runtest_setup(item):
    if item.get_closest_marker("system") and os.geteuid() != 0:
        pytest.fail("this test needs root; `make quick` leaves such tests out")
    if item.session.items[-1].get_closest_marker("in_vm") and not item.get_closest_marker("quiet"):
        from support import vm

        vm.guest_tests(item.config)
