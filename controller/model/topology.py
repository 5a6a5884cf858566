"""The keys of a topology file, with their types and defaults. Each class is one section, and each field is one key.

A new key also changes the store's format, and may need a bound for tenants. "Adding a topology key" in CONTRIBUTING.md
lists all the steps.

The defaults for key exchange and rekey timing are in `Security`. Do not reorder fields, because some digests are made
from a section's JSON. Docstrings and descriptions appear in the JSON schema and in the OpenAPI document.

A value that equals its default is neither stored nor sent to nodes. So changing a default changes what stored slices
mean, which is a change of the store's format, and during an upgrade nodes of the old release keep the old default.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, field_serializer, field_validator, model_validator

from pqslice.controller.model.endpoint_table import READ_AS_TABLE, WRITE_AS_DICT, EndpointTable
from pqslice.controller.model.gateways import Gateway
from pqslice.controller.model.section import ByName, Json, ListOf, Section, flatten
from pqslice.controller.model.values import (
    ALL_NODES,
    IFACE_ID_PREFIX,
    Address,
    AddressByFamily,
    Addresses,
    AutoAddresses,
    ChassisName,
    Duration,
    EndpointAddresses,
    EndpointPort,
    FileName,
    FilePath,
    Flag,
    FreeText,
    Host,
    Interface,
    Mac,
    Name,
    Network,
    NodeSelection,
    OvsdbRemotes,
    Pool,
    PortName,
    PortNumber,
    Rate,
    Size,
    SliceDifferentiator,
    Sources,
    Subnets,
    SwitchName,
    choice,
    choices,
    number,
    parse_flag,
)
from pqslice.pqc.primitives.suite import Additional, Ecdh, Kem, Signature

MAX_SLICES = 16384
MAX_TUNNELS_PER_NODE = 16000  # a little less than a node has tags
IPV6_MIN_MTU = 1280
AUTO_PORT = "auto"  # as an endpoint's `port`, this lets the server pick a free virtual function
CNSA2_SECURITY = {"kem": "ML-KEM-1024", "ecdh": "P-384"}  # what `profile: cnsa2` requires of each slice

_MINUTE = 60
_HOUR = 60 * _MINUTE
_GIGABYTE = 10**9
_TERABYTE = 10**12

Mode = Literal["auto", "dpu", "nic", "host"]
BackendChoice = Literal["auto", "kernel", "engine"]
OffloadChoice = Literal["auto", "packet", "crypto", "none", "steer"]
Connectivity = Literal["mesh", "hub", "none"]
EndpointType = Literal["netdev", "internal"]
Profile = Literal["default", "cnsa2"]
KemChoice = Annotated[Kem, choice(Kem, kyber512="ML-KEM-512", kyber768="ML-KEM-768", kyber1024="ML-KEM-1024")]
EcdhChoice = Annotated[Ecdh, choice(Ecdh, secp384r1="P-384")]


class Node(Section):
    """A DPU or a Linux host that runs Open vSwitch and the pqslice controller."""

    address: Address = Field(description="The node's address on the underlay")
    control_address: Address | None = Field(
        None, description="The address for the channels to other nodes. Default: `address`"
    )
    uplink: PortName | None = Field(
        None, description="The interface toward the underlay. Default: the interface that has `address`"
    )
    tunnel_pool: Network | None = Field(
        None, description="A prefix that the underlay routes to this node. Each slice gets an outer address from it"
    )
    mode: Annotated[Mode, choice(Mode)] = Field(
        "auto", description="Where the node finds the virtual function that a port name such as pf0vf0 means"
    )
    backend: Annotated[BackendChoice, choice(BackendChoice)] = Field(
        "auto", description="What encrypts: the kernel's IPsec, or pqslice's userspace engine"
    )
    offload: Annotated[OffloadChoice, choice(OffloadChoice)] = Field(
        "auto", description="How much the NIC does. With `steer`, the node holds no keys and its guests encrypt"
    )
    underlay_filtered: Flag = Field(False, description="Whether the underlay drops packets to this node's VXLAN port")
    chassis: ChassisName | None = Field(None, description="The node's chassis name in OVN. Default: detected from OVN")

    def resolved(self) -> Self:
        """A copy with the default for `control_address` filled in."""
        return self.model_copy(update={"control_address": self.control_address or self.address})

    def has_address(self, address: Address) -> bool:
        """Whether the address is one of the node's own, or is in its tunnel pool."""
        if address in (self.address, self.control_address):
            return True
        return self.tunnel_pool is not None and address in self.tunnel_pool


