"""The intent: the desired state of one node, which a server sends to that node."""

import hashlib
from typing import Literal, Self

from pydantic import Field

from pqslice.common.codec import Envelope
from pqslice.controller.model.gateways import Gateway
from pqslice.controller.model.topology import Bandwidth, Dhcp, Endpoint, Node, Ports, Security
from pqslice.controller.model.values import (
    Address,
    Interface,
    Interfaces,
    Mac,
    Name,
    Network,
    Networks,
    PortName,
    Sources,
)
from pqslice.controller.protocol.attachments import Attachment
from pqslice.controller.protocol.base import SERVER_PROTOCOL, Position, Record, Word
from pqslice.dpu.backend import Encapsulation
from pqslice.ovs.ovn.geneve_filter import GeneveFilter

_VLAN_TAGS = 4094  # the usable tags are 1 to 4094


class Peer(Record):
    """Another node, to which the receiving node has at least one tunnel."""

    address: Address  # on the underlay
    control_address: Address  # for the channel
    pool: Network | None  # the peer's `tunnel_pool`
    fingerprint: str  # of the key that the peer must authenticate with
    encapsulation: Encapsulation  # bare ESP if both nodes encrypt in the kernel, otherwise ESP in UDP
    is_engine: bool = False  # the peer's backend is the engine


class RemoteEndpoint(Record):
    """The source addresses that another node lets one of its endpoints use."""

    mac: Mac | None = None
    ip: Interfaces = ()
    allow: Sources = ()  # shared or routed addresses, which may also be another endpoint's `ip` or `mac`
    is_moving: bool = False  # the endpoint is prepared on two nodes, and may be on either

    @classmethod
    def of(cls, endpoint: Endpoint) -> "RemoteEndpoint":
        """What other nodes are told of an endpoint. It is empty if the endpoint may use any address."""
        if not endpoint.port_security:
            return cls()
        return cls.model_construct(
            mac=endpoint.mac, ip=tuple(endpoint.ip or ()), allow=endpoint.allow or (), is_moving=endpoint.is_moving
        )


class RemoteEnd(Record):
    """The peer's end of one of a slice's tunnels."""

    address: Address  # the tunnel's outer address on the peer
    endpoints: dict[Name, RemoteEndpoint] = Field(default_factory=dict)  # the slice's endpoints on the peer


class Localnet(Record):
    """The OVN localnet port that connects a logical switch to its slice.

    For this port, ovn-controller adds a patch port to pqslice's bridge.
    """

    name: Word
    tag: int  # the VLAN tag of the frames on the patch port

    @classmethod
    def of(cls, slice_id: str, vni: int) -> Self:
        """A slice's localnet port. Two slices may get the same tag, because each has its own patch port."""
        return cls(name=f"pqslice-{slice_id[:16]}", tag=(vni - 1) % _VLAN_TAGS + 1)


class ClientIntent(Record):
    """An edge client that has enrolled, and that the client gateway should admit."""

    ip: Interface  # in the slice
    fingerprint: str  # of the key that the client must authenticate with
    address: Address | None = None  # on the underlay, or None for a roaming client

    @property
    def mac(self) -> str:
        return client_mac(self.ip.ip)


class ClientRoute(Record):
    """A route that an edge client needs, to a subnet behind the remote peer of an IKEv2 gateway."""

    subnet: Network
    via: Address  # the IKEv2 gateway's address in the slice


class ClientGatewayIntent(Record):
    """What a node must know to be a slice's client gateway."""

    public_address: str  # the address or host name that roaming clients connect to
    clients: dict[Name, ClientIntent] = {}
    routes: list[ClientRoute] = []  # passed on to each client


def client_mac(ip: object) -> str:
    """The MAC address of the edge client that has this address in its slice.

    It depends only on the address, so the slice's ARP caches stay right when the address passes to another client.
    """
    digest = hashlib.sha256(str(ip).encode()).digest()
    return (b"\x0e" + digest[:5]).hex(":")  # 0e starts a locally administered unicast address


def client_id(slice_id: str, name: str) -> str:
    """The name in an edge client's certificate.

    It includes the slice's id, so the certificate is not valid for a later slice that has the same name.
    """
    return f"{slice_id}.{name}"


class SteeredClient(Record):
    """An edge client behind a port of the receiving node, which is a steering node."""

    slice: Word  # the slice's id
    name: Name
    port: PortName  # on the steering node
    mac: Mac  # the guest's MAC address on the underlay
    address: Address  # the guest's address on the underlay
    gateway: Address  # the client gateway's end of the guest's tunnel
    gateway_control: Address  # the client gateway's address for the guest's channel


class SliceIntent(Record):
    """The part of one slice that concerns the receiving node."""

    name: Name
    vni: int  # the slice's VXLAN network identifier
    mtu: int  # inside the slice
    dscp: int  # for the outer IP header
    bandwidth: Bandwidth
    security: Security  # the slice's algorithms and key lifetimes
    rekey_demand: int  # the revision of the latest `pqslice slice rekey`; the node replaces keys from before it
    address: Address  # the outer address of the slice's tunnels on this node
    endpoints: dict[Name, Endpoint]  # those on this node, with the ports and addresses that they were given
    tunnels: dict[Name, RemoteEnd]  # by the peer's name
    localnet: Localnet | None = None  # if the slice carries an OVN logical switch
    # The IKEv2 gateways on this node. Each also has an endpoint that is named like its port.
    gateways: dict[Name, Gateway] = Field(default_factory=dict)
    edge: ClientGatewayIntent | None = None  # if this node is the slice's client gateway
    subnets: Networks = ()  # at most one for each family
    dhcp: Dhcp | None = None  # if the node answers DHCP for its endpoints
    # The containers behind those of `endpoints` that this node has attached.
    attached: dict[Name, Attachment] = Field(default_factory=dict)


class Intent(Envelope):
    """Server to node: all that the node needs, and nothing about slices that it is not in.

    It is sent once on a connection. After that, an `IntentDelta` follows each change that concerns the node.

    A node follows the intent with the highest generation, and within that generation the highest revision.
    """

    protocol: int = SERVER_PROTOCOL
    type: Literal["intent"] = "intent"
    generation: int = 0  # raised when the store is recovered, so that nodes follow even if the revision went back
    revision: int = 0  # raised by each change to the store
    run: Word = ""  # the id of the server run (one start of a server) that made this revision
    node: Node | None = None  # the node's own entry in the topology; None until it has one, and after its removal
    ports: Ports = Field(default_factory=Ports)  # the fabric's TCP and UDP ports
    servers: list[str] = []  # the addresses of all servers
    roots: list[str] = []  # the old and the new root certificate in PEM, only while the CA is being replaced
    fence: GeneveFilter | None = None  # the Geneve filter, which all nodes get while any slice has a logical switch
    uplink_capacity: int | None = None  # the sum of the node's links in bit/s, if each of them declares a capacity
    peers: dict[Name, Peer] = {}  # by name
    guests: list[SteeredClient] = []  # only for a steering node, which gets no slices
    slices: dict[Word, SliceIntent] = {}  # by slice id

    @property
    def position(self) -> Position:
        return Position(generation=self.generation, revision=self.revision, run=self.run)
