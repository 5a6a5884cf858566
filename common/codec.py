"""Messages as JSON objects that name their `type` and their `protocol`.

So that neighbouring releases work together, a receiver ignores the types and fields that it does not know, and a
sender leaves out fields that have their default. `protocol` grows only for a message that an older release would
misread, and that release then refuses it.
"""

from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from pqslice.common.errors import PqsliceError

PROTOCOL = 1


class ProtocolError(PqsliceError):
    """The other end broke the protocol, which ends the connection."""


class Envelope(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    protocol: int = PROTOCOL
    type: str


Message = TypeVar("Message", bound=Envelope)


def encode(message: Envelope) -> bytes:
    fields = message.model_dump_json(exclude_defaults=True, exclude={"protocol", "type"})[1:]
    return f'{{"protocol":{message.protocol},"type":"{message.type}"{"," * (fields != "}")}{fields}'.encode()


class Decoder(Generic[Message]):
    def __init__(self, union: Any) -> None:
        self._adapter: TypeAdapter[Message] = TypeAdapter(
            Annotated[union, Field(discriminator="type")], config=ConfigDict(defer_build=True)
        )

    def __call__(self, raw: bytes) -> Message | None:
        """None for a type that a later release has added."""
        try:
            message = self._adapter.validate_json(raw)
        except ValidationError as error:
            mistake = error.errors()[0]
        else:
            _check_protocol(message)
            return message
        try:
            _check_protocol(Envelope.model_validate_json(raw))
        except ValidationError:
            raise ProtocolError("the other end sent something that is not a message") from None
        if mistake["type"] == "union_tag_invalid":
            return None
        where = ".".join(map(str, mistake["loc"]))[:200]
        raise ProtocolError(f"the other end sent a message that this version cannot read, at {where}")


def _check_protocol(message: Envelope) -> None:
    if message.protocol > PROTOCOL:
        raise ProtocolError(f"the other end needs a later protocol than {PROTOCOL}; upgrade pqslice here")
