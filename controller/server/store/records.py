"""The types of the records that the store holds.

A record is immutable: a change replaces it with an updated copy.

The field names are the stored JSON keys. Read `store_format.py` before you add, rename or remove a field.
"""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, InstanceOf, model_validator
from pydantic.json_schema import SkipJsonSchema

from pqslice.common.incremental import changed_keys
from pqslice.controller.model.endpoint_table import EndpointTable
from pqslice.controller.model.section import Json
from pqslice.controller.model.topology import Endpoint, Fabric, Node, Slice, Tenant
from pqslice.controller.model.values import Address, Interface
from pqslice.controller.protocol.base import Record
from pqslice.controller.protocol.report import NodeFacts
from pqslice.controller.server.store.endpoint_records import EndpointRecord, EndpointRecords
from pqslice.ovs.ovn.geneve_filter import GeneveFilter
from pqslice.pqc.primitives.suite import Algorithms

# Values of `managed_by`. Another kind is "file:NAME", for what the topology file of that name declares.
MANAGED_BY_API = "api"  # created through the REST API or a command
MANAGED_BY_OVN = "ovn"  # a slice that was created for a marked logical switch
MANAGED_BY_KUBERNETES = "kubernetes"  # a slice that was created for a Slice resource

# With a node's name appended, this is the key of the quarantine record for that node's revoked key.
REVOKED_KEY_PREFIX = "key of "
SINGLETON_KEY = ""  # the key of the record in a table that has only one

Role = Literal["admin", "viewer", "metrics", "tenant", "kubernetes"]
RotationPhase = Literal["preparing", "trusting", "issuing"]


class CaRotation(Record):
    """A rotation of the root CA that is in progress. `pki/ca_rotation.py` explains the phases."""

    phase: RotationPhase
    old_root: str  # a certificate in PEM, which is trusted until the `issuing` phase ends
    new_root: str
    is_aborted: bool = False  # the rotation is going back, so `new_root` is the root that it had set out to retire

    @property
    def roots(self) -> list[str]:
        return [self.old_root, self.new_root]


class LeftBehind(Record):
    """A node that was away when a CA rotation ended, and has yet to get a certificate under the new root."""

    fingerprint: str  # of the node's key. The record does not apply to a machine that joins in the node's place
    roots: list[str]  # in PEM: each root that the node's certificate may be under, and the one that it must move to


class Meta(Record):
    """The one record that describes the store as a whole."""

    format: int  # the format that the stored records are written in
    deployment: str  # the deployment's random ID
    servers: list[str]  # the addresses at which nodes reach the servers
    generation: int = 1  # grows when an admin confirms a store that was older than the nodes
    revision: int = 0  # grows with each change that a node may need to receive
    last_audit_id: int = 0  # the number of the newest audit entry
    last_vni: int = 0  # the VNI that was allocated most recently
    rotation: CaRotation | None = None
    run: str = ""  # the ID of the current run of revisions; see `runs.py`
    earlier_runs: dict[str, int] = {}  # the last revision of each earlier run, oldest run first
    # Why the store may be out of date. While this is set, no node is sent an intent. An admin's confirmation clears it.
    in_doubt: str = ""
    nodes_ahead: dict[str, str] = {}  # the key fingerprint of each node whose intent is newer than the store
    # From the first of these revisions to the second, nothing has changed but the endpoints that nodes attach.
    only_attachments_between: tuple[int, int] = (0, 0)


class Server(Record):
    """What one server has recorded about itself. The record's key is the server's advertised address."""

    version: str
    format: int  # the newest store format that the server can write
    root: str  # the fingerprint of the root CA that the server issues certificates under
    store_address: str | None = None  # the server's address in the store's RAFT cluster
    request: str | None = None  # during a CA rotation, its request for an intermediate CA under the new root
    certificate: str | None = None  # the certificate that was issued for `request`


class FabricRecord(Record):
    """The topology's fabric-wide keys, such as `links` and `defaults`."""

    spec: Fabric = Fabric()
    owners: dict[str, str] = {}  # for each key of `spec`, its manager, as in `managed_by`

    def __eq__(self, other: object) -> bool:
        """Stating a key with its built-in value differs from omitting it, because a stated default limits tenants."""
        if not isinstance(other, FabricRecord):
            return False
        return self is other or (vars(self) == vars(other) and self.spec.declared() == other.spec.declared())


