"""The outputs of the key exchange's state machine, which its caller must carry out in order.

Each action's `slice` is the id of the slice whose tunnel the action concerns.
"""

from typing import NamedTuple

from pqslice.common.secret import Secret
from pqslice.pqc.kex.messages import Message, Proposal


class Send(NamedTuple):
    """Send a message to the peer."""

    slice: str | None  # None for Hello, which covers all tunnels
    message: Message


class AddInbound(NamedTuple):
    """Install an inbound SA, and keep the tunnel's other inbound SAs."""

    slice: str
    spi: int
    key: Secret
    epoch: int


class SetOutbound(NamedTuple):
    """Install an outbound SA in place of the tunnel's current one."""

    slice: str
    spi: int
    key: Secret
    epoch: int
    proposal: Proposal  # under which the key was agreed


class RemoveInbound(NamedTuple):
    """Remove an inbound SA that the peer has stopped using."""

    slice: str
    spi: int


class Completed(NamedTuple):
    """Record that an exchange has finished: both directions now use the new keys."""

    slice: str
    seconds: float  # how long the exchange took


SaChange = AddInbound | SetOutbound | RemoveInbound
Action = Send | SaChange | Completed
