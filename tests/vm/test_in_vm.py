"""Reports each of the tests under guest/. They run in one VM, which conftest.py starts while the other tests run."""

import re

import pytest
from support import vm

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.in_vm, pytest.mark.timeout(0)]

TESTS = [name for file in vm.GUEST_TESTS for name in re.findall(r"(?m)^def (test_\w+)", file.read_text())]


@pytest.mark.parametrize("name", TESTS)
def test_guest(pytestconfig, name):
    cases, console = vm.guest_tests(pytestconfig).result()
    own = [case for case in cases if case.get("name").partition("[")[0] == name]
    assert own, console
    failures = [outcome.text for case in own for outcome in case if outcome.tag in ("failure", "error", "skipped")]
    assert not failures, "\n".join(failures)