class Link(Section):
    """A physical link of the underlay."""

    between: Annotated[ListOf[Name], Field(min_length=2, max_length=2)] = Field(
        description="The two ends, each a node or a switch"
    )
    capacity: Rate | None = Field(None, description="Bit/s in each direction. Default: unlimited")
    mtu: Annotated[int, number(576, 65535)] = Field(1500, description="The link's MTU")


class Ports(Section):
    """The TCP and UDP ports that the nodes use."""

    channel: PortNumber = Field(7472, description="The TCP port on which two nodes exchange keys")
    esp: PortNumber = Field(14500, description="The UDP port for ESP in UDP")
    vxlan: PortNumber = Field(14789, description="The UDP port of the VXLAN packets inside ESP")
    clients: PortNumber = Field(7475, description="The TCP and UDP port for edge clients")


class Limits(Section):
    """The most that a tenant may ask for with its own token."""

    slices: Annotated[int, number(0, MAX_SLICES)] = Field(50, description="The number of the tenant's slices")
    endpoints: Annotated[int, number(0, 100_000)] = Field(
        500, description="The number of endpoints and edge clients in all of the tenant's slices"
    )
    guaranteed: Rate | None = Field(
        None, description="The sum of the slices' `bandwidth.guaranteed`. Default: a quarter of each link's capacity"
    )
    max: Rate | None = Field(None, description="Each slice's `bandwidth.max`. Default: the value in `defaults`")
    dscp: Annotated[int, number(0, 63)] | None = Field(
        None, description="Each slice's `dscp`. Default: the value in `defaults`"
    )
    writes_per_minute: Annotated[int, number(1, 100_000)] = Field(
        300, description="Writes and dry runs, counted on each server. Deletions are not counted"
    )
    rekeys_per_minute: Annotated[int, number(1, 100_000)] = Field(
        10, description="Requests to rekey a slice, counted on each server"
    )


class Minimum(Section):
    """The least that a tenant may ask for in a slice's `security` with its own token."""

    kem: KemChoice | None = Field(
        None, description="The weakest KEM. Default: the value in `defaults` if there is one, otherwise ML-KEM-768"
    )
    ecdh: EcdhChoice | None = Field(None, description="The weakest ECDH group. Default: the value in `defaults`")
    rekey: Duration = Field(_MINUTE, description="The shortest time between rekeys")
    rekey_bytes: Size = Field(100 * _GIGABYTE, description="The fewest bytes between rekeys")
    psk_file: FileName | None = Field(None, description="The pre-shared key file that the tenant's slices must use")


class Tenant(Section):
    """An owner of slices, which can manage them with its own token."""

    ports: ByName[ListOf[EndpointPort]] = Field({}, description="For each node, the ports that the tenant may use")
    limits: Limits = Field(default_factory=Limits)
    minimum: Minimum = Field(default_factory=Minimum)


class Snssai(Section):
    """A 5G slice identifier (S-NSSAI). pqslice uses it only as a label."""

    sst: Annotated[int, number(0, 255)] = Field(description="The slice/service type")
    sd: SliceDifferentiator | None = Field(None, description="The slice differentiator, as six hex digits")


class Bandwidth(Section):
    """What each node may send for a slice, in bit/s."""

    guaranteed: Rate | None = Field(None, description="The rate that each node can count on, headers included")
    max: Rate | None = Field(None, description="The most that the slice's endpoints on one node may send together")


