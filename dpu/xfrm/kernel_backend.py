"""The `kernel` backend, which installs tunnels as XFRM states and policies.

The order of the steps matters. Under packet offload, the NIC sends a packet in clear if its policy has no SA. So an SA
is always installed before its policy and removed after it, and a crash between any two steps leaves a safe state.
"""

import asyncio
import contextlib
import errno
import math
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pqslice.common.secret import Secret
from pqslice.dpu.backend import (
    CRYPTO_OFFLOAD_NEEDS_POOL,
    PACKET_OFFLOAD_NEEDS_POOL,
    BackendConfig,
    BackendError,
    BackendState,
    BackendWarning,
    Capability,
    Forwarding,
    Offload,
    OffloadObstacles,
    Sa,
    TunnelConfig,
    TunnelRoute,
    TunnelState,
)
from pqslice.dpu.userspace.engine_control import EngineControl
from pqslice.dpu.xfrm import kernel_support, plan
from pqslice.dpu.xfrm.netlink_client import KernelRefusal, Xfrm
from pqslice.dpu.xfrm.objects import Policy, State
from pqslice.dpu.xfrm.plan import Installed

OFFLOAD_RETRY_SECONDS = 30

_TRANSIENT_ERRORS = (errno.EBUSY, errno.EAGAIN, errno.ENOMEM, errno.ENOSPC, errno.ETIMEDOUT)
_ONLY_ON_REQUEST = "packet offload is used only with `offload: packet`"
_RTMGRP_LINK = 0x1
_XFRM_STATISTICS = Path("/proc/net/xfrm_stat")
# The counters in that file that status shows, each with the cause that it is shown under.
_DROP_CAUSES = {
    "XfrmInNoStates": "unknown_spi",
    "XfrmInTmplMismatch": "plaintext_in",
    "XfrmInPolBlock": "plaintext_in",
    "XfrmOutPolBlock": "plaintext_out",
}
_TRAFFIC_COUNTERS = ("tx_packets", "tx_bytes", "rx_packets", "rx_bytes")
_DROP_COUNTERS = ("replayed", "auth_failed")