class NodeRecord(Record):
    """A node as the topology declares it."""

    spec: Node
    managed_by: str


class TenantRecord(Record):
    """A tenant as it was declared."""

    spec: Tenant
    managed_by: str


class JoinedNode(Record):
    """A node that has joined the deployment. A node may join before the topology declares it."""

    fingerprint: str  # of the node's identity key
    facts: NodeFacts | None = None  # what the node last reported about its machine
    chassis: str | None = None  # the node's chassis as verified in OVN; `facts.chassis` is only the node's claim

    @property
    def identity_algorithms(self) -> Algorithms:
        """The signature algorithms of the node's identity key."""
        return Algorithms.from_fingerprint(self.fingerprint)


class Cordon(Record):
    """Marks a node as being in maintenance. `intent/cordons.py` says what that means."""

    since: datetime
    actor: str
    reason: str = ""


class ClientRecord(Record):
    """An edge client's address and credentials in one slice."""

    ip: Interface
    is_declared: bool = False  # listed in the slice's `clients.members`; removing that entry removes this record
    token: str | None = None  # the ID of the token that may enrol the client
    fingerprint: str | None = None  # of the client's key, once it has enrolled
    gateway_key: str | None = None  # the fingerprint of the client gateway's key, which the client has pinned


class OperatorsPart(Record):
    """The settings and endpoints of a slice that operators wrote. The slice's tenant cannot loosen them."""

    settings: Json = {}  # by paths like `bandwidth.max`
    # With their allocations. Each is stored apart, as an `OperatorsEndpoint`.
    endpoints: SkipJsonSchema[InstanceOf[EndpointTable[Endpoint]]] = Field(default_factory=EndpointTable, exclude=True)


