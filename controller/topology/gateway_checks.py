"""Rules for IKEv2 gateways that involve more than one key. Pure."""

from collections.abc import Iterator

from pqslice.common.errors import Problem
from pqslice.controller.topology.document import Path
from pqslice.controller.topology.model import Slice, Topology


def check(path: Path, entry: Slice, topology: Topology) -> Iterator[Problem]:
    """`path` leads to the slice. A gateway's node may be missing, which the caller reports."""
    for name, gateway in (entry.gateways or {}).items():
        if not gateway.remote_subnets:
            yield Problem((*path, "gateways", name, "remote_subnets"), "is empty; list the far side's subnets")
