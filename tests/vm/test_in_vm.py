"""Boots the VM once, runs the tests under guest/ in it, and reports each here."""

import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import vm

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.timeout(1000)]

GUEST = Path(__file__).with_name("guest")
FILES = sorted(GUEST.glob("test_*.py"))
TESTS = [name for file in FILES for name in re.findall(r"(?m)^def (test_\w+)", file.read_text())]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    exchange = tmp_path_factory.mktemp("vm")
    options = "-v --tb=short --color=no -p no:cacheprovider -p pytest_timeout"
    options += f" --confcutdir={GUEST} --junitxml=/run/exchange/results.xml"
    settings = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"
    console = vm.run(f"{settings} {sys.executable} -m pytest {options} {' '.join(map(str, FILES))}", exchange, 900)
    assert (exchange / "results.xml").exists(), console
    return list(ElementTree.parse(exchange / "results.xml").iter("testcase")), console


@pytest.mark.parametrize("name", TESTS)
def test_guest(results, name):
    cases = [case for case in results[0] if case.get("name").partition("[")[0] == name]
    assert cases, results[1]
    failures = [outcome.text for case in cases for outcome in case if outcome.tag in ("failure", "error", "skipped")]
    assert not failures, "\n".join(failures)
