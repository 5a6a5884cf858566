"""Runs a shell script on Debian's kernel, in QEMU, with this machine's files."""

import compileall
import functools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import Future
from xml.etree import ElementTree

from support import ROOT

FILES = ROOT / "build/vm"
GUEST_TESTS = sorted((ROOT / "tests/vm/guest").glob("test_*.py"))
_preparing = threading.Lock()


def prepared():
    with _preparing:
        subprocess.run([ROOT / "tests/vm/prepare.sh", FILES], check=True)
    return FILES


def run(script, exchange, timeout):
    """The guest sees `exchange` as /run/exchange. Returns its console."""
    for directory in (ROOT / "src/pqslice").glob("*/"):  # the guest would take minutes to
        compileall.compile_dir(directory, quiet=1, maxlevels=2)
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    (exchange / "script").write_text(
        f"export PATH={shlex.quote(path)} HOME=/root LANG=C.UTF-8\ncd {shlex.quote(str(ROOT))}\n{script}\n"
    )
    shares = {"host": "/,readonly=on", "modules": f"{prepared()}/modules,readonly=on", "exchange": exchange}
    command = [
        # One processor with a core to itself. Two mostly wait for each other when other tests run beside them.
        *("nice", "-n-10", "setpriv", "--pdeathsig=KILL"),
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "qemu64", "-smp", "1", "-m", "4096"),
        *("-nic", "none", "-display", "none", "-monitor", "none", "-no-reboot", "-serial", f"file:{exchange}/console"),
        *("-kernel", FILES / "vmlinuz", "-initrd", FILES / "initramfs.cpio"),
        # Without `norandmaps`, QEMU translates Python anew for each process.
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 norandmaps"),
    ]
    for tag, share in shares.items():
        command += ["-virtfs", f"local,mount_tag={tag},security_model=none,multidevs=remap,path={share}"]
    console = exchange / "console"
    try:
        subprocess.run(command, check=True, timeout=timeout, stdin=subprocess.DEVNULL)
    except subprocess.TimeoutExpired:
        raise TimeoutError(
            f"the VM was cut off after {timeout:.0f} s:\n{console.read_text(errors='replace')}"
        ) from None
    return console.read_text(errors="replace")


@functools.cache
def guest_tests(config):
    """Starts them. The future gives their JUnit cases, and the console."""
    exchange, soak, done = ROOT / "build/vm-exchange", config.getoption("soak"), Future()
    options = f"-v --tb=short --color=no --durations=0 -p no:cacheprovider -p pytest_timeout --timeout={500 + 2 * soak}"
    options += f" --confcutdir={GUEST_TESTS[0].parent} --junitxml=/run/exchange/results.xml"
    settings = f"PYTHONPATH=tests PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 SOAK={soak} SEED={config.getoption('seed')}"
    script = f"{settings} {sys.executable} -m pytest {options} {' '.join(map(str, GUEST_TESTS))}"

    def work():
        try:
            shutil.rmtree(exchange, ignore_errors=True)
            exchange.mkdir(parents=True)
            console, results = run(script, exchange, 1200 + 2 * soak), exchange / "results.xml"
            done.set_result((list(ElementTree.parse(results).iter("testcase")) if results.exists() else [], console))
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return done