class SliceRecord(Record):
    """A slice as it was declared, and everything that the server has allocated to it.

    `spec.endpoints` is always `endpoints.declared`. So only `create`, `with_spec` and `with_endpoints`, which keep the
    two in step, give a record its endpoints.
    """

    id: str  # random, so a slice that is deleted and created again under the same name is a different slice
    spec: Slice  # without the defaults filled in, so that a change of the defaults reaches the slice
    managed_by: str
    revision: int = 0  # the revision that last changed the slice
    # The revision that last changed more than the slice's attached endpoints, if that is not `revision`.
    edited_at: int | None = None
    # The revision that last changed the slice's settings or its owner, if that is not `edit_revision`.
    settings_edited_at: int | None = None
    rekey_demand: int = 0  # the revision at which a user last asked for a rekey
    vni: int = 0
    addresses: dict[str, Address] = Field(default_factory=dict)  # each node's tunnel address, from its `tunnel_pool`
    chassis: list[str] = Field(default_factory=list)  # the nodes that the slice's OVN logical switch has to reach
    seats: dict[str, ClientRecord] = Field(default_factory=dict)  # the client records, by the edge client's name
    mtu: int | None = None  # the MTU that fitted when the slice was created, if `spec` sets none
    # For each family, the address at which the rotation of `ip: auto` has stopped.
    last_addresses: list[Address] = Field(default_factory=list)
    # The endpoints' addresses that were freed last, oldest first.
    resting_addresses: list[Address] = Field(default_factory=list)
    # The part of `spec` that operators wrote. None means all of it, because the tenant has not edited the slice.
    said_by_operators: OperatorsPart | None = None
    # Each of these is stored apart, as an `EndpointRecord`.
    endpoints: SkipJsonSchema[InstanceOf[EndpointRecords]] = Field(default_factory=EndpointRecords, exclude=True)

    @model_validator(mode="after")
    def _refuse_endpoints_without_records(self) -> Self:
        if self.spec.endpoints is not self.endpoints.declared and self.spec.endpoints != self.endpoints.declared:
            raise ValueError("each endpoint must be a record of its own")
        return self

    @classmethod
    def create(cls, slice_id: str, spec: Slice, managed_by: str) -> Self:
        """The record of a new slice, to which nothing is allocated yet."""
        endpoints = EndpointRecords.declaring(spec.endpoints)
        return cls(
            id=slice_id, spec=spec.with_endpoints(endpoints.declared), managed_by=managed_by, endpoints=endpoints
        )

    def with_spec(self, spec: Slice) -> Self:
        """A copy that has `spec`. The endpoints that stay keep their allocations."""
        changes = self.endpoints.changes_to_have(spec.endpoints)
        return self.model_copy(update={"spec": spec}).with_endpoints(changes)

    def with_endpoints(self, changes: Mapping[str, EndpointRecord | None]) -> Self:
        """A copy in which these endpoints are set, or removed where the value is None."""
        endpoints = self.endpoints.with_changes(changes)
        return self.model_copy(update={"endpoints": endpoints, "spec": self.spec.with_endpoints(endpoints.declared)})

    @property
    def operators_part(self) -> OperatorsPart:
        """The part of the slice that operators wrote."""
        if self.said_by_operators:
            return self.said_by_operators
        endpoints = self.endpoints.effective_without_attached()
        return OperatorsPart(settings=self.spec.explicit_settings(), endpoints=endpoints)

    def as_edit_by_tenant(self, original: "SliceRecord") -> Self:
        """Marks the differences from `original` as the tenant's. What operators wrote is remembered."""
        return self.model_copy(update={"said_by_operators": original.operators_part})

    def as_edit_by_operator(self, original: "SliceRecord", restated: Collection[str] = ()) -> Self:
        """Marks the differences from `original` as the operators', and also the settings whose paths are in `restated`.

        Everything else keeps its author.
        """
        part = self.said_by_operators
        if part is None:
            return self
        settings = dict(part.settings)
        new_settings = self.spec.explicit_settings()
        for path in [*changed_keys(original.spec.explicit_settings(), new_settings), *restated]:
            settings.pop(path, None)
            if path in new_settings:
                settings[path] = new_settings[path]
        record = self.model_copy(update={"said_by_operators": part.model_copy(update={"settings": settings})})
        return record.with_endpoints_by_operators(changed_keys(original.spec.endpoints, self.spec.endpoints))

    def with_endpoints_by_operators(self, names: Collection[str]) -> Self:
        """Makes operators the authors of these endpoints as they are now, or of their absence."""
        part = self.said_by_operators
        if part is None or not names:
            return self
        endpoints = part.endpoints.copy()
        for name in names:
            endpoints.pop(name, None)
            if name in self.endpoints.declared:
                endpoints[name] = self.endpoints.effective[name]
        return self.model_copy(update={"said_by_operators": part.model_copy(update={"endpoints": endpoints})})

    @property
    def edit_revision(self) -> int:
        """The revision that last changed the slice, leaving aside the endpoints that nodes attach."""
        return self.edited_at or self.revision

    @property
    def settings_revision(self) -> int:
        """Like `edit_revision`, but it also leaves aside rekeys, and the tokens and keys of edge clients."""
        return self.settings_edited_at or self.edit_revision

    @property
    def members(self) -> set[str]:
        """Every node that the slice involves: those that the spec names, that have attached, or that OVN needs."""
        return {*self.spec.nodes, *self.endpoints.effective.nodes, *self.chassis}

    def __eq__(self, other: object) -> bool:
        """Stating a key with its built-in value differs from omitting it, because a stated key overrides `defaults`."""
        if not isinstance(other, SliceRecord) or self.revision != other.revision or self.endpoints != other.endpoints:
            return False
        if vars(self) != vars(other):
            return False
        return self.spec is other.spec or self.spec.declared_settings() == other.spec.declared_settings()


class OvnCondition(Record):
    """A problem with a slice's logical switch, which status shows as a warning."""

    code: str
    message: str


class LogicalPort(Record):
    """A guest's port on an OVN logical switch, and where the port is bound."""

    chassis: str | None = None
    node: str | None = None  # None if the port is unbound, or its chassis is not a node
    mac: str | None = None
    addresses: list[Address] = []


class SwitchRecord(Record):
    """A slice's logical switch as last seen in OVN.

    It is stored so that status can show it while OVN is unreachable, and on servers that do not connect to OVN.
    """

    name: str | None = None
    uuid: str | None = None
    found_as: str | None = None  # the value of the slice's `ovn.switch` that matched this switch
    ports: dict[str, LogicalPort] = {}
    routed_to: list[str] = []  # the names of the slices that OVN routers connect this one to
    findings: list[OvnCondition] = []  # the switch's conditions