class Security(Section):
    """A slice's key exchange algorithms and rekey timing."""

    kem: KemChoice = Field("ML-KEM-1024", description="The post-quantum half of the key exchange")
    ecdh: EcdhChoice = Field("X25519", description="The classical half of the key exchange")
    rekey: Duration = Field(_HOUR, description="How often each tunnel gets new keys")
    rekey_bytes: Size = Field(
        64 * _TERABYTE, description="A tunnel also gets new keys after this many bytes in either direction"
    )
    expire: Duration = Field(
        24 * _HOUR, description="A tunnel stops if no rekey has succeeded for this long. At least twice `rekey`"
    )
    psk_file: FileName | None = Field(
        None, description="The name of a file, on each of the slice's nodes, that holds a pre-shared key"
    )


class Identities(Section):
    """The signature algorithms that nodes and edge clients may enrol with."""

    signatures: Annotated[tuple[Signature, ...], choices(Signature)] = Field(
        ("ML-DSA-87",), description="The algorithms allowed for the certificate's key"
    )
    additional: Annotated[tuple[Additional, ...], choices(Additional)] | None = Field(
        None, description="The algorithms allowed for an additional key. Default: any"
    )


class MoveTo(Section):
    """The place that an endpoint is about to move to, as in a live migration."""

    node: Name = Field(description="The endpoint's next node")
    port: EndpointPort | None = Field(None, description="The endpoint's port on that node. Default: the same `port`")


class Endpoint(Section):
    """One port of one node in a slice."""

    node: Name = Field(description="The node that has the port")
    port: EndpointPort = Field(
        description="An interface's name, pf0vfN for a virtual function, `auto` for any free one, "
        "or iface-id:VALUE for the OVS port that has this `external_ids:iface-id`"
    )
    type: Annotated[EndpointType, choice(EndpointType)] = Field(
        "netdev", description="`internal` creates the port as an interface of the node itself"
    )
    vlan: Annotated[int, number(1, 4094)] | None = Field(
        None, description="Take only the frames with this VLAN tag, so that one port can serve several slices"
    )
    ip: EndpointAddresses | None = Field(
        None,
        description="The address or addresses that the endpoint may send from. "
        "`auto` takes one from each of the slice's subnets, and also a MAC address unless `mac` is given",
    )
    mac: Mac | None = Field(None, description="The MAC address that the endpoint may send from")
    allow: Sources | None = Field(None, description="More prefixes and MAC addresses that the endpoint may send from")
    port_security: Flag = Field(True, description="`false` turns the checks of source addresses off")
    move_to: MoveTo | None = Field(None, description="Prepares the endpoint on its next node too, until it has moved")

    @property
    def has_auto_ip(self) -> bool:
        """Whether `ip` is `auto`. That value is an empty tuple, so a loop over `ip` finds no address."""
        return isinstance(self.ip, AutoAddresses)

    @property
    def iface_id(self) -> str | None:
        """The VALUE of `port: iface-id:VALUE`, or None for any other port."""
        return self.port.removeprefix(IFACE_ID_PREFIX) if self.port.startswith(IFACE_ID_PREFIX) else None

    @property
    def is_moving(self) -> bool:
        return self.move_to is not None

    @property
    def locations(self) -> list[Self]:
        """The endpoint itself and, while it moves, a copy with its next node and port. Both keep `move_to`."""
        if not self.move_to:
            return [self]
        return [self, self.model_copy(update={"node": self.move_to.node, "port": self.move_to.port or self.port})]


if TYPE_CHECKING:
    Endpoints = EndpointTable[Endpoint]
else:
    Endpoints = Annotated[ByName[Endpoint], READ_AS_TABLE, WRITE_AS_DICT]


