"""The types that all messages are built from."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from pqslice.common.frozen_model import FrozenModel
from pqslice.pqc.kex.messages import Count

# The protocol of intents and reports. Protocol 1 sent deltas under these messages' own types, where this release would
# take them for whole messages. So neither end accepts the other's.
SERVER_PROTOCOL = 2

HealthState = Literal["up", "pending", "degraded", "down"]
BackendKind = Literal["kernel", "engine"]  # what encrypts
# What forwards established traffic in place of OVS's userspace: the NIC, the kernel's datapath, or the eBPF classifier.
FastPathKind = Literal["hardware", "kernel", "ebpf", "none"]
NodeOffload = Literal["none", "crypto", "packet", "steer"]

# The sender may be hostile, so these types limit what it can put into logs, status and metrics.
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:+-]{0,96}$")]  # an id, a code or a version
Counts = Annotated[dict[Word, Annotated[int, Field(ge=0, lt=1 << 64)]], Field(max_length=32)]  # counters, by name
Seconds = Annotated[float, Field(ge=-1e12, le=1e12)]


class Record(FrozenModel):
    """The base class of a part of a message or of a stored file. It is immutable, and ignores unknown fields."""

    model_config = ConfigDict(allow_inf_nan=False)


class Position(Record):
    """A point in the store's history. `Intent` explains the fields."""

    generation: Count = 0
    revision: Count = 0
    run: Word = ""

    def rank(self) -> tuple[int, int]:
        """A value that compares greater for a later position."""
        return self.generation, self.revision


def build_schemas(model: type[BaseModel] = BaseModel) -> None:
    """Builds the validators of all imported models now, so that a daemon's first change need not wait for them.

    Models have `defer_build`, because a command uses only a few of them and has to start quickly.
    """
    for subclass in model.__subclasses__():
        if subclass.model_config.get("defer_build") and subclass.__module__.startswith("pqslice."):
            subclass.model_rebuild()
        build_schemas(subclass)
