"""Reports each of the tests under guest/, which run in one VM."""

import re
from xml.etree import ElementTree

import pytest
from support import vm

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.timeout(0)]

FILES = sorted(vm.GUEST.glob("test_*.py"))
TESTS = [name for file in FILES for name in re.findall(r"(?m)^def (test_\w+)", file.read_text())]


@pytest.fixture(scope="module")
def cases(pytestconfig, tmp_path_factory):
    exchange = tmp_path_factory.mktemp("vm")
    console = vm.run_tests(FILES, exchange, pytestconfig.getoption("soak"), SEED=pytestconfig.getoption("seed"))
    assert (exchange / "results.xml").exists(), console
    return list(ElementTree.parse(exchange / "results.xml").iter("testcase"))


@pytest.mark.parametrize("name", TESTS)
def test_guest(cases, name):
    own = [case for case in cases if case.get("name").partition("[")[0] == name]
    assert own, f"it did not run: {[outcome.text for case in cases for outcome in case]}"
    failures = [outcome.text for case in own for outcome in case if outcome.tag in ("failure", "error", "skipped")]
    assert not failures, "\n".join(failures)
