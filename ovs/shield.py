"""Keeps the node's own IP stack away from tenants' ports.

OVS's userspace datapath only listens on a port, so the kernel hears every frame too. A drop at netfilter's
ingress hook comes after the packet sockets, and stays while OVS or the controller is down.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

from pqslice.common.tasks import run_tool

TABLE = "netdev pqslice"
DEVICES_PER_CHAIN = 200


async def drop_at_ingress(ports: Collection[str]) -> None:
    """Replaces the earlier list atomically. Not for the kernel datapath, whose own hook comes later."""
    names, chains = sorted(ports), []
    for start in range(0, len(names), DEVICES_PER_CHAIN):
        devices = ", ".join(f'"{name}"' for name in names[start : start + DEVICES_PER_CHAIN])
        hook = f"type filter hook ingress devices = {{ {devices} }} priority -500"
        chains.append(f"add chain {TABLE} tenants{start} {{ {hook}; policy drop; }}")
    script = [
        f"add table {TABLE}",
        f"delete table {TABLE}",
        *([f"add table {TABLE}"] if chains else []),
        *chains,
    ]
    await run_tool("nft", "-f", "-", stdin="\n".join(script) + "\n")


def silence(port: str) -> None:
    """Without this the node would announce a link-local address to the tenant."""
    with contextlib.suppress(FileNotFoundError):
        Path("/proc/sys/net/ipv6/conf", port, "disable_ipv6").write_text("1")
