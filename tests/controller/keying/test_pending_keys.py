import asyncio

import pytest

from pqslice.controller.keying.pending_keys import MAX_EXTENSIONS, PendingKeys
from pqslice.controller.keying.tunnel_spec import TunnelId


@pytest.mark.parametrize(
    ("keyed_in_each_period", "periods"), [(0, 1), (1, 1 + MAX_EXTENSIONS), (5, 2)], ids=["stalled", "slow", "quick"]
)
def test_a_pass_waits_for_keys_only_while_they_come_and_never_for_long(monkeypatch, keyed_in_each_period, periods):
    pending = PendingKeys()
    tunnels = [TunnelId(f"s{number}", "b") for number in range(10)]
    for tunnel in [*tunnels, TunnelId("s0", "not connected")]:
        pending.add(tunnel)
    timeouts = []

    async def let_a_period_pass(_condition, timeout):
        timeouts.append(timeout)
        for _ in range(keyed_in_each_period):
            pending.discard(tunnels.pop())

    monkeypatch.setattr(pending._exchange_finished, "wait_until", let_a_period_pass)
    assert asyncio.run(pending.wait({"b"}, timeout=7))
    assert timeouts == [7] * periods
