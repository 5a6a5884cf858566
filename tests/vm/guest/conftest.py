import subprocess
from pathlib import Path

from support import forking


def pytest_configure():
    assert Path("/run/exchange/script").exists(), (
        "these tests change the machine; tests/vm/test_in_vm.py runs them in a VM"
    )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    forking.install()


def pytest_runtest_logreport(report):
    """At once, so that the console has it even if the VM is cut off."""
    if report.failed:
        print("\n", report.longreprtext)  # noqa: T201
