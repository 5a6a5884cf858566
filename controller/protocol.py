"""What a node and a server say to each other: intent down, status up."""

import asyncio
import base64
import binascii
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from pqslice.common.errors import BadInput, PqsliceError
from pqslice.common.secret import Secret
from pqslice.controller.topology.model import Bandwidth, Endpoint, Node, Ports, Security
from pqslice.controller.topology.values import Address, Name, Network, PortName
from pqslice.dpu.backend import Encapsulation, Offload
from pqslice.pqc.tls import Channel

LONGEST_MESSAGE = 64 << 20
LONGEST_JOIN = 64 << 10
HEARTBEAT = 2.0
SILENCE = 15.0  # after this long without a message, the other end is taken for dead

State = Literal["up", "pending", "degraded", "down"]
BackendKind = Literal["kernel", "engine"]
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:+-]{0,96}$")]
Counts = dict[Word, Annotated[int, Field(ge=0, lt=1 << 64)]]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class Peer(Record):
    address: Address
    control_address: Address
    pool: Network | None
    fingerprint: str
    encapsulation: Encapsulation


class RemoteEnd(Record):
    address: Address
    macs: list[str] = []  # declared for its endpoints


class SliceIntent(Record):
    name: Name
    vni: int
    mtu: int
    dscp: int
    bandwidth: Bandwidth
    security: Security
    rekey_demand: int
    address: Address
    endpoints: dict[Name, Endpoint]
    tunnels: dict[Name, RemoteEnd]


class Intent(Record):
    """All that one node needs, and nothing of slices that it is not in."""

    type: Literal["intent"] = "intent"
    format: Literal[1] = 1
    generation: int = 0
    revision: int = 0
    node: Node | None = None  # None until the topology has it, and after it is removed
    ports: Ports = Field(default_factory=Ports)
    uplink_capacity: int | None = None
    peers: dict[Name, Peer] = {}
    slices: dict[Word, SliceIntent] = {}  # by id


class Facts(Record):
    """What the server must know about a node to plan for it. It stores them, so they outlast a connection."""

    backend: BackendKind
    uplink: PortName
    uplink_mtu: Annotated[int, Field(ge=68, le=1 << 20)]
    mode: Literal["dpu", "nic", "host"]
    vfs: list[PortName] = []
    max_tunnels: int | None = None


class Trouble(Record):
    code: Word
    message: Annotated[str, Field(max_length=2000)]


class EndpointReport(Record):
    state: Literal["up", "waiting", "down"]
    reason: str = ""
    interface: str = ""
    pci: str = ""
    mac: str = ""


class TunnelReport(Record):
    trouble: Trouble | None = None  # None when the tunnel is up
    ever_up: bool = False
    mtu: int = 0
    kem: Word = ""
    ecdh: Word = ""
    epoch: int = 0
    inbound_spi: int | None = None
    outbound_spi: int | None = None
    demand_met: int = 0
    key_age: float | None = None
    rekey_after: float | None = None  # the age at which this end starts or asks for a rekey
    rekey_problem: str = ""
    rekeys: int = 0
    exchange_seconds: float | None = None
    offload: Offload = "none"
    traffic: Counts = {}
    drops: Counts = {}


class SliceReport(Record):
    endpoints: dict[Name, EndpointReport] = {}
    tunnels: dict[Name, TunnelReport] = {}  # by peer
    drops: Counts = {}


class Report(Record):
    type: Literal["report"] = "report"
    version: Word
    applied_revision: int = 0
    facts: Facts | None = None
    trouble: Trouble | None = None  # what stops the node
    warnings: list[Trouble] = []
    offload: Offload = "none"
    why_not_better: str = ""
    guarantee_problem: str = ""
    channels: dict[Name, str] = {}  # by peer, why there is none; empty when there is one
    slices: dict[Word, SliceReport] = {}
    sas: int = 0
    counted_at: float | None = None
    drops: Counts = {}


class Ping(Record):
    type: Literal["ping"] = "ping"


class Join(Record):
    type: Literal["join"] = "join"
    token: str = Field(repr=False)
    request: str


class Certified(Record):
    type: Literal["certified"] = "certified"
    chain: str


class Refused(Record):
    type: Literal["refused"] = "refused"
    reason: str


class TraceRequest(Record):
    """Follow a frame from one of the node's endpoints, or from its tunnel to a peer."""

    type: Literal["trace"] = "trace"
    id: int
    slice: Word
    endpoint: Name | None = None
    peer: Name | None = None
    source: Endpoint
    destination: Endpoint


class TraceReply(Record):
    type: Literal["traced"] = "traced"
    id: int
    endpoints: list[Name] = []
    peers: list[Name] = []
    dropped: str = ""
    detail: str = ""


Message = Intent | Report | Ping | Join | Certified | Refused | TraceRequest | TraceReply
_MESSAGE: TypeAdapter[Message] = TypeAdapter(
    Annotated[Message, Field(discriminator="type")], config=ConfigDict(defer_build=True)
)


def send(channel: Channel, message: Message) -> None:
    channel.send(message.model_dump_json().encode())


async def receive(channel: Channel, limit: int = LONGEST_MESSAGE) -> Message:
    async with asyncio.timeout(SILENCE):
        raw = await channel.receive(limit)
    try:
        return _MESSAGE.validate_json(raw)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise PqsliceError(f"the other end sent a message that this version cannot read, at {where}") from None


class JoinToken(Record):
    """What an operator carries to a new node, as one word."""

    servers: Annotated[list[str], Field(min_length=1)]
    root: str  # the fingerprint of its key
    name: Name
    credential: str = Field(repr=False)

    def encode(self) -> Secret:
        return Secret(b"pqsjoin1." + base64.urlsafe_b64encode(self.model_dump_json().encode()).rstrip(b"="))

    @classmethod
    def decode(cls, token: Secret, source: str) -> Self:
        prefix, _, body = token.reveal().removeprefix(b"\xef\xbb\xbf").strip().partition(b".")
        try:
            if prefix == b"pqsjoin1":
                return cls.model_validate_json(base64.urlsafe_b64decode(body + b"=="))
        except (binascii.Error, ValidationError):
            pass
        raise BadInput("not a whole join token; make one with `pqslice node token NAME`", source)
