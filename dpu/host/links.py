"""Lists the node's network interfaces, and manages the addresses and routes that pqslice puts on them."""

import asyncio
import contextlib
import dataclasses
import errno
import functools
import socket
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv6Interface, ip_interface, ip_network
from typing import Any, NamedTuple

from pyroute2 import AsyncIPRoute
from pyroute2.netlink.exceptions import NetlinkDumpInterrupted, NetlinkError
from pyroute2.netlink.rtnl import (
    RTM_DELADDR,
    RTM_DELLINK,
    RTM_DELROUTE,
    RTM_NEWADDR,
    RTM_NEWLINK,
    RTM_NEWROUTE,
    RTMGRP_IPV4_IFADDR,
    RTMGRP_IPV4_ROUTE,
    RTMGRP_IPV6_IFADDR,
    RTMGRP_IPV6_ROUTE,
    RTMGRP_LINK,
)
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, IFA_F_NOPREFIXROUTE, ifaddrmsg

from pqslice.common.errors import PqsliceError
from pqslice.dpu.backend import Address, Network
from pqslice.dpu.host import link_messages
from pqslice.dpu.host.link_messages import IFF_LOWER_UP, IFF_PROMISC, IFF_UP, LinkMessage
from pqslice.dpu.host.rtnetlink import DumpInterrupted, Rtnetlink

Interface = IPv4Interface | IPv6Interface

# Our addresses and routes have this metric, by which a later controller recognises them. It is high, so that any other
# program's route wins over ours.
OUR_METRIC = 7472
OUR_PROTOCOL = 113  # the routing protocol number of our routes
UPLINK_TABLE = 7473  # the routing table that leads only through the uplink

_INFINITY_LIFE_TIME = 0xFFFFFFFF
_RT_TABLE_MAIN = 254
_RT_TABLE_LOCAL = 255  # the table in which the kernel adds a route for each local address
_EVENT_GROUPS = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV4_ROUTE | RTMGRP_IPV6_IFADDR | RTMGRP_IPV6_ROUTE
_MAX_EVENT_BYTES = 64 << 10
# Where three fields are in a raw netlink event.
_NLMSG_TYPE = slice(4, 6)
_RTM_TABLE_OFFSET = 20
_IFI_INDEX = slice(20, 24)


@dataclass(frozen=True)
class Link:
    """A network interface."""

    name: str
    index: int
    mtu: int = 1500
    up: bool = False
    mac: str = ""
    master: str = ""  # the name of the bridge, bond or OVS datapath that it is in
    switch_id: str = ""  # identifies the e-switch that it is a port of
    port_name: str = ""  # its name on that e-switch, such as `pf0vf1`
    pci_address: str = ""  # the PCI address of its device
    addresses: tuple[Interface, ...] = ()  # those that pqslice has not added, without IPv6 link-local ones
    our_addresses: frozenset[Interface] = frozenset()
    kind: str = ""  # such as `veth` or `tun`; empty for hardware
    peer: int | None = None  # the index of a veth's other end or a VLAN's parent, if that is in this namespace
    has_carrier: bool = False
    is_promiscuous: bool = False


class MultipathRoute(NamedTuple):
    """A route with several next hops (ECMP)."""

    destination: str
    interface_indexes: frozenset[int]


class _NextHop(NamedTuple):
    interface_index: int
    gateway: str


class InterfaceGone(PqsliceError):
    """The interface was deleted before the change could be made."""


@contextlib.contextmanager
def _explain_failure(action: str) -> Iterator[None]:
    """Turns a netlink error into one that says which action failed."""
    try:
        yield
    except NetlinkError as error:
        exception = InterfaceGone if error.code == errno.ENODEV else PqsliceError
        raise exception(f"cannot {action}: {error.args[-1]}") from None
    except OSError as error:
        exception = InterfaceGone if error.errno == errno.ENODEV else PqsliceError
        raise exception(f"cannot {action}: {error.strerror}") from None


