"""The interface between the controller and a backend, which is the component that encrypts with ESP.

A backend keeps forwarding while the controller is not running. `Backend.read` must therefore report everything that an
earlier controller process has left in it.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from pqslice.common.errors import PqsliceError
from pqslice.common.secret import Secret

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
# `raw` is ESP directly in IP, and `udp` is ESP in UDP. `roaming` is ESP in UDP too, but is sent to the address and port
# that the peer's latest packet came from.
Encapsulation = Literal["udp", "raw", "roaming"]
# With `crypto` the NIC only encrypts and decrypts. With `packet` it does all of ESP, and applies the policies too.
Offload = Literal["none", "crypto", "packet"]

# A tag identifies a tunnel on one node. Tags come in blocks, each with as many as one of the engine's trunks has VLANs.
TAGS_PER_BLOCK = 4094
TAGS = range(1, 4 * TAGS_PER_BLOCK + 1)

# The engine has no other cipher. The kernel backend reads each SA's cipher back, and does not count an SA with another.
CIPHER = "AES-256-GCM"

_FIRST_PACKET_MARK = 0x7000_0000


def packet_mark(tag: int) -> int:
    """The packet mark that selects a tunnel's IPsec policy on a node whose slices share one address.

    The mark avoids the bits that kube-proxy and OVS's own IPsec support use.
    """
    return _FIRST_PACKET_MARK + (tag << 16)


class BackendError(PqsliceError):
    """The backend has refused a change, or cannot be reached."""


@dataclass(frozen=True)
class BackendConfig:
    """The settings and facts of the node that a backend runs on. When they change, the backend object is replaced."""

    address: Address  # the node's address on the underlay
    uplink: str
    pool: Network | None  # the node's `tunnel_pool`, which gives each slice its own outer address
    offload: Offload | Literal["auto"]
    underlay_filtered: bool  # whether the operator has declared that the underlay drops plaintext VXLAN
    card_drops_plaintext: bool  # whether `pqslice selftest` has shown that the NIC drops it
    esp_port: int
    vxlan_port: int
    run_dir: Path  # holds the engine's socket
    roaming_port: int = 0  # the UDP port for roaming tunnels

    @property
    def is_plaintext_dropped(self) -> bool:
        """Whether forged plaintext VXLAN is known to be dropped before an offloaded flow could accept it."""
        return self.underlay_filtered or self.card_drops_plaintext


# Why each kind of offload needs a `tunnel_pool`. Without a pool, only a packet mark tells the slices' packets apart.
PACKET_OFFLOAD_NEEDS_POOL = "the node has no `tunnel_pool`, and the NIC tells slices apart only by address; add one"
CRYPTO_OFFLOAD_NEEDS_POOL = (
    "the node has no `tunnel_pool`, and the kernel cannot mark the packets that a NIC has decrypted; add one"
)


@dataclass(frozen=True)
class OffloadObstacles:
    """Why each kind of offload is unsafe on this machine, with the cure. A text is empty if nothing is against it."""

    packet: str = ""
    crypto: str = ""


@dataclass(frozen=True)
class Forwarding:
    """What a backend needs from the bridge that sends frames into it."""

    in_hardware: bool  # whether OVS offloads its flows to the NIC
    # Stops all forwarding, and leaves no flow in the NIC. None is added again until `Backend.prepare` has returned.
    stop: Callable[[], Awaitable[None]]
    obstacles: OffloadObstacles = OffloadObstacles()


class BackendWarning(NamedTuple):
    """A problem that does not stop the backend."""

    code: str  # one of those in controller/protocol/warning_codes.py
    message: str


@dataclass(frozen=True)
class Capability:
    """The result of `Backend.prepare`: what the backend can do on this node."""

    offload: Offload = "none"
    offload_fallback_reason: str = ""  # why `offload: auto` did not get a better kind of offload
    max_tunnels: int | None = None
    warnings: tuple[BackendWarning, ...] = ()
    engine_version: str = ""  # as the running engine gives it
    repaired: int = 0  # how many objects this call had to restore that an earlier call had installed


@dataclass(frozen=True)
class TunnelRoute:
    """The outer addresses and encapsulation, which a tunnel's SAs are bound to. To change them, remove the tunnel."""

    local: Address
    remote: Address
    encapsulation: Encapsulation


