"""Everything that the store holds, as records that are replaced and never changed in place."""

import dataclasses
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from pydantic import ValidationError

from pqslice.common import formats
from pqslice.common.errors import printable
from pqslice.controller.protocol import Facts, Record
from pqslice.controller.server import migrations
from pqslice.controller.topology.model import Fabric, Node, Slice
from pqslice.controller.topology.values import Address, Interface
from pqslice.ovs.ovn.fence import Fence
from pqslice.pqc.suite import Algorithms

MIGRATIONS: formats.Steps = (migrations.to_format_2,)
OVN = "ovn"  # the manager of a slice that a mark made
REVOKED = "key of "  # starts the name of a hold for a removed node
ONLY = ""  # the key of a record that there is one of

Role = Literal["admin", "viewer", "metrics", "tenant"]


class Rotation(Record):
    """A change of CA. The old root goes when `issuing` is over."""

    phase: Literal["preparing", "trusting", "issuing"]
    old_root: str
    new_root: str

    @property
    def roots(self) -> list[str]:
        return [self.old_root, self.new_root]


class Meta(Record):
    format: int
    deployment: str
    servers: list[str]
    generation: int = 1
    revision: int = 0  # grows with each change that a node may need to know of
    last_vni: int = 0
    rotation: Rotation | None = None


class Server(Record):
    """What a server says of itself, under the address that it advertises."""

    version: str
    format: int  # the latest that it can write
    root: str  # the fingerprint of the one that it issues under
    store_address: str | None = None  # in the cluster
    request: str | None = None  # for its intermediate under the next root
    certificate: str | None = None  # the answer


class FabricRecord(Record):
    spec: Fabric = Fabric()
    owners: dict[str, str] = {}  # by key of `spec`

    def __eq__(self, other: object) -> bool:
        return _declares_the_same(self, other)


class NodeRecord(Record):
    spec: Node
    managed_by: str


class Member(Record):
    """A node that has joined. It may do that before the topology names it."""

    fingerprint: str
    facts: Facts | None = None

    @property
    def identity(self) -> Algorithms:
        return Algorithms.of(self.fingerprint)


class Seat(Record):
    """A client's place in a slice."""

    ip: Interface
    is_declared: bool = False  # then it goes with its entry
    token: str | None = None  # the id of the one that may enrol it
    fingerprint: str | None = None
    gateway_key: str | None = None  # the fingerprint that it knows its gateway by


class SliceRecord(Record):
    id: str
    spec: Slice  # as declared, so that a change of the defaults reaches it
    managed_by: str
    revision: int = 0  # of its last change
    rekey_demand: int = 0
    vni: int = 0
    addresses: dict[str, Address] = {}  # by node, from its pool
    ports: dict[str, str] = {}  # by endpoint, what `auto` took
    chassis: list[str] = []  # the nodes that its logical switch needs
    seats: dict[str, Seat] = {}  # by client

    @property
    def members(self) -> set[str]:
        return {*self.spec.nodes, *self.chassis}

    def __eq__(self, other: object) -> bool:
        return _declares_the_same(self, other)


def _declares_the_same(one: FabricRecord | SliceRecord, other: object) -> bool:
    """Saying a key's usual value differs from silence, since it overrides the `defaults`."""
    return isinstance(other, type(one)) and vars(one) == vars(other) and one.spec.declared() == other.spec.declared()


class Finding(Record):
    code: str
    message: str


class LogicalPort(Record):
    chassis: str | None = None
    node: str | None = None
    mac: str | None = None
    addresses: list[Address] = []


class SwitchRecord(Record):
    """What OVN last said of a slice's switch. It is stored so that it outlasts OVN, and reaches every server."""

    name: str | None = None
    uuid: str | None = None
    found_as: str | None = None  # the slice's `ovn.switch` at the time
    ports: dict[str, LogicalPort] = {}
    routed_to: list[str] = []  # slices
    findings: list[Finding] = []


class OvnRecord(Record):
    fence: Fence | None = None
    fence_revision: int = 0  # of its last change
    problem: str = ""  # why OVN cannot be followed
    refused: list[str] = []  # why marked switches have no slice


