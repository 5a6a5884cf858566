"""Rekey timing: when a tunnel is due for new keys, and every timeout and delay of the key exchange. No I/O.

These values are local choices, so two nodes work together even if their values differ. Durations are in seconds.
docs/protocol.md and docs/topology.md quote several of them.

The rekey interval itself is not here, because each slice sets its own in the topology:

- `security.rekey` is the interval, and `security.rekey_bytes` is the traffic volume that forces an earlier rekey.
- `security.expire` is how long keys may be used if no rekey succeeds. The key exchange does not enforce it. A node's
  flows time out, and an edge client removes its tunnel.

The defaults of all three are in the class `Security`, in controller/model/topology.py, which says what changing a
default entails. Status calls a rekey overdue by OVERDUE_FACTOR in controller/server/health/tunnel_health.py.

IKEv2 gateways do not use this module. Their timing is in controller/ike_gateway/supervisor.py, and in the strongSwan
configuration that controller/protocol/ike_config.py builds.
"""

import random

# The initiator rekeys at a random point between these two fractions of the rekey interval. Without this jitter,
# tunnels that came up together would always rekey together.
MIN_INITIATOR_REKEY_FACTOR = 0.85
MAX_INITIATOR_REKEY_FACTOR = 1.0

# The responder sends Request after this multiple of the rekey interval. The responder's timer matters only if the
# initiator has a longer interval, so the responder leaves the initiator time to act first.
RESPONDER_REKEY_FACTOR = 1.25

# A node abandons an exchange that has not finished after this long.
EXCHANGE_TIMEOUT = 10.0

# The wait before the next attempt after a failed exchange. It doubles with each attempt.
FIRST_RETRY_DELAY = 0.2
MAX_RETRY_DELAY = 5.0

# How long the responder holds back its Request when the initiator's Hello shows that an Offer will come anyway.
FIRST_OFFER_PATIENCE = 5.0

# The wait before an unanswered Request is sent again. The channel loses nothing, so the tunnel is most likely in the
# initiator's queue. With thousands of tunnels in that queue, quick repeats would crowd out the exchanges themselves.
REQUEST_REPEAT_DELAY = 30.0

# How long an old inbound SA stays after the peer has reported that it sends under another. Packets under the old
# key may still be in flight, so this must be longer than any queue on the path.
OLD_SA_LINGER = 2.0

# A forced rekey reaches the two nodes of a tunnel at different times. If the peer has already done it when this node's
# intent asks for it, then an exchange up to this old counts, and the tunnel is not rekeyed twice.
MAX_DEMAND_LAG = 10.0


def draw_rekey_factor(rng: random.Random, *, is_initiator: bool) -> float:
    """Returns the fraction of the rekey interval after which this node wants to replace keys that it has just got."""
    if is_initiator:
        return rng.uniform(MIN_INITIATOR_REKEY_FACTOR, MAX_INITIATOR_REKEY_FACTOR)
    return RESPONDER_REKEY_FACTOR


def rekey_due_at(keyed_at: float, rekey_interval: float, rekey_factor: float) -> float:
    """Returns when keys that were agreed at `keyed_at` are due for a periodic rekey."""
    return keyed_at + rekey_interval * rekey_factor


def next_retry_delay(delay: float) -> float:
    """Returns the delay that follows `delay` in the exponential backoff."""
    return min(2 * delay, MAX_RETRY_DELAY)