def still_exists(index: int) -> bool:
    """Asks the kernel now. A device that was deleted after the links were listed has not lost its filters to anyone."""
    try:
        socket.if_indextoname(index)
    except OSError:
        return False
    return True


class Links:
    """The interfaces of the current network namespace. Create an instance with `open`.

    The list is cached, and the kernel's netlink events show which part of the cache is out of date.
    """

    def __init__(self, netlink: Any, link_netlink: Rtnetlink, events: socket.socket) -> None:
        self._netlink = netlink  # for addresses and routes
        self._link_netlink = link_netlink
        self._events = events
        self._cached_links: dict[str, Link] | None = None  # None if the interfaces must be listed again
        self._stale_indexes: set[int] = set()  # the interfaces that have changed since they were last read
        self._routed_pools: Mapping[Network, Address] | None = None  # None if the routes must be checked again
        self._routed_through_uplink: Mapping[Network, Address] | None = None  # likewise
        self._multipath_routes: list[MultipathRoute] | None = None  # None if they must be listed again

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, changed: Callable[[], None] = lambda: None) -> AsyncIterator["Links"]:
        """Opens the netlink sockets. `changed` is called whenever an interface, an address or a route changes."""
        loop = asyncio.get_running_loop()
        with (
            socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as events,
            contextlib.closing(Rtnetlink()) as link_netlink,
        ):
            events.bind((0, _EVENT_GROUPS))
            async with AsyncIPRoute(groups=0, ext_ack=True) as netlink:
                links = cls(netlink, link_netlink, events)

                def on_readable() -> None:
                    links._process_events()
                    changed()

                loop.add_reader(events, on_readable)
                try:
                    yield links
                finally:
                    loop.remove_reader(events)

    def _process_events(self) -> None:
        """Reads all waiting events, and updates or discards whatever they make out of date."""
        while True:
            try:
                event = self._events.recv(_MAX_EVENT_BYTES)
            except BlockingIOError:
                return
            except OSError:  # the socket's buffer has overflowed, so events were lost
                self._discard_caches()
                continue
            kind = int.from_bytes(event[_NLMSG_TYPE], sys.byteorder)
            if kind in (RTM_NEWROUTE, RTM_DELROUTE):
                if event[_RTM_TABLE_OFFSET] != _RT_TABLE_LOCAL:
                    self._discard_route_caches()
            elif kind in (RTM_NEWADDR, RTM_DELADDR):
                self._process_address_event(event, is_added=kind == RTM_NEWADDR)
            elif kind in (RTM_NEWLINK, RTM_DELLINK):
                self._stale_indexes.add(int.from_bytes(event[_IFI_INDEX], sys.byteorder))
                self._discard_route_caches()
            else:
                self._discard_caches()

    def _process_address_event(self, event: bytes, *, is_added: bool) -> None:
        """Updates the cache if the address is one of ours, and discards the cache otherwise.

        A node may have thousands of tunnel addresses. Listing all of them again for each would take quadratic time.
        """
        message = ifaddrmsg(event)
        message.decode()
        address = _parse_address(message)
        if _is_ipv6_link_local(address) and message.get("IFA_RT_PRIORITY") != OUR_METRIC:
            return  # the cache leaves it out
        links = self._cached_links or {}
        link = next((link for link in links.values() if link.index == message["index"]), None)
        if link is None or message.get("IFA_RT_PRIORITY") != OUR_METRIC:
            self._discard_caches()
            return
        our_addresses = link.our_addresses | {address} if is_added else link.our_addresses - {address}
        # Callers may still hold the old dictionary, so it is replaced and not changed.
        self._cached_links = links | {link.name: dataclasses.replace(link, our_addresses=our_addresses)}

    def _discard_caches(self) -> None:
        self._cached_links = None
        self._discard_route_caches()

    def _discard_route_caches(self) -> None:
        self._multipath_routes = None
        # Where there are meant to be no routes, they need no second look.
        if self._routed_pools:
            self._routed_pools = None
        if self._routed_through_uplink:
            self._routed_through_uplink = None

    async def list_links(self) -> dict[str, Link]:
        """All interfaces, by name."""
        self._process_events()
        if self._stale_indexes and self._cached_links:
            with _explain_failure("list the interfaces"):
                self._cached_links = self._with_stale_links_read(self._cached_links)
        links = self._cached_links
        while links is None:
            with _explain_failure("list the interfaces"), contextlib.suppress(NetlinkDumpInterrupted, DumpInterrupted):
                # An event during the dump may set the cache back to None, and the result is then not cached.
                self._stale_indexes = set()
                self._cached_links = {}
                links = await self._dump_links()
                if self._cached_links is not None:
                    self._cached_links = links
        return links

    def _with_stale_links_read(self, cached: dict[str, Link]) -> dict[str, Link] | None:
        """Reads only the interfaces that have changed. Returns None if the change may affect others too."""
        stale = self._stale_indexes
        stale.update([link.index for link in cached.values() if link.peer in stale])  # the peer may have left
        links = {link.index: link for link in cached.values()}
        masters = {link.master for link in cached.values()}
        names = {index: link.name for index, link in links.items()}
        for index in sorted(stale):
            old = links.pop(index, None)
            message = link_messages.get(self._link_netlink, index)
            name = message.name if message else None
            if old and old.name != name and old.name in masters:
                return None
            if message is None:
                continue
            if message.master_index and (message.master_index not in names or message.master_index in stale):
                return None
            # Addresses have events of their own.
            addresses = old.addresses if old else ()
            our_addresses = old.our_addresses if old else frozenset()
            links[index] = _make_link(message, names, addresses, our_addresses)
        self._stale_indexes = set()
        by_name = {link.name: link for link in links.values()}
        # Two interfaces seem to have one name if they were renamed during the reads.
        return by_name if len(by_name) == len(links) else None

    async def _dump_links(self) -> dict[str, Link]:
        # Both are by interface index.
        our_addresses = defaultdict(list)
        other_addresses = defaultdict(list)
        async for message in await self._netlink.addr("dump"):
            address = _parse_address(message)
            if message.get("IFA_RT_PRIORITY") == OUR_METRIC:
                our_addresses[message["index"]].append(address)
            elif not _is_ipv6_link_local(address):
                other_addresses[message["index"]].append(address)

        messages = {message.ifindex: message for message in link_messages.dump(self._link_netlink)}
        names = {index: message.name for index, message in messages.items()}
        return {
            message.name: _make_link(message, names, tuple(other_addresses[index]), frozenset(our_addresses[index]))
            for index, message in messages.items()
        }

    async def configure(self, link: Link, up: bool, mtu: int | None = None) -> None:
        """Sets an interface's MTU, if one is given, and then sets the interface up or down."""
        if mtu and mtu != link.mtu:
            with _explain_failure(f"give {link.name} an MTU of {mtu}"):
                link_messages.set_mtu(self._link_netlink, link.index, mtu)
        if up != link.up:
            state = "up" if up else "down"
            with _explain_failure(f"set {link.name} {state}"):
                link_messages.set_flag(self._link_netlink, link.index, IFF_UP, is_on=up)

    async def set_promiscuous(self, link: Link, is_on: bool) -> None:
        if is_on != link.is_promiscuous:
            with _explain_failure(f"change {link.name}'s promiscuous mode"):
                link_messages.set_flag(self._link_netlink, link.index, IFF_PROMISC, is_on=is_on)

    async def set_down(self, names: Iterable[str]) -> None:
        """Sets these interfaces down and ends their promiscuous mode. Interfaces that do not exist are skipped."""
        links = await self.list_links()
        for name in links.keys() & set(names):
            with contextlib.suppress(InterfaceGone):
                await self.configure(links[name], up=False)
                await self.set_promiscuous(links[name], is_on=False)

    async def set_addresses(self, link: Link, desired: Collection[Interface], for_tunnels: bool = False) -> None:
        """Makes `desired` the addresses that pqslice has on an interface. Other programs' addresses stay.

        Addresses for tunnels get no prefix route, and are not chosen as the source of the node's own traffic.
        """
        for address in link.our_addresses.difference(desired):
            with _explain_failure(f"remove {address} from {link.name}"):
                await self._netlink.addr("del", **_address_arguments(link, address))
        missing = frozenset(desired) - link.our_addresses - frozenset(link.addresses)
        for address in missing:
            options = {"rt_priority": OUR_METRIC, "flags": IFA_F_NODAD}
            if for_tunnels:
                options["flags"] |= IFA_F_NOPREFIXROUTE
            if for_tunnels and address.version == 6:  # source selection avoids a deprecated address
                options |= {"preferred_lft": 0, "valid_lft": _INFINITY_LIFE_TIME}
            with _explain_failure(f"add {address} to {link.name}"):
                await self._netlink.addr("replace", **_address_arguments(link, address), **options)

    async def list_multipath_routes(self) -> list[MultipathRoute]:
        """The IPv4 routes of all tables that have several next hops."""
        self._process_events()
        if self._multipath_routes is not None:
            return self._multipath_routes
        routes: list[MultipathRoute] = []
        self._multipath_routes = routes  # an event during the dump sets this back to None
        with _explain_failure("list the routes"):
            async for route in await self._netlink.route("dump", family=socket.AF_INET):
                if next_hops := route.get("RTA_MULTIPATH"):
                    destination = f"{route.get('RTA_DST') or '0.0.0.0'}/{route['dst_len']}"
                    routes.append(MultipathRoute(destination, frozenset(hop["oif"] for hop in next_hops)))
        return routes

    async def route_pools(self, pools: Mapping[Network, Address]) -> None:
        """Routes each peer's tunnel pool through the same next hop as that peer's own address.

        `pools` has the peer's address for each pool. The pool of a peer that has no route gets none either.
        """
        self._process_events()
        if pools == self._routed_pools:
            return
        self._routed_pools = pools
        desired = {}
        for pool, peer_address in pools.items():
            next_hop = await self._find_next_hop(peer_address)
            if next_hop:
                desired[pool] = next_hop

        ours = {"proto": OUR_PROTOCOL, "priority": OUR_METRIC}
        with _explain_failure("route to the peers' tunnel pools"):
            present = await self._dump_our_routes(_RT_TABLE_MAIN)
            for pool in present.keys() - desired.keys():
                await self._netlink.route("del", dst=str(pool), **ours)
            for pool, hop in desired.items() - present.items():
                await self._netlink.route(
                    "replace", dst=str(pool), oif=hop.interface_index, gateway=hop.gateway, flags=["onlink"], **ours
                )

    async def route_through_uplink(self, uplink: Link, destinations: Mapping[Network, Address]) -> None:
        """Makes `UPLINK_TABLE` route exactly these destinations, and only through the uplink.

        Each destination gets the next hop on the uplink that leads to its address in `destinations`.
        """
        self._process_events()
        if destinations == self._routed_through_uplink:
            return
        self._routed_through_uplink = destinations
        desired = {}
        for destination, address in destinations.items():
            next_hop = await self._find_next_hop(address, oif=uplink.index)
            if next_hop and next_hop.interface_index == uplink.index:
                is_neighbour = ip_network(next_hop.gateway) == destination
                desired[destination] = next_hop._replace(gateway="") if is_neighbour else next_hop

        ours = {"proto": OUR_PROTOCOL, "priority": OUR_METRIC, "table": UPLINK_TABLE}
        with _explain_failure("route through the uplink"):
            present = await self._dump_our_routes(UPLINK_TABLE)
        # If the kernel refuses a route, as it does while the uplink is down, only that destination is unreachable.
        for destination in present.keys() - desired.keys():
            with contextlib.suppress(NetlinkError):
                await self._netlink.route("del", dst=str(destination), **ours)
        for destination, hop in desired.items() - present.items():
            via = {"gateway": hop.gateway, "flags": ["onlink"]} if hop.gateway else {}
            with contextlib.suppress(NetlinkError):
                await self._netlink.route("replace", dst=str(destination), oif=uplink.index, **via, **ours)

    async def _dump_our_routes(self, table: int) -> dict[Network, _NextHop]:
        routes = {}
        for family in (socket.AF_INET, socket.AF_INET6):
            async for route in await self._netlink.route("dump", family=family):
                is_ours = route["proto"] == OUR_PROTOCOL and route.get("RTA_PRIORITY") == OUR_METRIC
                if is_ours and route.get("RTA_TABLE") == table:
                    destination = ip_network(f"{route.get('RTA_DST')}/{route['dst_len']}")
                    routes[destination] = _NextHop(route.get("RTA_OIF"), route.get("RTA_GATEWAY") or "")
        return routes

    async def _find_next_hop(self, address: Address, **constraints: int) -> _NextHop | None:
        try:
            routes = await self._netlink.route("get", dst=f"{address}/{address.max_prefixlen}", **constraints)
        except NetlinkError:
            return None
        gateway = routes[0].get("RTA_GATEWAY") or str(address)  # an address on the link is its own gateway
        return _NextHop(routes[0].get("RTA_OIF"), gateway)


