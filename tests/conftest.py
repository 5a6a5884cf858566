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


def pytest_runtest_setup(item):
    if item.get_closest_marker("system") and os.geteuid() != 0:
        pytest.fail("this test needs root; `make quick` leaves such tests out")