class OvnRecord(Record):
    """The state of the OVN integration as a whole."""

    fence: GeneveFilter | None = None  # the Geneve filter, which keeps slices' frames out of OVN's clear tunnels
    fence_revision: int = 0  # the revision that last changed the Geneve filter
    problem: str = ""  # why the server cannot synchronise with OVN
    refused: list[str] = []  # for each marked switch that got no slice, the reason


class KubernetesCluster(Record):
    """The Kubernetes cluster that the fabric serves, as its operator last reported it."""

    id: str  # the UID of the namespace `kube-system`
    namespace_slices: dict[str, str] = {}  # each namespace's `pqslice.io/slice`, or "" if it has none


class QuarantineRecord(Record):
    """A freed VNI or address, or a revoked node key, that some nodes may still be using.

    The record stays until all of `nodes` have applied `revision`. Until then the VNI or address is not reused.
    """

    nodes: list[str]
    revision: int


class DeletedSlice(Record):
    """A deleted slice that some nodes may still be carrying. The record ends when all have applied the deletion."""

    name: str
    tenant: str | None = None
    nodes: list[str]  # those that are not known to have applied `revision`
    revision: int


class RevokedClient(Record):
    """An edge client that was revoked. `intent/removal_records.py` says how long the record stays."""

    slice_id: str
    name: str
    tenant: str | None = None  # the slice's, before the revocation
    ip: Interface
    gateway: str  # the node that admitted the client
    revision: int
    since: datetime
    is_out: bool = False  # the client gateway is known to have applied `revision`


class RevokedNode(Record):
    """Marks a declared node that has lost a working key. Its tunnels are down until another machine reports."""

    revision: int


class UsedPort(Record):
    """A port that has left a slice. A previous owner's guest may still be attached to it."""

    owners: list[str]  # "tenant NAME", or "slice NAME ID" for a slice without a tenant


class Token(Record):
    """An API token, a node's join token or an edge client's enrolment token. Only its digest is stored."""

    digest: str
    name: str
    role: Role | Literal["join", "client"]
    tenant: str | None = None
    created: datetime
    expires: datetime | None = None
    spent_by: str | None = None  # for a used join token, the fingerprint of the key that it enrolled
    replaces: str | None = None  # for a join token, the fingerprint of the enrolled key that it may replace
    is_suspended: bool = False  # the token comes from an older store, and may have been revoked since


class Session(Record):
    """A dashboard session, which a browser uses in place of an API token, or the one-time code that starts one."""

    digest: str
    token: str  # the ID of the API token whose rights the session has
    created: datetime
    code_expires: datetime | None = None  # set only for a one-time code, which can only be exchanged for a session


class AuditValue(Record):
    """One value before and after a change. A side is missing if the value did not exist."""

    kind: str = Field(description="The kind of object, such as `slice` or `token`")
    name: str
    field: str = Field("", description="A path like `security.kem`. Empty for the whole object")
    before: Any = None
    after: Any = None


class AuditChain(Record):
    """The two ends of one hash chain of audit entries: the operators', or one tenant's."""

    last_id: str = ""
    last_hash: str = ""
    dropped: int = Field(0, description="How many of the chain's oldest entries the store no longer has")
    dropped_hash: str = Field("", description="The hash of the newest of those")
    dropped_until: datetime | None = Field(None, description="The time of the newest of those")


class AuditEntry(Record):
    """One change in the audit trail: who did what, and when."""

    time: datetime
    actor: str
    action: str
    target: str
    revision: int
    tenant: str | None = None
    address: str | None = Field(None, description="The IP address that the request came from")
    tls_group: str | None = Field(None, description="The caller's TLS key exchange, or `none` if it used no TLS")
    changes: list[str] = []
    values: list[AuditValue] = []
    part: str | None = Field(None, description="Like `2/3`, if the change was too large for one entry")
    previous: str = Field("", description="The hash of the entry before this one that has the same `tenant`")
    hash: str = ""