class KernelBackend:
    """The `Backend` that encrypts in the kernel or in the NIC. Tests pass a model of a NIC as `xfrm` and `index_of`."""

    def __init__(
        self, config: BackendConfig, xfrm: Xfrm | None = None, index_of: Callable[[str], int] = socket.if_nametoindex
    ) -> None:
        self._config = config
        self._xfrm = xfrm or Xfrm()
        self._interface_index = index_of
        self._engine = EngineControl(config.run_dir)  # only for holding the UDP port open
        self._capability: Capability | None = None  # None until the kind of offload has been chosen
        self._uplink_index = 0
        self._obstacles = OffloadObstacles()  # as they were when the offload was chosen
        self._retry_crypto_at = math.inf  # on the monotonic clock
        self._link_events: socket.socket | None = None
        # These three are by tag.
        self._tunnels: dict[int, TunnelConfig] = {}
        self._installed: dict[int, Installed] = {}
        self._removed_sa_counters: dict[int, Counter[str]] = defaultdict(Counter)

    async def prepare(self, forwarding: Forwarding) -> Capability:
        config = self._config
        present_blocks = {policy for policy in await self._xfrm.policies() if policy.priority == plan.BLOCK_PRIORITY}
        missing_blocks = plan.block_policies(config.vxlan_port) - present_blocks
        repaired = len(missing_blocks) if self._capability else 0
        for policy in missing_blocks:
            await self._xfrm.put_policy(policy)

        try:
            uplink_index = self._interface_index(config.uplink)
        except OSError:
            raise BackendError(f"the uplink {config.uplink} no longer exists") from None
        if self._must_choose_offload(uplink_index, present_blocks, forwarding.obstacles):
            self._capability = None  # so that the next call starts again if this one fails
            self._uplink_index = uplink_index
            self._obstacles = forwarding.obstacles
            self._capability = await self._set_up_offload(forwarding, present_blocks)
        elif time.monotonic() >= self._retry_crypto_at:
            self._capability = await self._choose_crypto_or_none()  # each tunnel follows at its next rekey
        assert self._capability, "one of this method's calls has chosen the offload"

        if any(tunnel.route.encapsulation == "udp" for tunnel in self._tunnels.values()):
            # If this fails, the probes of the UDP tunnels show it. The other tunnels need not stop.
            with contextlib.suppress(BackendError):
                await self._hold_udp_port()
        return replace(self._capability, repaired=repaired)

    def _must_choose_offload(self, uplink_index: int, present_blocks: set[Policy], obstacles: OffloadObstacles) -> bool:
        if self._capability is None or uplink_index != self._uplink_index or obstacles != self._obstacles:
            return True
        has_anchors = present_blocks.issuperset(plan.anchor_policies(self._config, uplink_index))
        return self._capability.offload == "packet" and not has_anchors

    async def _set_up_offload(self, forwarding: Forwarding, present_blocks: set[Policy]) -> Capability:
        """Removes what does not fit the node's settings, and then chooses the offload.

        Raises if the settings demand a kind of offload that is unavailable or unsafe. Only `offload: packet` leads to
        packet offload, because that mode has hazards which the operator must accept.
        """
        config = self._config
        anchors = plan.anchor_policies(config, self._uplink_index) if config.offload == "packet" else []
        stale_anchors = {policy for policy in present_blocks if policy.device}.difference(anchors)
        await self._remove_incompatible(forwarding, stale_anchors)
        if config.offload == "none":
            return Capability(offload="none")
        if config.offload != "packet":
            return await self._choose_crypto_or_none()

        refusal = self._obstacles.packet if config.pool else PACKET_OFFLOAD_NEEDS_POOL
        missing_anchors = [anchor for anchor in anchors if anchor not in present_blocks]
        if missing_anchors and not refusal:
            if forwarding.in_hardware:
                await forwarding.stop()  # the NIC refuses its first IPsec policy while it holds tc flows
            refusal = await self._try_packet_offload(missing_anchors)
        if refusal:
            raise BackendError(f"{config.uplink} cannot give packet offload: {refusal}")
        warnings = self._packet_offload_warnings()
        return Capability(offload="packet", max_tunnels=plan.MAX_OFFLOADED_TUNNELS, warnings=warnings)

    async def _remove_incompatible(self, forwarding: Forwarding, stale_anchors: set[Policy]) -> None:
        """Removes these anchor policies, and the tunnels that a rekey would not bring in line with the settings."""
        await self._read_installed()
        is_crypto_unsafe = bool(self._why_crypto_is_unsafe())
        incompatible_tags = []
        for tag, installed in self._installed.items():
            has_crypto_sa = any(state.offload == "crypto" for state in installed.states)
            if (has_crypto_sa and is_crypto_unsafe) or not installed.is_compatible(self._config, self._uplink_index):
                incompatible_tags.append(tag)
        if incompatible_tags or stale_anchors:
            await forwarding.stop()
        for tag in incompatible_tags:
            await self.remove_tunnel(tag)
        for anchor in stale_anchors:
            await self._xfrm.delete_policy(anchor)

    def _why_crypto_is_unsafe(self) -> str:
        return self._obstacles.crypto if self._config.pool else CRYPTO_OFFLOAD_NEEDS_POOL

    async def _choose_crypto_or_none(self) -> Capability:
        """Tries crypto offload. Under `offload: auto`, a refusal that may pass is tried again later."""
        config = self._config
        self._retry_crypto_at = math.inf
        refusal = self._why_crypto_is_unsafe()
        if not refusal:
            try:
                await self._try_offloaded_state("crypto")
            except BackendError as error:
                refusal = _explain_refusal(error)
                if isinstance(error, KernelRefusal) and error.code in _TRANSIENT_ERRORS:
                    self._retry_crypto_at = time.monotonic() + OFFLOAD_RETRY_SECONDS

        if config.offload == "crypto":
            if refusal:
                raise BackendError(f"{config.uplink} cannot give crypto offload: {refusal}")
            return Capability(offload="crypto")
        if refusal:
            return Capability(
                offload="none", offload_fallback_reason=f"{_ONLY_ON_REQUEST}. No crypto offload: {refusal}"
            )
        return Capability(offload="crypto", offload_fallback_reason=_ONLY_ON_REQUEST)

    async def _try_packet_offload(self, anchors: list[Policy]) -> str:
        """Installs these anchor policies and tries an SA. If the NIC refuses, removes them again and returns why."""
        try:
            for anchor in anchors:
                await self._put_policy(anchor)
            await self._try_offloaded_state("packet")
        except BackendError as error:
            for anchor in anchors:
                await self._xfrm.delete_policy(anchor)
            return _explain_refusal(error)
        return ""

    async def _try_offloaded_state(self, offload: Offload) -> None:
        """Raises if the uplink refuses an SA with this kind of offload."""
        trial = plan.trial_state(self._config.address, offload, self._uplink_index)
        await kernel_support.install_and_check(self._xfrm, trial)
        await self._xfrm.delete_state(trial)

    def _packet_offload_warnings(self) -> tuple[BackendWarning, ...]:
        if self._config.is_plaintext_dropped:
            return ()
        message = f"the card may accept forged plaintext on UDP port {self._config.vxlan_port}"
        return (BackendWarning("plaintext_hazard", message),)

    async def wait_for_disruption(self) -> None:
        """Waits until any network interface changes.

        Setting the uplink down deletes all its offloaded states and policies, and the link event is the only
        notification that the kernel sends.
        """
        if self._link_events is None:  # the socket stays open, so that no event is lost between two calls
            self._link_events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
            self._link_events.bind((0, _RTMGRP_LINK))
        # Waits for one event and discards the rest. An OSError means that none is left, or that the queue overflowed.
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_recv(self._link_events, 1)
            while self._link_events.recv(1):
                pass

    async def set_tunnel(self, tunnel: TunnelConfig) -> None:
        limit = self._capability.max_tunnels if self._capability else None
        if limit and tunnel.tag not in self._tunnels and len(self._tunnels) >= limit:
            raise BackendError(f"the card holds at most {limit} tunnels, with room to rekey; move slices elsewhere")
        if tunnel.route.encapsulation == "udp":
            await self._hold_udp_port()
        self._tunnels[tunnel.tag] = tunnel

    async def _hold_udp_port(self) -> None:
        """Asks the engine to keep a socket open on the ESP port.

        The kernel accepts ESP in UDP only while such a socket exists, and the engine runs while the controller is down.
        """
        await self._engine.request("hold", esp_port=self._config.esp_port)

    async def add_inbound(self, tag: int, spi: int, key: Secret, epoch: int) -> None:
        installed = self._installed.setdefault(tag, Installed())
        state = await self._add_state(tag, plan.INBOUND_GENERATION, spi, key, epoch)
        installed.inbound.append(state)
        policy = plan.policy_for(self._config, tag, state)
        if installed.policies.get("in") != policy:
            await self._put_policy(policy)
            installed.policies["in"] = policy

    async def set_outbound(self, tag: int, spi: int, key: Secret, epoch: int) -> None:
        """Adds the new SA and its policy, and then removes the old policy and the old SAs, in that order."""
        installed = self._installed.setdefault(tag, Installed())
        state = await self._add_state(tag, installed.next_generation, spi, key, epoch)
        installed.outbound.append(state)
        policy = plan.policy_for(self._config, tag, state)
        await self._put_policy(policy)
        if "out" in installed.policies:
            installed.superseded.append(installed.policies["out"])
        installed.policies["out"] = policy
        await self._remove_unsafe_policies(installed)
        for old_state in installed.outbound[:-1]:
            await self._remove_state(tag, old_state, installed.outbound)

    async def remove_inbound(self, tag: int, spi: int) -> None:
        inbound = self._installed.get(tag, Installed()).inbound
        matching = [state for state in inbound if state.spi == spi]
        for state in matching:
            await self._remove_state(tag, state, inbound)

    async def remove_tunnel(self, tag: int) -> None:
        installed = self._installed.get(tag, Installed())
        for policy in installed.all_policies:
            await self._xfrm.delete_policy(policy)
        for state in installed.outbound + installed.inbound:
            await self._xfrm.delete_state(state)
        self._installed.pop(tag, None)
        self._tunnels.pop(tag, None)
        self._removed_sa_counters.pop(tag, None)

    async def read(self) -> BackendState:
        await self._read_installed()
        for installed in list(self._installed.values()):
            await self._remove_unsafe_policies(installed)  # left by a crash, or by a program that flushed the SAs
        # A tunnel that has no SA yet exists only in this process.
        tunnels = {tag: TunnelState(tunnel.route) for tag, tunnel in self._tunnels.items()}
        for tag, installed in self._installed.items():
            route = installed.route
            if route:
                tunnels[tag] = _tunnel_state(route, installed, self._removed_sa_counters[tag])
        return BackendState(tunnels=tunnels, drops=_read_kernel_drops())

    async def remove_all_tunnels(self) -> None:
        """Removes the tunnels and the anchors. The block policies stay, because no backend sends plaintext VXLAN."""
        await self._read_installed()
        for tag in list(self._installed):
            await self.remove_tunnel(tag)
        for policy in await self._xfrm.policies():
            if policy.priority == plan.BLOCK_PRIORITY and policy.device:
                await self._xfrm.delete_policy(policy)

    async def close(self) -> None:
        self._xfrm.close()
        self._engine.close()
        if self._link_events:
            self._link_events.close()

    async def _read_installed(self) -> None:
        states = await self._xfrm.states()
        policies = await self._xfrm.policies()
        self._installed = plan.group_by_tag(states, policies)

    async def _add_state(self, tag: int, generation: int, spi: int, key: Secret, epoch: int) -> State:
        """Installs an SA, and returns it without its key."""
        if not self._capability or tag not in self._tunnels:
            raise BackendError("the tunnel is not set up")
        tunnel = self._tunnels[tag]
        offload: Offload = self._capability.offload
        if offload == "crypto" and self._config.offload == "auto" and tunnel.route.encapsulation == "udp":
            offload = "none"  # the kernel has no crypto offload for ESP in UDP
        state = plan.state_for(
            self._config,
            tunnel,
            generation=generation,
            spi=spi,
            key=key,
            epoch=epoch,
            offload=offload,
            device=self._uplink_index,
        )
        try:
            await kernel_support.install_and_check(self._xfrm, state)
        except BackendError:
            if offload != "crypto" or self._config.offload != "auto":
                raise
            # The NIC is full or busy. `auto` promises no offload, so this SA stays in software.
            state = replace(state, offload="none", device=0)
            await self._xfrm.add_state(state)
        return replace(state, key=None)

    async def _put_policy(self, policy: Policy) -> None:
        """Installs a policy. If the policy should be offloaded but is not, removes it again and raises."""
        await self._xfrm.put_policy(policy)
        if policy.device and await self._xfrm.get_policy(policy) != policy:
            await self._xfrm.delete_policy(policy)
            raise BackendError("the device did not take the policy")

    async def _remove_unsafe_policies(self, installed: Installed) -> None:
        for policy in installed.unsafe_policies:
            await self._xfrm.delete_policy(policy)
            installed.forget_policy(policy)

    async def _remove_state(self, tag: int, state: State, tunnel_states: list[State]) -> None:
        """Removes an SA from the kernel and from `tunnel_states`, and keeps its counters for the tunnel's totals."""
        final = await self._xfrm.get_state(state)
        await self._xfrm.delete_state(state)
        tunnel_states.remove(state)
        if final:
            self._removed_sa_counters[tag] += _counters_of(replace(final, direction=state.direction))


