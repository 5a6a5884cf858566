"""Boots the VM once, runs the tests under guest/ in it, and reports each here."""

import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import vm

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.timeout(0)]

GUEST = Path(__file__).with_name("guest")
FILES = sorted(GUEST.glob("test_*.py"))
TESTS = [name for file in FILES for name in re.findall(r"(?m)^def (test_\w+)", file.read_text())]


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    exchange = tmp_path_factory.mktemp("vm")
    soak = pytestconfig.getoption("soak")
    options = f"-v --tb=short --color=no -p no:cacheprovider --durations=0 -p pytest_timeout --timeout={400 + 2 * soak}"
    options += f" --confcutdir={GUEST} --junitxml=/run/exchange/results.xml"
    settings = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 SOAK={soak} SEED={pytestconfig.getoption('seed')}"
    console = vm.run(
        f"{settings} {sys.executable} -m pytest {options} {' '.join(map(str, FILES))}", exchange, 900 + 2 * soak
    )
    assert (exchange / "results.xml").exists(), console
    return list(ElementTree.parse(exchange / "results.xml").iter("testcase")), console


@pytest.mark.parametrize("name", TESTS)
def test_guest(results, name):
    cases = [case for case in results[0] if case.get("name").partition("[")[0] == name]
    assert cases, results[1]
    failures = [outcome.text for case in cases for outcome in case if outcome.tag in ("failure", "error", "skipped")]
    assert not failures, "\n".join(failures)