class Client(Section):
    """An edge client: a machine that joins one slice without being a node."""

    ip: Interface | None = Field(None, description="The client's address in the slice. Default: one from the pool")
    address: Address | None = Field(
        None, description="The client's fixed address on the underlay. Without one, the client may roam"
    )
    node: Name | None = Field(None, description="For a guest, the steering node that it is behind")
    port: PortName | None = Field(None, description="For a guest, its port on the steering node")
    mac: Mac | None = Field(None, description="For a guest, its MAC address on the underlay")


class Clients(Section):
    """A slice's edge clients, and how they connect."""

    gateway: Name = Field(description="The client gateway, which is the node that the clients connect to")
    public_address: Host | None = Field(
        None, description="The address or host name that roaming clients connect to. Default: the client gateway's"
    )
    pool: Pool | None = Field(None, description="A range of the slice's addresses, for clients without an `ip`")
    subnet: Network | None = Field(
        None,
        description="The prefix that a client routes into the slice. Default: the endpoint subnet that has its address",
    )
    members: ByName[Client] = Field({}, description="The clients that are declared by name")


class Defaults(Section):
    """The settings that a slice can set itself or inherit from the topology's `defaults`."""

    tenant: Name | None = Field(None, description="The tenant that the slice belongs to")
    description: FreeText | None = Field(None, description="Free text")
    snssai: Snssai | None = None
    connectivity: Annotated[Connectivity, choice(Connectivity)] = Field(
        "mesh", description="Which nodes have tunnels: all pairs (`mesh`), each node and the hub (`hub`), or `none`"
    )
    hub: Name | None = Field(None, description="The hub node, for `connectivity: hub`")
    bandwidth: Bandwidth | None = None
    dscp: Annotated[int, number(0, 63)] = Field(0, description="The DSCP of the outer IP header")
    mtu: Annotated[int, number(576, 65000)] | None = Field(
        None, description="The MTU inside the slice. Default: the largest that fits when the slice is created"
    )
    security: Security = Field(default_factory=functools.cache(Security))

    def explicit_settings(self) -> Json:
        """The settings that were given explicitly, by paths like `security.kem`. A slice inherits the others."""
        given = self.model_dump(mode="json", exclude_unset=True, include=set(Defaults.model_fields))
        return dict(flatten(given))

    def all_settings(self) -> Json:
        """Every setting that has a value, explicit or not, by paths like `security.kem`."""
        values = self.model_dump(mode="json", include=set(Defaults.model_fields))
        return dict(flatten(values))


class SliceOvn(Section):
    """Makes a slice carry the traffic of an OVN logical switch."""

    switch: SwitchName = Field(description="The logical switch's name or UUID")


class Dhcp(Section):
    """What DHCP and router advertisements tell a slice's guests, besides their addresses and the MTU."""

    router: AddressByFamily = Field(
        (), description="The default router: an address in `subnet`, or one for each family"
    )
    dns: Addresses = Field((), description="The DNS servers")


class Attach(Section):
    """Lets nodes add endpoints of their own to a slice, as the CNI plugin does for each container."""

    nodes: NodeSelection = Field(description="The nodes that may attach their own ports: `all`, or a list of names")
    namespaces: ListOf[Name] | None = Field(
        None, description="The Kubernetes namespaces whose pods may join, besides the one that the slice belongs to"
    )

    @property
    def named_nodes(self) -> tuple[str, ...]:
        return () if self.nodes == ALL_NODES else self.nodes

    def allows(self, node: str) -> bool:
        return self.nodes == ALL_NODES or node in self.nodes


Shape = tuple[str | None, ...]


