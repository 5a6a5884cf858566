"""From `--numa` and `--cpus` to a set of cores."""

import os
import re
from pathlib import Path

from pqslice.common.errors import BadInput, printable

SYSFS = Path("/sys")


def choose(numa: str | None, cpus: str | None, sysfs: Path = SYSFS) -> set[int] | None:
    """`numa` is a node's number, or an interface that stands for its card's node. With both, what they share."""
    if numa is None and cpus is None:
        return None
    chosen = allowed = os.sched_getaffinity(0)
    if numa is not None:
        chosen = chosen & _cores_of(_node(numa, sysfs), sysfs)
    if cpus is not None:
        chosen = chosen & _parse(cpus)
    if not chosen:
        raise BadInput(f"--numa and --cpus leave no core; choose among {', '.join(map(str, sorted(allowed)))}")
    return chosen


def pin_process(numa: str | None, cpus: str | None) -> None:
    """Threads and programs that start later inherit it, and take their memory from the node that they run on."""
    if cores := choose(numa, cpus):
        os.sched_setaffinity(0, cores)


def _node(numa: str, sysfs: Path) -> int:
    if re.fullmatch("[0-9]{1,4}", numa):
        return int(numa)
    if numa not in {each.name for each in (sysfs / "class/net").iterdir()}:
        raise BadInput(f"--numa: `{printable(numa)}` is neither a number nor an interface of this machine")
    file = sysfs / "class/net" / numa / "device/numa_node"
    if not file.exists() or (node := int(file.read_text())) < 0:
        raise BadInput(f"--numa: {numa} belongs to no NUMA node; give a node's number, or use --cpus")
    return node


def _cores_of(node: int, sysfs: Path) -> set[int]:
    lists = {each.parent.name.removeprefix("node"): each for each in sysfs.glob("devices/system/node/node*/cpulist")}
    if str(node) not in lists:
        raise BadInput(f"--numa: this machine has no node {node}; it has {', '.join(sorted(lists)) or 'none'}")
    text = lists[str(node)].read_text().strip()
    return _parse(text) if text else set()


def _parse(text: str) -> set[int]:
    found = [re.fullmatch("([0-9]{1,4})(?:-([0-9]{1,4}))?", each) for each in text.split(",")]
    if not all(found):
        raise BadInput(f"--cpus: `{printable(text)}` is not a list of cores; write it like 0-3,8")
    return {core for each in found if each for core in range(int(each[1]), int(each[2] or each[1]) + 1)}
