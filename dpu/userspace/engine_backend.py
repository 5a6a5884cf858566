"""The `engine` backend, which encrypts in pqslice's own userspace process."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Collection
from ipaddress import ip_address

from pqslice.common.secret import Secret
from pqslice.dpu.backend import (
    TAGS,
    TAGS_PER_BLOCK,
    BackendConfig,
    BackendError,
    BackendState,
    BackendWarning,
    Capability,
    Encapsulation,
    Forwarding,
    Sa,
    TunnelConfig,
    TunnelRoute,
    TunnelState,
)
from pqslice.dpu.userspace.engine_control import EngineControl
from pqslice.dpu.userspace.engine_program import installed_engine_version
from pqslice.dpu.userspace.engine_replies import DumpedSa, DumpedTunnel, DumpReply, HelloReply
from pqslice.dpu.userspace.trunks import ROAMING_TRUNKS, TRUNKS, trunk_name, trunk_number

PROTOCOL_VERSION = 1
_RECONNECT_DELAY_SECONDS = 0.2


class EngineBackend:
    """The `Backend` that encrypts in the engine.

    The caller must create trunk 0 before it calls `prepare`, and a further trunk before it sets a tunnel on it.
    """

    def __init__(self, config: BackendConfig, trunk: str = TRUNKS[0]) -> None:
        self._config = config
        self._trunk = trunk
        self._engine = EngineControl(config.run_dir)
        self._running_version = ""
        self._installed_version: str | None = None
        self._supports_spread = False  # an engine from before an upgrade may still be running
        self._tags_by_further_trunk: dict[str, set[int]] = {name: set() for name in (*TRUNKS[1:], *ROAMING_TRUNKS[1:])}

    async def prepare(self, forwarding: Forwarding) -> Capability:
        config = self._config
        if config.offload in ("packet", "crypto"):
            raise BackendError(f"`offload: {config.offload}` needs the kernel backend, and this node uses the engine")

        hello: HelloReply = await self._engine.request("hello")
        if hello["protocol"] != PROTOCOL_VERSION:
            raise BackendError(f"the engine speaks protocol {hello['protocol']}, not {PROTOCOL_VERSION}; restart it")
        self._supports_spread = "streams" in hello
        await self._engine.request("attach", trunk=self._trunk, esp_port=config.esp_port, vxlan_port=config.vxlan_port)
        await self.reattach_further_trunks(TRUNKS)

        outdated = await self._describe_if_outdated(hello)
        why_no_offload = "the engine encrypts in software" if config.offload == "auto" else ""
        return Capability(
            offload="none",
            offload_fallback_reason=why_no_offload,
            warnings=(BackendWarning("engine_outdated", outdated),) if outdated else (),
            engine_version=hello["version"],
        )

    async def _describe_if_outdated(self, hello: HelloReply) -> str | None:
        """Says how the running engine differs from the installed one. Returns None if it does not."""
        running = hello["version"]
        if "pid" not in hello:  # the first release
            return "the engine that runs is too old to be reloaded, and needs `systemctl restart pqslice-engine`"
        if hello["replaced"]:
            return f"the engine that runs, {running}, is not the one that is installed"
        # An engine that was started from another directory, as before a move to the package, is not `replaced`.
        if running != self._running_version:
            self._installed_version = await installed_engine_version()
            self._running_version = running
        if self._installed_version in (running, None):
            return None
        return f"the engine that runs, {running}, is not the one that is installed, {self._installed_version}"

    async def reattach_further_trunks(self, names: Collection[str]) -> None:
        """Attaches to those of these trunks that have tunnels, in case the engine or a device is new."""
        for name, tags in self._tags_by_further_trunk.items():
            if tags and name in names:
                # If this fails, the probes of the trunk's tunnels show it. The other tunnels need not stop.
                with contextlib.suppress(BackendError):
                    await self._attach_further_trunk(name)

    async def _attach_further_trunk(self, name: str) -> None:
        is_roaming = name in ROAMING_TRUNKS
        number = ROAMING_TRUNKS.index(name) if is_roaming else TRUNKS.index(name)
        try:
            await self._engine.request("attach_trunk", number=number, trunk=name, is_roaming=is_roaming)
        except BackendError:
            hello: HelloReply = await self._engine.request("hello")
            if "trunks" in hello:
                raise
            raise BackendError(
                f"the engine that runs is of an earlier release, and holds at most {TAGS_PER_BLOCK:,} tunnels; "
                "restart pqslice-engine"
            ) from None

    async def wait_for_disruption(self) -> None:
        """Waits until the engine's process ends, or briefly if it is not running."""
        try:
            reader, writer = await asyncio.open_unix_connection(self._engine.socket)
        except OSError:
            await asyncio.sleep(_RECONNECT_DELAY_SECONDS)
            return
        try:
            await reader.read()  # the engine sends nothing without a request, so this returns when the socket closes
        except OSError:
            pass
        finally:
            writer.close()

    async def set_tunnel(self, tunnel: TunnelConfig) -> None:
        if trunk_number(tunnel.tag):
            trunk = trunk_name(tunnel.tag, is_roaming=tunnel.route.encapsulation == "roaming")
            if not self._tags_by_further_trunk[trunk]:
                await self._attach_further_trunk(trunk)
            self._tags_by_further_trunk[trunk].add(tunnel.tag)
        route = {
            "local": str(tunnel.route.local),
            "remote": str(tunnel.route.remote),
            "encapsulation": tunnel.route.encapsulation,
        }
        settings: dict[str, object] = {
            "tag": tunnel.tag,
            "vni": tunnel.vni,
            "route": route,
            "mtu": tunnel.mtu,
            "dscp": tunnel.dscp,
            "priority": tunnel.priority,
        }
        # An engine refuses fields that it does not know, so the newer fields are sent only if needed or supported.
        if tunnel.tcp_mtu is not None:
            settings["tcp_mtu"] = tunnel.tcp_mtu
        if self._supports_spread:
            settings["spread"] = tunnel.spread
        await self._engine.request("set_tunnel", **settings)

    async def attach_roaming(self) -> None:
        """Makes the engine forward between the roaming trunk and the UDP port for roaming tunnels."""
        config = self._config
        await self._engine.request(
            "attach_roaming", trunk=ROAMING_TRUNKS[0], esp_port=config.roaming_port, vxlan_port=config.vxlan_port
        )

    async def detach_roaming(self) -> None:
        """Makes the engine close the roaming trunk and the UDP port for roaming tunnels."""
        await self._engine.request("detach_roaming")

    def add_inbound(self, tag: int, spi: int, key: Secret, epoch: int) -> Awaitable[None]:
        return self._engine.submit("add_inbound", tag=tag, spi=spi, key=key.reveal().hex(), epoch=epoch)

    def set_outbound(self, tag: int, spi: int, key: Secret, epoch: int) -> Awaitable[None]:
        return self._engine.submit("set_outbound", tag=tag, spi=spi, key=key.reveal().hex(), epoch=epoch)

    def remove_inbound(self, tag: int, spi: int) -> Awaitable[None]:
        return self._engine.submit("remove_inbound", spi=spi)

    async def remove_tunnel(self, tag: int) -> None:
        await self._engine.request("remove_tunnel", tag=tag)
        for tags in self._tags_by_further_trunk.values():
            tags.discard(tag)

    async def read(self) -> BackendState:
        dump: DumpReply = await self._engine.request("dump")
        tunnels = {tunnel["settings"]["tag"]: _parse_tunnel(tunnel) for tunnel in dump["tunnels"]}
        for tags in self._tags_by_further_trunk.values():
            tags.intersection_update(tunnels)
        return BackendState(tunnels=tunnels, drops=dump["drops"])

    async def remove_all_tunnels(self) -> None:
        await self._engine.request("reset")

    async def close(self) -> None:
        self._engine.close()