class Slice(Defaults):
    """One tenant's encrypted layer-2 network."""

    ovn: SliceOvn | None = None
    endpoints: Endpoints = Field(description="The ports in the slice, by name")
    clients: Clients | None = None
    gateways: ByName[Gateway] | None = Field(None, description="The IKEv2 gateways to third parties, by name")
    subnet: Subnets | None = Field(None, description="The slice's addresses: a prefix, or one for each family")
    dhcp: Dhcp | None = Field(
        None, description="`true`, or a mapping of options, makes each node answer DHCP for its own endpoints"
    )
    attach: Attach | None = None

    @field_validator("dhcp", mode="before", json_schema_input_type=Dhcp | bool | None)
    @classmethod
    def _read_dhcp_flag(cls, value: object) -> object:
        if isinstance(value, str | bool):
            return Dhcp() if parse_flag(str(value)) else None
        return value

    @field_serializer("dhcp", mode="wrap")
    def _write_dhcp_flag(self, dhcp: Dhcp | None, write_section: SerializerFunctionWrapHandler) -> Json | bool:
        has_options = dhcp and (dhcp.router or dhcp.dns)
        return dict(write_section(dhcp)) if has_options else dhcp is not None

    @model_validator(mode="before")
    @classmethod
    def _make_endpoints_optional_with_ovn_or_attach(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("endpoints") is not None:
            return data
        gets_ports_elsewhere = data.get("ovn") is not None or data.get("attach") is not None
        return data | {"endpoints": {}} if gets_ports_elsewhere else data

    def resolved(self, defaults: Defaults) -> Self:
        """The slice with the values from `defaults` for the keys that it does not set itself."""
        if not defaults.model_fields_set:
            return self
        inherited = {key: getattr(defaults, key) for key in defaults.model_fields_set - self.model_fields_set}
        # These two sections are inherited key by key.
        for section in {"bandwidth", "security"} & defaults.model_fields_set & self.model_fields_set:
            own_section = getattr(self, section)
            own_values = {key: getattr(own_section, key) for key in own_section.model_fields_set}
            inherited[section] = getattr(defaults, section).model_copy(update=own_values)
        if inherited.get("connectivity", self.connectivity) != "hub":
            inherited.pop("hub", None)
        return self.model_copy(update=inherited) if inherited else self

    def with_endpoints(self, endpoints: Mapping[str, Endpoint]) -> Self:
        """The slice with these endpoints in place of its own."""
        if endpoints is self.endpoints:
            return self
        table = endpoints if isinstance(endpoints, EndpointTable) else EndpointTable(endpoints)
        return self.model_copy(update={"endpoints": table})

    def declared_settings(self) -> Json:
        """Like `declared`, but without the endpoints."""
        return self.model_dump(mode="json", exclude_unset=True, exclude={"endpoints"})

    def has_same_settings(self, other: "Slice") -> bool:
        """Whether both slices have the same values for everything but their endpoints."""
        return vars(self) | {"endpoints": None} == vars(other) | {"endpoints": None}

    @property
    def members(self) -> list[str]:
        """The nodes that hold the slice's keys, sorted: those with an endpoint or a gateway of either kind."""
        if not self.gateways and not self.clients:
            return list(self.endpoints.nodes)
        nodes = set(self.endpoints.nodes)
        if self.gateways:
            nodes.update(gateway.node for gateway in self.gateways.values())
        if self.clients:
            nodes.add(self.clients.gateway)
        return sorted(nodes)

    @property
    def shape(self) -> Shape:
        """Slices of equal shape have their tunnels between the same nodes."""
        return (self.connectivity, self.hub, *self.members)

    @property
    def guests(self) -> dict[str, Client]:
        """The edge clients that are behind a steering node, by name."""
        if not self.clients:
            return {}
        return {name: client for name, client in self.clients.members.items() if client.node}

    @property
    def nodes(self) -> set[str]:
        """The slice's members, and the steering nodes of its guests."""
        nodes = set(self.members)
        if self.clients:
            nodes.update(guest.node for guest in self.guests.values() if guest.node)
        return nodes

    @property
    def guaranteed(self) -> int:
        """The guaranteed bandwidth in bit/s, or 0 if there is none."""
        if self.bandwidth is None:
            return 0
        return self.bandwidth.guaranteed or 0

    def peers(self, node: str, members: list[str]) -> list[str]:
        """The nodes that `node` has a tunnel to. The caller passes `self.members`, to compute that only once."""
        if self.connectivity == "mesh" or node == self.hub:
            return [member for member in members if member != node]
        return [self.hub] if self.hub in members else []

    def tunnels(self) -> Iterator[tuple[str, str]]:
        """Yields each tunnel once, as its two nodes in sorted order."""
        members = self.members
        for node in members:
            for peer in self.peers(node, members):
                if node < peer:
                    yield node, peer


class OvnTls(Section):
    """The files with which the servers connect to OVN's databases over TLS. Each server needs them."""

    certificate: FilePath = Field(description="The server's client certificate")
    key: FilePath = Field(description="The private key of that certificate")
    ca: FilePath = Field(description="The CA certificate that verifies the databases")


class Ovn(Section):
    """How the servers reach OVN's databases."""

    northbound: OvsdbRemotes = Field(description="The addresses of the northbound database")
    southbound: OvsdbRemotes = Field(description="The addresses of the southbound database")
    tls: OvnTls | None = None


class Fabric(Section):
    """The settings that all slices share. Each of these keys is owned by one topology file."""

    profile: Annotated[Profile, choice(Profile, **{"cnsa2.0": "cnsa2"})] = Field(
        "default", description="`cnsa2` allows only ML-KEM-1024, P-384 and ML-DSA-87"
    )
    identities: Identities = Field(default_factory=Identities)
    defaults: Defaults = Field(default_factory=Defaults)
    ports: Ports = Field(default_factory=Ports)
    switches: ListOf[Name] = Field([], description="The names of the underlay's switches")
    links: ListOf[Link] = Field([], description="The underlay's links. Without any, its capacity counts as unlimited")
    ovn: Ovn | None = None

    @model_validator(mode="after")
    def _default_to_the_profiles_ecdh_group(self) -> Self:
        security = self.defaults.security
        if self.profile != "cnsa2" or "ecdh" in security.model_fields_set:
            return self
        security = security.model_copy(update={"ecdh": CNSA2_SECURITY["ecdh"]})
        defaults = self.defaults.model_copy(update={"security": security})
        return self.model_copy(update={"defaults": defaults})


class Topology(Fabric):
    """A whole topology file."""

    version: Annotated[int, number(1, 1)] = Field(1, description="The version of the file format")
    name: Name = Field(description="The server records `file:NAME` as the owner of everything that the file creates")
    nodes: ByName[Node] = Field({}, description="The nodes, by name")
    tenants: ByName[Tenant] = Field({}, description="The tenants, by name")
    slices: ByName[Slice] = Field({}, description="The slices, by name")

    def resolved(self) -> Self:
        """A copy in which every node and slice has its defaults filled in."""
        nodes = {name: node.resolved() for name, node in self.nodes.items()}
        slices = {name: declared.resolved(self.defaults) for name, declared in self.slices.items()}
        return self.model_copy(update={"nodes": nodes, "slices": slices})


# A new top-level key must be listed here, or it is left out of every topology that pqslice prints.
_READING_ORDER = (
    "version",
    "name",
    "profile",
    "identities",
    "defaults",
    "ports",
    "ovn",
    "nodes",
    "switches",
    "links",
    "tenants",
    "slices",
)


def in_reading_order(topology: Json) -> Json:
    """The topology with its top-level keys in the order in which a person would write them."""
    return {key: topology[key] for key in _READING_ORDER if key in topology}


def json_schema() -> Json:
    """The JSON Schema of a topology file, which `pqslice schema` prints."""
    schema = Topology.model_json_schema()
    # A slice needs one of these keys. A validator enforces that, so pydantic's schema does not show it.
    slice_schema = schema["$defs"]["Slice"]
    del slice_schema["required"]
    slice_schema["anyOf"] = [{"required": [key]} for key in ("endpoints", "ovn", "attach")]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