def _make_link(
    message: LinkMessage,
    names: Mapping[int, str],
    addresses: tuple[Interface, ...],
    our_addresses: frozenset[Interface],
) -> Link:
    """`names` has the other interfaces' names, by index."""
    return Link(
        name=message.name,
        index=message.ifindex,
        mtu=message.mtu,
        up=bool(message.flags & IFF_UP),
        mac=message.mac,
        master=names.get(message.master_index, ""),
        switch_id=message.switch_id,
        port_name=message.port_name,
        pci_address=message.pci_address,
        addresses=addresses,
        our_addresses=our_addresses,
        kind=message.kind,
        peer=message.peer,
        has_carrier=bool(message.flags & IFF_LOWER_UP),
        is_promiscuous=bool(message.flags & IFF_PROMISC),
    )


def _is_ipv6_link_local(address: Interface) -> bool:
    return address.version == 6 and address.is_link_local


@functools.lru_cache(maxsize=1 << 15)
def shared_interface(text: str) -> Interface:
    """Parses ADDRESS/LENGTH, and returns the same object for the same text.

    An uplink may have thousands of tunnel addresses. Two sets of them compare quickly only if they share the objects.
    """
    return ip_interface(text)


def _parse_address(message: Any) -> Interface:
    ip = message.get("IFA_LOCAL") or message.get("IFA_ADDRESS")
    return shared_interface(f"{ip}/{message['prefixlen']}")