def _explain_refusal(error: BackendError) -> str:
    """The driver gives the same error for several causes, and names none of them."""
    if isinstance(error, KernelRefusal) and error.code == errno.EBUSY:
        return f"{error}; the e-switch has tc rules or a VF with its own IPsec offload, so run `pqslice dpu setup`"
    return str(error)


def _tunnel_state(route: TunnelRoute, installed: Installed, removed_sa_counters: Counter[str]) -> TunnelState:
    totals = sum(map(_counters_of, installed.states), start=removed_sa_counters)
    outbound = installed.active_outbound
    inbound = sorted(installed.inbound, key=lambda state: state.epoch)
    return TunnelState(
        route=route,
        outbound=_to_sa(outbound) if outbound else None,
        inbound=tuple(_to_sa(state) for state in inbound),
        offload=installed.offload,
        traffic={name: totals[name] for name in _TRAFFIC_COUNTERS},
        drops={name: totals[name] for name in _DROP_COUNTERS if totals[name]},
    )


def _to_sa(state: State) -> Sa:
    age = max(0, time.time() - state.usage.added)
    return Sa(spi=state.spi, epoch=state.epoch, age=age, packets=state.usage.packets, bytes=state.usage.bytes)


def _counters_of(state: State) -> Counter[str]:
    prefix = "tx" if state.direction == "out" else "rx"
    return Counter(
        {
            f"{prefix}_packets": state.usage.packets,
            f"{prefix}_bytes": state.usage.bytes,
            "replayed": state.usage.replayed,
            "auth_failed": state.usage.auth_failed,
        }
    )


def _read_kernel_drops() -> Counter[str]:
    """Packets that XFRM has dropped, by cause. The kernel counts for the whole namespace, other programs included."""
    drops = Counter[str]()
    with contextlib.suppress(OSError):
        for line in _XFRM_STATISTICS.read_text().splitlines():
            name, count = line.split()
            if name in _DROP_CAUSES and int(count) > 0:
                drops[_DROP_CAUSES[name]] += int(count)
    return drops
