"""Encodes and decodes messages. Each is a JSON object that names its `type` and its `protocol` version.

So that consecutive releases work together, a receiver ignores the types and fields that it does not know, and a sender
leaves out fields that have their default value. `protocol` is raised only for a message that an older release would
misread. The older release then refuses that message.
"""

from typing import Annotated, Any, Generic, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from pqslice.common.errors import PqsliceError
from pqslice.common.frozen_model import FrozenModel

PROTOCOL = 1  # the version of a message that every release reads alike
MAX_PROTOCOL = 2  # the highest version that this release understands
_MAX_FIELD_PATH_LENGTH = 200  # in an error message; the other end chooses the path


class ProtocolError(PqsliceError):
    """The other end broke the protocol, so the connection must be closed."""


class Envelope(FrozenModel):
    """The base class of all messages. Each subclass gives `type` one fixed value."""

    model_config = ConfigDict(allow_inf_nan=False)

    protocol: int = PROTOCOL
    type: str


Message = TypeVar("Message", bound=Envelope)


def encode(message: Envelope) -> bytes:
    # `protocol` and `type` have their default values but must be sent, so they are put in front of the other fields.
    header = f'"protocol":{message.protocol},"type":"{message.type}"'
    fields = message.model_dump_json(exclude_defaults=True, exclude={"protocol", "type"})[1:-1]
    members = f"{header},{fields}" if fields else header
    return f"{{{members}}}".encode()


class Decoder(Generic[Message]):
    """Decodes the messages of one protocol, which `union` lists as `A | B | C`."""

    def __init__(self, union: Any) -> None:
        self._adapter: TypeAdapter[Message] = TypeAdapter(
            Annotated[union, Field(discriminator="type")], config=ConfigDict(defer_build=True)
        )

    def __call__(self, raw: bytes) -> Message | None:
        """Returns the message, or None if its type is unknown, as one that a later release has added would be."""
        try:
            message = self._adapter.validate_json(raw)
        except ValidationError as error:
            mistake = error.errors()[0]
        else:
            _check_protocol(message)
            return message

        try:
            envelope = Envelope.model_validate_json(raw)
        except ValidationError:
            raise ProtocolError("the other end sent something that is not a message") from None
        _check_protocol(envelope)
        if mistake["type"] == "union_tag_invalid":
            return None
        field_path = ".".join(map(str, mistake["loc"]))[:_MAX_FIELD_PATH_LENGTH]
        raise ProtocolError(f"the other end sent a message that this version cannot read, at {field_path}")


def _check_protocol(message: Envelope) -> None:
    if message.protocol > MAX_PROTOCOL:
        raise ProtocolError(f"the other end needs a later protocol than {MAX_PROTOCOL}; upgrade pqslice here")