class Hold(Record):
    """A freed VNI or address, or a revoked key. It waits until these nodes have applied that revision."""

    nodes: list[str]
    revision: int


class UsedPort(Record):
    """A port that has left a slice. A guest of these owners may still be behind it."""

    owners: list[str]  # each "tenant NAME", or for a slice without a tenant "slice NAME ID"


class Token(Record):
    digest: str
    name: str
    role: Role | Literal["join", "client"]
    tenant: str | None = None
    created: datetime
    expires: datetime | None = None
    spent_by: str | None = None  # the fingerprint of the key that a join token certified


class AuditEntry(Record):
    time: datetime
    actor: str
    action: str
    target: str
    revision: int
    tenant: str | None = None
    changes: list[str] = []


@dataclass
class State:
    meta: dict[str, Meta] = field(default_factory=dict)
    servers: dict[str, Server] = field(default_factory=dict)
    fabric: dict[str, FabricRecord] = field(default_factory=dict)
    nodes: dict[str, NodeRecord] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    slices: dict[str, SliceRecord] = field(default_factory=dict)
    switches: dict[str, SwitchRecord] = field(default_factory=dict)  # by slice id
    ovn: dict[str, OvnRecord] = field(default_factory=dict)
    holds: dict[str, Hold] = field(default_factory=dict)
    used_ports: dict[str, UsedPort] = field(default_factory=dict)  # by NODE/PORT
    tokens: dict[str, Token] = field(default_factory=dict)
    audit: dict[str, AuditEntry] = field(default_factory=dict)

    def draft(self) -> "State":
        return State(**{kind.name: dict(getattr(self, kind.name)) for kind in dataclasses.fields(self)})

    @property
    def head(self) -> Meta:
        return self.meta[ONLY]

    @property
    def revision(self) -> int:
        return self.head.revision

    @property
    def shared(self) -> FabricRecord:
        return self.fabric.get(ONLY) or FabricRecord()

    @property
    def overlay(self) -> OvnRecord:
        return self.ovn.get(ONLY) or OvnRecord()

    def update_head(self, **fields: object) -> None:
        self.meta[ONLY] = self.head.model_copy(update=fields)

    def advance(self, **fields: object) -> None:
        """For a change that nodes must hear of, and that needs no admission."""
        self.update_head(**{"revision": self.revision + 1, **fields})

    def same_intent(self, other: "State") -> bool:
        return all(getattr(self, kind) == getattr(other, kind) for kind in ("fabric", "nodes", "members", "slices"))


KINDS: dict[str, type[Record]] = {
    "meta": Meta,
    "servers": Server,
    "fabric": FabricRecord,
    "nodes": NodeRecord,
    "members": Member,
    "slices": SliceRecord,
    "switches": SwitchRecord,
    "ovn": OvnRecord,
    "holds": Hold,
    "used_ports": UsedPort,
    "tokens": Token,
    "audit": AuditEntry,
}


def latest_format() -> int:
    return formats.latest(MIGRATIONS)


def to_documents(state: State) -> formats.Document:
    return {
        kind: {key: record.model_dump(mode="json", exclude_unset=True) for key, record in getattr(state, kind).items()}
        for kind in KINDS
    }


def from_documents(documents: formats.Document) -> State:
    """Of any format up to ours. `head.format` stays what it was. Raises ValueError for what cannot be read."""
    try:
        upgraded = formats.upgrade(documents, documents["meta"][ONLY]["format"], MIGRATIONS)
        tables: dict[str, Any] = {
            kind: {key: read_record(kind, key, each) for key, each in table.items()} for kind, table in upgraded.items()
        }
        return State(**tables)
    except (LookupError, TypeError, AttributeError):
        raise ValueError("it is not a whole store") from None


def read_record(kind: str, key: str, document: object) -> Record:
    try:
        return KINDS[kind].model_validate(document)
    except (KeyError, ValidationError):
        raise ValueError(f"the record {printable(kind)}/{printable(key)} is damaged, or of a later release") from None