def _parse_tunnel(tunnel: DumpedTunnel) -> TunnelState:
    route = tunnel["settings"]["route"]
    outbound = tunnel["outbound"]
    return TunnelState(
        route=_parse_route(route["local"], route["remote"], route["encapsulation"]),
        outbound=_parse_sa(outbound) if outbound else None,
        inbound=tuple(_parse_sa(sa) for sa in tunnel["inbound"]),
        traffic={
            "tx_packets": tunnel["sent"]["packets"],
            "tx_bytes": tunnel["sent"]["bytes"],
            "rx_packets": tunnel["received"]["packets"],
            "rx_bytes": tunnel["received"]["bytes"],
        },
        drops=tunnel["drops"],
        peer_address=tunnel.get("heard_from"),
        vni=tunnel["settings"]["vni"],
    )


@functools.lru_cache(maxsize=len(TAGS))  # parsing addresses is slow, and every poll returns the same ones
def _parse_route(local: str, remote: str, encapsulation: Encapsulation) -> TunnelRoute:
    return TunnelRoute(ip_address(local), ip_address(remote), encapsulation)


def _parse_sa(sa: DumpedSa) -> Sa:
    return Sa(spi=sa["spi"], epoch=sa["epoch"], age=sa["age"], packets=sa["packets"], bytes=sa["bytes"])
