"""Runs a shell script under another kernel, with this machine's files and without its network."""

import compileall
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from support import ROOT

GUEST = ROOT / "tests/vm/guest"
MEMORY = "4096M"


def _prepared(kernel):
    subprocess.run([ROOT / f"tests/vm/{kernel}.sh", ROOT / "build" / kernel], check=True)
    return ROOT / "build" / kernel


def user_mode(exchange, files, initramfs):
    """Programs run on the processor itself, and only their system calls are slow."""
    (files / "exchange").write_text(str(exchange))
    (memory := exchange / "memory").mkdir()  # it maps a file from here, which a small or noexec /dev/shm would refuse
    return [
        *("unshare", "--pid", "--net", "--mount", "--kill-child"),
        *("sh", "-c", 'mount -t tmpfs tmpfs "$0" && TMPDIR="$0" exec setsid "$@"', memory),
        # The kernel and its programs take turns, which is quickest on one core.
        *("taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))),
        *(_prepared("user_mode_kernel") / "linux", f"mem={MEMORY}", f"initrd={initramfs}", f"uml_dir={memory}"),
        *("con=null", "con0=null,fd:1", "quiet"),
    ]


def emulated(exchange, files, initramfs):
    """The kernel that Debian ships, in QEMU. It is about ten times slower."""
    kernel = _prepared("debians_kernel")
    shutil.copytree(kernel / "early", files / "early")
    command = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "qemu64", "-smp", "1", "-m", MEMORY),
        *("-nic", "none", "-display", "none", "-monitor", "none", "-no-reboot", "-serial", "stdio"),
        *("-kernel", kernel / "vmlinuz", "-initrd", initramfs),
        # Without `norandmaps`, QEMU translates Python anew for each process.
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 norandmaps"),
    ]
    shares = {"host": "/,readonly=on", "modules": f"{kernel}/modules,readonly=on", "exchange": exchange}
    for tag, share in shares.items():
        command += ["-virtfs", f"local,mount_tag={tag},security_model=none,multidevs=remap,path={share}"]
    return command


def _pack(files, initramfs):
    (files / "bin").mkdir()
    shutil.copy(shutil.which("busybox"), files / "bin")
    shutil.copy(ROOT / "tests/vm/init", files)
    initramfs.write_bytes(subprocess.check_output("find . | cpio -o -H newc --quiet", shell=True, cwd=files))


def run(script, exchange, timeout, machine=user_mode):
    """The guest sees `exchange` as /run/exchange. Returns its console."""
    for directory in (ROOT / "src/pqslice").glob("*/"):  # or each of the guest's processes might
        compileall.compile_dir(directory, quiet=1, maxlevels=2)
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    (exchange / "script").write_text(
        f"export PATH={shlex.quote(path)} HOME=/root LANG=C.UTF-8\ncd {shlex.quote(str(ROOT))}\n{script}\n"
    )
    initramfs = exchange / "initramfs.cpio"
    with tempfile.TemporaryDirectory() as files:
        command = machine(exchange, Path(files), initramfs)
        _pack(Path(files), initramfs)
    # Its one processor serves several nodes, so it goes before the tests that run beside it.
    command = ["nice", "-n-10", "setpriv", "--pdeathsig=KILL", *command]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        return subprocess.run(command, timeout=timeout, **streams).stdout.decode(errors="replace")
    except subprocess.TimeoutExpired as late:
        console = (late.stdout or b"").decode(errors="replace")
        raise TimeoutError(f"the VM was cut off after {timeout:.0f} s:\n{console}") from None


def run_tests(files, exchange, soak=0, **settings):
    """Returns the console. In `exchange` it leaves results.xml, and pytest's exit status."""
    options = f"-v --tb=short --color=no --durations=0 -p no:cacheprovider -p pytest_timeout --timeout={500 + 2 * soak}"
    options += f" --confcutdir={shlex.quote(str(GUEST))} --junitxml=/run/exchange/results.xml"
    settings |= {"PYTHONPATH": "tests", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "SOAK": soak}
    command = ["env", *(f"{key}={value}" for key, value in settings.items()), sys.executable, "-m", "pytest"]
    script = f"{shlex.join(command)} {options} {shlex.join(map(str, files))}; echo $? >/run/exchange/status"
    return run(script, exchange, 1200 + 2 * soak)
