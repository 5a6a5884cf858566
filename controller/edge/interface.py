"""A client's interface. It stays when the client stops, so that what is meant for the slice takes no other route."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pqslice.common.errors import PqsliceError
from pqslice.common.tasks import run_batch, run_tool
from pqslice.controller.edge.messages import Admission
from pqslice.controller.topology.model import IPV6_LEAST_MTU
from pqslice.dpu.backend import Address, Network
from pqslice.dpu.engine_client import TRUNK_MTU
from pqslice.dpu.links import OUR_PROTOCOL
from pqslice.ovs import shield

NAME, ENGINE_END = "pqs0", "pqs0-engine"
_OURS = "pqslice"  # starts its alias, which also says what it was made for


async def put(admission: Admission, kernel_to: Address | None, path_mtu: int | None = None) -> None:
    """For the engine, or for the kernel's ESP to that address. Connections over it last as long as its address."""
    kind = f"veth peer name {ENGINE_END}"
    if kernel_to:
        options = "df set noudpcsum" if kernel_to.version == 4 else "udp6zerocsumtx udp6zerocsumrx"
        kind = f"vxlan id {admission.vni} remote {kernel_to} dstport {admission.ports.vxlan} nolearning {options}"
    alias, found = f"{_OURS} {admission.ip} {kind}", await _look()
    lines = [f"link delete {NAME}"] if found and found["ifalias"] != alias else []
    if lines or not found:
        lines += [f"link add {NAME} address {admission.mac} type {kind}", f'link set {NAME} alias "{alias}"']
        await run_batch("ip", lines=lines)
    lines = [f"link set {NAME} mtu {admission.mtu} up"]
    if not kernel_to:
        shield.silence(ENGINE_END)
        lines.append(f"link set {ENGINE_END} mtu {TRUNK_MTU} arp off up")
    if admission.ip.version == 6:
        Path("/proc/sys/net/ipv6/conf", NAME, "disable_ipv6").write_text("0")
    lines.append(f"address replace {admission.ip} dev {NAME} noprefixroute" + " nodad" * (admission.ip.version == 6))
    await run_batch("ip", lines=[*lines, *_routes(admission, path_mtu)])
    wanted = {str(each) for each in prefixes(admission)}
    present = json.loads(
        await run_tool(
            "ip", f"-{admission.ip.version}", "-json", "route", "show", "dev", NAME, "proto", str(OUR_PROTOCOL)
        )
    )
    stale = [each["dst"] for each in present if _prefix(each["dst"], admission) not in wanted]
    await run_batch("ip", lines=[f"route delete {each} dev {NAME}" for each in stale])


async def narrow(admission: Admission, path_mtu: int) -> None:
    """On the routes, since the link must still take probes, and frames from machines that know only the slice's MTU."""
    await run_batch("ip", lines=list(_routes(admission, path_mtu)))


async def exists() -> bool:
    return await _look() is not None


async def remove() -> bool:
    if found := await _look():
        await run_batch("ip", lines=[f"link delete {NAME}"])
    return bool(found)


def prefixes(admission: Admission) -> list[Network]:
    return [admission.ip.network, *(each.subnet for each in admission.routes)]


def _prefix(printed: str, admission: Admission) -> str:
    everything = "0.0.0.0/0" if admission.ip.version == 4 else "::/0"
    return (
        everything if printed == "default" else printed if "/" in printed else f"{printed}/{admission.ip.max_prefixlen}"
    )


def _routes(admission: Admission, path_mtu: int | None) -> Iterator[str]:
    """Their metric lets them win over a LAN with the same prefix, without replacing its route."""
    mtu = max(path_mtu or admission.mtu, IPV6_LEAST_MTU if admission.ip.version == 6 else 0)
    ours = f"dev {NAME} proto {OUR_PROTOCOL} metric 1" + f" mtu {mtu}" * (mtu < admission.mtu)
    yield f"route replace {admission.ip.network} {ours} src {admission.ip.ip}"
    yield from (f"route replace {each.subnet} via {each.via} {ours}" for each in admission.routes)


async def _look() -> dict[str, Any] | None:
    links = json.loads(await run_tool("ip", "-json", "link", "show"))
    found: dict[str, Any] | None = next((each for each in links if each.get("ifname") == NAME), None)
    if found and not found.get("ifalias", "").startswith(_OURS):
        raise PqsliceError(f"an interface named {NAME} exists, and is not ours; rename or delete it")
    return found
