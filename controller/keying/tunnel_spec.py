"""What identifies a tunnel, and how the tunnel is to be keyed. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from pqslice.controller.model.topology import Security
from pqslice.controller.protocol.intent import ClientIntent, SliceIntent, client_id
from pqslice.controller.runtime.state_directory import PersistentState
from pqslice.dpu.backend import Encapsulation, TunnelConfig, TunnelRoute
from pqslice.pqc.kex.messages import Proposal
from pqslice.pqc.kex.tunnel_state import KeyingPolicy

# A tunnel's send flow may time out before its keys expire, by the smaller of these two amounts.
MAX_SECONDS_EARLY = 60
MAX_SHARE_EARLY = 0.01  # of the slice's `expire` setting

# Sorts after every node's name. The lower name is the initiator, so the client gateway starts every exchange.
_CLIENT_PREFIX = "~"


class TunnelId(NamedTuple):
    """Identifies a tunnel on one node. A node has one tunnel for each slice and peer."""

    slice: str  # the slice's id, not its name
    peer: str  # a node's name, or the result of `client_peer_name`

    @classmethod
    def to_client(cls, slice_id: str, name: str) -> Self:
        """The tunnel from a slice's client gateway to the edge client that has this name."""
        return cls(slice_id, client_peer_name(client_id(slice_id, name)))

    @property
    def client_name(self) -> str:
        """The edge client's name in its slice. This is only for a tunnel to an edge client."""
        return self.peer.removeprefix(client_peer_name(client_id(self.slice, "")))

    @property
    def is_to_client(self) -> bool:
        """Whether the peer is an edge client rather than a node."""
        return self.peer.startswith(_CLIENT_PREFIX)


class DesiredTunnel(NamedTuple):
    """A tunnel that should exist: its configuration in the backend, and its rules for keys."""

    config: TunnelConfig
    policy: KeyingPolicy
    expire: int  # the tunnel stops sending when its keys are this many seconds old
    slice_name: str
    engine_queue: int = 0  # 0 is the default queue; the others are for slices with guaranteed bandwidth

    @property
    def rekeys_often(self) -> bool:
        """Whether rekeys come so close together that most of them leave the send flow's timeout as it is."""
        return self.policy.rekey_interval < expiry_slack(self.expire)


class OutboundKey(NamedTuple):
    """Which outbound SA a tunnel uses, and since when. It holds no key material."""

    spi: int
    since: float  # on the monotonic clock


class EnrolledClient(NamedTuple):
    """An edge client of a slice, with the id of its tunnel on the client gateway."""

    name: str
    tunnel_id: TunnelId
    intent: ClientIntent


def client_peer_name(name_in_certificate: str) -> str:
    """Returns the name that an edge client has as a peer in the key exchange."""
    return f"{_CLIENT_PREFIX}{name_in_certificate}"


def clients_of(slice_intent: SliceIntent | None) -> Mapping[str, ClientIntent]:
    """A slice's edge clients, by name. There are none unless this node is the slice's client gateway."""
    return slice_intent.edge.clients if slice_intent and slice_intent.edge else {}


def enrolled_clients(slice_id: str, slice_intent: SliceIntent) -> list[EnrolledClient]:
    """Lists a slice's edge clients with their tunnels."""
    clients = clients_of(slice_intent)
    return [EnrolledClient(name, TunnelId.to_client(slice_id, name), client) for name, client in clients.items()]


def client_route(client: ClientIntent, state: PersistentState) -> TunnelRoute:
    """Returns the outer addresses of the tunnel from this client gateway to an edge client.

    The tunnel takes no address from the node's pool. A fixed address belongs to one client, which is enough to tell
    the tunnels apart. A roaming client has no known address, so the node's own stands in for it.
    """
    assert state.node, "the node's settings are saved before the reconciler starts"
    own_address = state.node.address
    if client.address is None:
        return TunnelRoute(local=own_address, remote=own_address, encapsulation="roaming")
    encapsulation: Encapsulation = "raw" if state.backend == "kernel" else "udp"
    return TunnelRoute(local=own_address, remote=client.address, encapsulation=encapsulation)


def keying_policy(security: Security, vni: int, route: TunnelRoute, demand: int = 0) -> KeyingPolicy:
    """Returns what a tunnel's two ends must agree on, and when they rekey.

    Both ends pass `route` as the initiator sees it. `demand` grows each time an operator asks for a rekey.
    """
    proposal = Proposal(
        kem=security.kem,
        ecdh=security.ecdh,
        vni=vni,
        initiator_address=str(route.local),
        responder_address=str(route.remote),
        encapsulation=route.encapsulation,
        psk_file=security.psk_file,
    )
    return KeyingPolicy(proposal, rekey_interval=security.rekey, rekey_bytes=security.rekey_bytes, demand=demand)


def key_for_flow_timeout(previous: OutboundKey | None, latest: OutboundKey, expire: int) -> OutboundKey:
    """Returns the key from whose installation the timeout of a tunnel's send flow counts.

    Replacing a flow costs more than a key exchange does. So if the latest key came soon after the previous one, the
    flow keeps the previous key's timeout.
    """
    if previous and 0 <= latest.since - previous.since < expiry_slack(expire):
        return previous
    return latest


def expiry_slack(expire: int) -> float:
    """Returns by how many seconds a send flow may time out before its keys expire."""
    return min(MAX_SECONDS_EARLY, MAX_SHARE_EARLY * expire)
