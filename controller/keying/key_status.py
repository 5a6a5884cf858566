"""What the key manager tells others about tunnels' keys. These values are copies, and hold no key material. No I/O."""

import functools
from typing import NamedTuple, Self

from pqslice.controller.keying.tunnel_spec import OutboundKey
from pqslice.controller.protocol.crypto_report import Handshake, Suite
from pqslice.dpu.backend import CIPHER, BackendState, TunnelState
from pqslice.pqc.kex.key_schedule import KDF
from pqslice.pqc.kex.messages import Proposal
from pqslice.pqc.kex.tunnel_state import TunnelKeying


class BackendReading(NamedTuple):
    """The result of the last read of the backend."""

    state: BackendState
    sa_count: int
    read_at: float  # on the monotonic clock


class ExchangeStatus(NamedTuple):
    """The key exchange's view of one tunnel."""

    proposal: Proposal | None  # of the last exchange that this process completed
    inbound_spi: int | None  # of the SA under which the peer sends
    demand_met: int  # the latest of the operator's requests for a rekey that the current keys satisfy
    rekey_factor: float  # the factor that this end applies to the rekey interval

    @classmethod
    def of(cls, keying: TunnelKeying) -> Self:
        return cls(
            proposal=keying.last_proposal,
            inbound_spi=keying.peer_outbound_spi,
            demand_met=keying.demand_met,
            rekey_factor=keying.rekey_factor,
        )


class KeyStatus(NamedTuple):
    """The state of one tunnel's keys."""

    outbound: OutboundKey | None  # None if the tunnel has no keys
    suite: Suite | None  # of the outbound key; None if there is none, or if an earlier process agreed it
    in_backend: TunnelState | None  # as of the last read of the backend
    exchange: ExchangeStatus | None  # None if the tunnel is not set up in the backend
    problem: str  # why the backend refused the tunnel, or why the last exchange failed
    epoch: int
    rekeys: int
    exchange_seconds: float | None  # how long the last exchange took


def suite_of(proposal: Proposal, channel: Handshake) -> Suite:
    """The suite of a key that was agreed under `proposal`, on a channel that began with this handshake."""
    return _suite(proposal.kem, proposal.ecdh, proposal.psk_file or "", channel)


@functools.lru_cache  # a burst of rekeys would otherwise build the same suite thousands of times
def _suite(kem: str, ecdh: str, psk_file: str, channel: Handshake) -> Suite:
    return Suite(kem=kem, ecdh=ecdh, psk_file=psk_file, kdf=KDF, cipher=CIPHER, channel=channel)
