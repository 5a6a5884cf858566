"""Adds roaming tunnels, whose peer may change its address, to either backend.

Only the engine can follow a peer to a new address. So on a node with the kernel backend, the engine carries the roaming
tunnels and the kernel carries all others.
"""

import contextlib
from collections.abc import Awaitable

from pqslice.common.secret import Secret
from pqslice.dpu.backend import Backend, BackendConfig, BackendError, BackendState, Capability, Forwarding, TunnelConfig
from pqslice.dpu.userspace.engine_backend import EngineBackend
from pqslice.dpu.userspace.trunks import ROAMING_TRUNKS


class RoamingBackend:
    """A `Backend` that gives roaming tunnels to the engine, and all other tunnels to the node's main backend.

    A failure of the roaming tunnels does not stop the others. The caller must create the roaming trunk before it sets
    the first roaming tunnel.
    """

    def __init__(self, main: Backend, config: BackendConfig) -> None:
        self._main = main
        self._engine = main if isinstance(main, EngineBackend) else EngineBackend(config)
        self._roaming_tags: set[int] | None = None  # None until the first `read` or the first roaming tunnel

    def _is_roaming(self, tag: int) -> bool:
        return self._roaming_tags is not None and tag in self._roaming_tags

    def _backend_for(self, tag: int) -> Backend:
        return self._engine if self._is_roaming(tag) else self._main

    async def prepare(self, forwarding: Forwarding) -> Capability:
        capability = await self._main.prepare(forwarding)
        if self._roaming_tags:
            # If the engine is not running, `read` omits its tunnels, and the next `set_tunnel` reports the error.
            with contextlib.suppress(BackendError):
                await self._engine.attach_roaming()
                await self._engine.reattach_further_trunks(ROAMING_TRUNKS)
        return capability

    async def wait_for_disruption(self) -> None:
        await self._main.wait_for_disruption()

    async def set_tunnel(self, tunnel: TunnelConfig) -> None:
        if tunnel.route.encapsulation == "roaming":
            await self._engine.attach_roaming()
            if self._roaming_tags is None:
                self._roaming_tags = set()
            self._roaming_tags.add(tunnel.tag)
        await self._backend_for(tunnel.tag).set_tunnel(tunnel)

    def add_inbound(self, tag: int, spi: int, key: Secret, epoch: int) -> Awaitable[None]:
        return self._backend_for(tag).add_inbound(tag, spi, key, epoch)

    def set_outbound(self, tag: int, spi: int, key: Secret, epoch: int) -> Awaitable[None]:
        return self._backend_for(tag).set_outbound(tag, spi, key, epoch)

    def remove_inbound(self, tag: int, spi: int) -> Awaitable[None]:
        return self._backend_for(tag).remove_inbound(tag, spi)

    async def remove_tunnel(self, tag: int) -> None:
        if self._roaming_tags is None or tag not in self._roaming_tags:
            await self._main.remove_tunnel(tag)
            return
        # An error is harmless: no flow leads into the tunnel any more, and the next `read` shows if it is still there.
        with contextlib.suppress(BackendError):
            await self._engine.remove_tunnel(tag)
            self._roaming_tags.discard(tag)
            if not self._roaming_tags:
                await self._engine.detach_roaming()

    async def read(self) -> BackendState:
        state = await self._main.read()
        may_have_roaming_tunnels = self._roaming_tags is None or bool(self._roaming_tags)
        if self._engine is not self._main and may_have_roaming_tunnels:
            with contextlib.suppress(BackendError):  # an engine that is not running has no tunnels
                engine_state = await self._engine.read()
                state = BackendState(tunnels={**state.tunnels, **engine_state.tunnels}, drops=state.drops)
        self._roaming_tags = {tag for tag, tunnel in state.tunnels.items() if tunnel.route.encapsulation == "roaming"}
        return state

    async def remove_all_tunnels(self) -> None:
        await self._main.remove_all_tunnels()
        with contextlib.suppress(BackendError):
            await self._engine.remove_all_tunnels()

    async def close(self) -> None:
        await self._main.close()
        await self._engine.close()
