"""What status says of an IKEv2 gateway."""

from pqslice.controller.protocol import Record, State


class GatewayStatus(Record):
    slice: str
    name: str
    node: str
    state: State
    reason: str | None = None