@dataclass(frozen=True)
class TunnelConfig:
    """The desired settings of a tunnel, without its keys."""

    tag: int  # identifies the tunnel on this node, both in the backend and in the flows
    vni: int
    route: TunnelRoute
    mtu: int
    dscp: int = 0
    priority: int = 0  # the packet priority, which selects the traffic class on the uplink
    tcp_mtu: int | None = None  # if the path carries less than `mtu`, the engine segments TCP to this size
    spread: bool = False  # whether the engine sends from many UDP source ports; the peer must be an engine too


@dataclass(frozen=True)
class Sa:
    """An installed security association, without its key."""

    spi: int
    epoch: int  # the number of the key exchange that produced it
    age: float  # seconds since it was installed
    packets: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class TunnelState:
    """What a backend holds for one tunnel."""

    route: TunnelRoute
    outbound: Sa | None = None
    inbound: tuple[Sa, ...] = ()
    offload: Offload = "none"
    # Totals over all SAs that the tunnel has had: tx_packets, tx_bytes, rx_packets and rx_bytes. The engine counts
    # only the tenant's frames. The kernel counts probes and encapsulation too.
    traffic: Mapping[str, int] = field(default_factory=dict)
    drops: Mapping[str, int] = field(default_factory=dict)  # packets, by cause
    peer_address: str | None = None  # the address and port that a roaming peer's latest packet came from
    vni: int | None = None  # None if the backend does not know it


@dataclass(frozen=True)
class BackendState:
    """Everything that a backend holds."""

    tunnels: Mapping[int, TunnelState] = field(default_factory=dict)  # by tag
    drops: Mapping[str, int] = field(default_factory=dict)  # packets that belong to no tunnel, by cause


class Backend(Protocol):
    """The operations of a backend.

    Every change is in effect once it has been awaited. Every call may be repeated, except those that install an SA.
    Calls for different tunnels may run concurrently, and the backend then sends them in batches. The calls for SAs
    are the most frequent, and may return a future, which spares the caller a task for each.
    """

    async def prepare(self, forwarding: Forwarding) -> Capability:
        """Installs or repairs whatever must exist before any tunnel. The controller calls this every few seconds."""

    async def wait_for_disruption(self) -> None:
        """Waits until the backend may have lost state, so that the controller can check before its next poll."""

    async def set_tunnel(self, tunnel: TunnelConfig) -> None:
        """Creates a tunnel without SAs, or changes a tunnel's settings."""

    def add_inbound(self, tag: int, spi: int, key: Secret, epoch: int) -> Awaitable[None]:
        """Adds an inbound SA. `key` is RFC 4106 keying material: 32 bytes of AES key, then 4 bytes of salt."""

    def set_outbound(self, tag: int, spi: int, key: Secret, epoch: int) -> Awaitable[None]:
        """Installs the outbound SA, replacing any earlier one without losing a packet."""

    def remove_inbound(self, tag: int, spi: int) -> Awaitable[None]:
        """Removes an inbound SA. Does nothing if there is no such SA."""

    async def remove_tunnel(self, tag: int) -> None:
        """Removes a tunnel with its SAs, if it exists. The caller must first remove the flows that send into it."""

    async def read(self) -> BackendState:
        """Reads back all tunnels and counters."""

    async def remove_all_tunnels(self) -> None:
        """Removes every tunnel, because the node now uses the other backend."""

    async def close(self) -> None:
        """Closes the connection to the backend, which keeps forwarding."""
