"""Records a node's uplink."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

from pqslice.common.errors import NotFound, PqsliceError
from pqslice.lab.lab import Lab


def capture(lab: Lab, node: str, file: Path | None, seconds: float | None, count: int | None) -> int:
    """Returns the number of packets. Without a file it writes to standard output."""
    system, uplink = lab.system, lab.notes.wiring.uplinks.get(lab.place_of(node, nodes_only=True))
    if uplink is None:
        raise NotFound(f"{node} has no uplink; name a node")
    limit = ["-c", str(count)] if count else []
    tcpdump = system.inside(
        node, "tcpdump", "-i", uplink, "-U", "--immediate-mode", "-B", "65536", "-s", "16384", "-w", "-", *limit
    )
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(file.open("wb")) if file else sys.stdout.buffer
        # Or the capture would show packets as the kernel has joined them, and not as they crossed the wire.
        system.run(node, "ethtool", "-K", uplink, "gro", "off")
        stack.callback(system.run, node, "ethtool", "-K", uplink, "gro", "on", check=False)
        process = subprocess.Popen(tcpdump, stdout=stream, stderr=subprocess.PIPE, text=True, start_new_session=True)
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(seconds)
        process.terminate()
        summary = process.communicate()[1]
    if found := re.search(r"(\d+) packets? captured", summary):
        return int(found[1])
    if file:
        raise PqsliceError(f"tcpdump failed: {' '.join(summary.split())}")
    return 0
