"""Keeps the node's own IP stack away from tenants' frames."""

import contextlib
from collections.abc import Collection
from pathlib import Path

TABLES = PORTS, ERRORS = "netdev pqslice", "inet pqslice"
DEVICES_PER_CHAIN = 200


def drop_at_ingress(ports: Collection[str], table: str = PORTS) -> list[str]:
    """OVS's userspace datapath only listens on a port, so the kernel hears every frame too.

    The ingress hook comes after the packet sockets. It is not for the kernel datapath, whose own hook comes later.
    """
    names, chains = sorted(ports), []
    for start in range(0, len(names), DEVICES_PER_CHAIN):
        devices = ", ".join(f'"{name}"' for name in names[start : start + DEVICES_PER_CHAIN])
        hook = f"type filter hook ingress devices = {{ {devices} }} priority -500"
        chains.append(f"add chain {table} tenants{start} {{ {hook}; policy drop; }}")
    return chains


def quote_nothing(vxlan_port: int) -> list[str]:
    """While OVS has its VXLAN port closed, the kernel answers a decrypted packet with an ICMP error.

    That error quotes the tenant's frame, and no IPsec policy of ours covers it.
    """
    lines = [f"add chain {ERRORS} errors {{ type filter hook output priority -500; }}"]
    # The types of error, and where the quoted packet has its protocol and its port, behind ICMP's 8 bytes.
    for kind, protocol, port in [("icmp type { 3, 11, 12 }", 9, 22), ("icmpv6 type { 1, 2, 3, 4 }", 6, 42)]:
        quotes_ours = f"@th,{8 * (8 + protocol)},8 17 @th,{8 * (8 + port)},16 {vxlan_port}"
        lines.append(f"add rule {ERRORS} errors {kind} {quotes_ours} counter drop")
    return lines


def silence(port: str) -> None:
    """Without this the node would announce a link-local address to the tenant."""
    with contextlib.suppress(FileNotFoundError):
        Path("/proc/sys/net/ipv6/conf", port, "disable_ipv6").write_text("1")