def _address_arguments(link: Link, address: Interface) -> dict[str, Any]:
    """The keyword arguments by which pyroute2 identifies an address."""
    return {"index": link.index, "address": str(address.ip), "prefixlen": address.network.prefixlen}


def find_uplink(links: Mapping[str, Link], address: Address, name: str | None) -> Link:
    """The node's uplink: the interface with this name, or without a name the interface that has the node's address."""
    holder = _find_link_with_address(links, address)
    if holder is None and name and name in links and not links[name].up:  # that deletes IPv6 addresses
        raise PqsliceError(
            f"the uplink {name} is down, and lacks the node's address {address}; set it up, and add that"
        )
    if holder is None:
        raise PqsliceError(f"no interface has the node's address {address}; add it, or correct `address`")
    if name is not None and name not in links:
        raise PqsliceError(f"the uplink {name} does not exist; correct `uplink`")
    if name is None and holder.name == "lo":
        raise PqsliceError(f"{address} is on the loopback interface; say which interface is the `uplink`")
    uplink = links[name] if name else holder
    master = links.get(uplink.master)
    if master and master.kind == "bond":  # filters, queues and addresses on one member would not survive a failover
        raise PqsliceError(
            f"the uplink {uplink.name} is a member of the bond {master.name}; set `uplink: {master.name}`"
        )
    return uplink


def _find_link_with_address(links: Mapping[str, Link], address: Address) -> Link | None:
    for link in links.values():
        if any(interface.ip == address for interface in link.addresses):
            return link
    return None
