"""Proves each keyed tunnel with a frame of the slice's full MTU, which the peer's datapath sends back."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from pqslice.common.tasks import Nudge
from pqslice.dpu.backend import Tunnel
from pqslice.ovs.layout import TUNNEL_BIT
from pqslice.ovs.pipeline import ECHO_MAC, PROBE_MAC

MOST_PER_SECOND = 100  # once tunnels are up
INTERVAL = 1.0
FIRST_RETRY, RETRY = 0.02, 0.5
MOST_MISSES = 5
BURST = 32
# With a tag, because a tenant's longest frame has one. Then the EtherType for local experiments.
_HEADER = bytes.fromhex(f"{PROBE_MAC}{ECHO_MAC}8100000188b5".replace(":", ""))


@dataclass
class Probe:
    tunnel: Tunnel
    nonce: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    answered: bool = False
    misses: int = 0
    due: float = 0

    @property
    def passes(self) -> bool:
        return self.answered and self.misses <= MOST_MISSES

    @property
    def frame(self) -> bytes:
        return _HEADER + self.nonce.ljust(self.tunnel.mtu, b"\0")


class Prober:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.probes: dict[int, Probe] = {}  # by tag
        self._changed, self._nudge = changed, Nudge()

    def watch(self, tunnels: Iterable[Tunnel]) -> None:
        known, self.probes = self.probes, {}
        for tunnel in tunnels:
            probe = known.get(tunnel.tag)
            if probe is None or (probe.tunnel.vni, probe.tunnel.mtu) != (tunnel.vni, tunnel.mtu):
                probe = Probe(tunnel)
                self._nudge()
            self.probes[tunnel.tag] = probe

    def on_packet(self, source: int, frame: bytes) -> None:
        probe = self.probes.get(source ^ TUNNEL_BIT)
        if probe and frame[6:] == probe.frame[6:]:
            passed, probe.answered, probe.misses = probe.passes, True, 0
            probe.due = asyncio.get_running_loop().time() + max(INTERVAL, len(self.probes) / MOST_PER_SECOND)
            if not passed:
                self._changed()

    async def run(self, send: Callable[[int, int, bytes], None]) -> NoReturn:
        clock = asyncio.get_running_loop().time
        while True:
            due = [probe for probe in self.probes.values() if probe.due <= clock()]
            for index, probe in enumerate(due, 1):
                send(probe.tunnel.vni, TUNNEL_BIT | probe.tunnel.tag, probe.frame)
                probe.misses += 1
                # The first probe often beats the peer's flows.
                probe.due = clock() + (
                    RETRY if probe.answered else min(INTERVAL, FIRST_RETRY * 1.5 ** min(probe.misses, 20))
                )
                if probe.answered and probe.misses == MOST_MISSES + 1:
                    self._changed()
                if index % BURST == 0:
                    await asyncio.sleep(0.005)
            soonest = min((probe.due for probe in self.probes.values()), default=None)
            await self._nudge.wait(soonest and max(soonest - clock(), FIRST_RETRY + len(self.probes) / 5000))
