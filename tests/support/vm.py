"""Runs a shell script on Debian's kernel, in QEMU, with this machine's files."""

import compileall
import functools
import os
import shlex
import subprocess
import sysconfig

from support import ROOT

FILES = ROOT / "build/vm"


@functools.cache
def prepared():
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
        *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "qemu64", "-smp", "2", "-m", "4096"),
        *("-nic", "none", "-display", "none", "-monitor", "none", "-no-reboot", "-serial", f"file:{exchange}/console"),
        *("-kernel", FILES / "vmlinuz", "-initrd", FILES / "initramfs.cpio"),
        # Without `norandmaps`, QEMU translates Python anew for each process.
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 norandmaps"),
    ]
    for tag, share in shares.items():
        command += ["-virtfs", f"local,mount_tag={tag},security_model=none,multidevs=remap,path={share}"]
    subprocess.run(command, check=True, timeout=timeout, stdin=subprocess.DEVNULL)
    return (exchange / "console").read_text(errors="replace")
