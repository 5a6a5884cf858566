"""Everything that the store holds, as records that are replaced and never changed in place."""

import dataclasses
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from pqslice.controller.protocol import Facts, Record
from pqslice.controller.topology.model import Fabric, Node, Slice
from pqslice.controller.topology.values import Address

FORMAT = 1
ONLY = ""  # the key of a record that there is one of

Role = Literal["admin", "viewer", "metrics", "tenant"]


class Meta(Record):
    format: int
    deployment: str
    servers: list[str]
    generation: int = 1
    revision: int = 0  # grows with each change that a node may need to know of
    last_vni: int = 0


class FabricRecord(Record):
    spec: Fabric = Fabric()
    owners: dict[str, str] = {}  # by key of `spec`


class NodeRecord(Record):
    spec: Node
    managed_by: str


class Member(Record):
    """A node that has joined. It may do that before the topology names it."""

    fingerprint: str
    facts: Facts | None = None


class SliceRecord(Record):
    id: str
    spec: Slice  # as declared, so that a change of the defaults reaches it
    managed_by: str
    revision: int = 0  # of its last change
    rekey_demand: int = 0
    vni: int = 0
    addresses: dict[str, Address] = {}  # by node, from its pool
    ports: dict[str, str] = {}  # by endpoint, what `auto` took


class Hold(Record):
    """A freed VNI or address, which waits until these nodes have applied the revision that freed it."""

    nodes: list[str]
    revision: int


class Token(Record):
    digest: str
    name: str
    role: Role | Literal["join"]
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
    fabric: dict[str, FabricRecord] = field(default_factory=dict)
    nodes: dict[str, NodeRecord] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    slices: dict[str, SliceRecord] = field(default_factory=dict)
    holds: dict[str, Hold] = field(default_factory=dict)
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

    def update_head(self, **fields: object) -> None:
        self.meta[ONLY] = self.head.model_copy(update=fields)

    def same_intent(self, other: "State") -> bool:
        return all(getattr(self, kind) == getattr(other, kind) for kind in ("fabric", "nodes", "members", "slices"))


KINDS: dict[str, type[Record]] = {
    "meta": Meta,
    "fabric": FabricRecord,
    "nodes": NodeRecord,
    "members": Member,
    "slices": SliceRecord,
    "holds": Hold,
    "tokens": Token,
    "audit": AuditEntry,
}
