"""OVN's logical network, as far as it decides which way a frame leaves a chassis. Pure."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_interface

from pqslice.ovs.ovsdb import Row, as_dict, as_list

PHYSNET = "pqslice"
OWNER_KEY = "pqslice-deployment"
NORTHBOUND = {
    "NB_Global": ["options"],
    "Logical_Switch": ["name", "ports", "external_ids"],
    "Logical_Switch_Port": ["name", "type", "options", "tag_request", "addresses", "external_ids"],
    "Logical_Router_Port": ["name", "options"],
}
SOUTHBOUND = {
    "Chassis": ["name"],
    "Datapath_Binding": ["tunnel_key", "external_ids"],
    "Port_Binding": [
        "logical_port",
        "type",
        "datapath",
        "tunnel_key",
        "chassis",
        "additional_chassis",
        "options",
        "mac",
    ],
}
_WAYS_OUT = ("localnet", "l2gateway", "vtep", "remote")

Tables = Mapping[str, Mapping[str, Row]]


@dataclass(frozen=True)
class Port:
    name: str
    type: str  # empty for a VM's
    key: int
    chassis: tuple[str, ...]  # two while it migrates
    options: Mapping[str, str]
    macs: tuple[str, ...]
    addresses: tuple[IPv4Address | IPv6Address, ...]

    @property
    def peer(self) -> str | None:
        return self.options.get("peer") if self.type in ("patch", "l3gateway") else None

    @property
    def is_a_guests(self) -> bool:
        return self.type in ("", "virtual", "external")


@dataclass(eq=False)
class Datapath:
    """A switch or a router, as the chassis know it."""

    name: str
    key: int  # its VNI in Geneve
    switch: str | None  # the northbound UUID; None for a router
    ports: list[Port] = field(default_factory=list)


@dataclass(frozen=True)
class Localnet:
    """One of ours."""

    uuid: str
    switch: str
    name: str
    tag: int | None  # None also if anything else about it was changed


@dataclass(frozen=True)
class Switch:
    uuid: str
    name: str
    labels: Mapping[str, str]
    ways_out: tuple[str, ...]  # other people's ports that join it to a physical network

    def is_called(self, name: str) -> bool:
        return name in (self.uuid, self.name, self.labels.get("neutron:network_name"))


class Network:
    def __init__(self, north: Tables, south: Tables, deployment: str) -> None:
        self.switches: dict[str, Switch] = {}
        self.localnets: list[Localnet] = []
        for uuid, row in north["Logical_Switch"].items():
            self._add_switch(uuid, row, north["Logical_Switch_Port"], deployment)
        self.router_port_options = {
            row["name"]: as_dict(row["options"]) for row in north["Logical_Router_Port"].values()
        }
        self.always_tunnels = any(
            as_dict(row["options"]).get("always_tunnel") == "true" for row in north["NB_Global"].values()
        )
        by_uuid = {uuid: _datapath(row) for uuid, row in south["Datapath_Binding"].items()}
        chassis = {uuid: row["name"] for uuid, row in south["Chassis"].items()}
        self._holders: dict[str, Datapath] = {}  # by port
        for row in south["Port_Binding"].values():
            for datapath in filter(None, map(by_uuid.get, as_list(row["datapath"]))):
                datapath.ports.append(_port(row, chassis))
                self._holders[row["logical_port"]] = datapath
        self.datapaths = list(by_uuid.values())
        self.of_switch = {each.switch: each for each in self.datapaths if each.switch}
        self._reaches: dict[Datapath, frozenset[Datapath]] = {}

    def _add_switch(self, uuid: str, row: Row, ports: Mapping[str, Row], deployment: str) -> None:
        ways_out = []
        for key in (key for key in as_list(row["ports"]) if key in ports):
            port = ports[key]
            if as_dict(port["external_ids"]).get(OWNER_KEY) == deployment:
                found = port["type"], as_dict(port["options"]), as_list(port["addresses"])
                is_intact = found == ("localnet", {"network_name": PHYSNET}, ["unknown"])
                tag = next(iter(as_list(port["tag_request"])), None) if is_intact else None
                self.localnets.append(Localnet(key, uuid, port["name"], tag))
            elif port["type"] in _WAYS_OUT:
                ways_out.append(port["name"])
        self.switches[uuid] = Switch(uuid, row["name"], as_dict(row["external_ids"]), tuple(sorted(ways_out)))

    def reach(self, start: Datapath) -> frozenset[Datapath]:
        """All that is routed to it, itself included.

        A provider network ends the walk. What is routed onto one has left on purpose, and in a cloud every tenant's
        router is on the same one.
        """
        if start not in self._reaches:
            found, frontier = {start}, [start]
            while frontier:
                peers = (self._holders.get(port.peer or "") for port in frontier.pop().ports)
                fresh = {each for each in peers if each and each not in found and not self._is_provider(each)}
                found |= fresh
                frontier += fresh
            self._reaches |= dict.fromkeys([start] if self._is_provider(start) else found, frozenset(found))
        return self._reaches[start]

    def _is_provider(self, datapath: Datapath) -> bool:
        switch = self.switches.get(datapath.switch or "")
        return bool(switch and switch.ways_out)


def _datapath(row: Row) -> Datapath:
    labels = as_dict(row["external_ids"])
    return Datapath(labels.get("name", ""), row["tunnel_key"], labels.get("logical-switch"))


def _port(row: Row, chassis: Mapping[str, str]) -> Port:
    words = [each.split() for each in as_list(row["mac"])]
    holders = (
        chassis[each]
        for column in ("chassis", "additional_chassis")
        for each in as_list(row[column])
        if each in chassis
    )
    macs = tuple(each[0].lower() for each in words if each and each[0].count(":") == 5)
    addresses = tuple(_addresses(word for each in words for word in each[1:]))
    return Port(
        row["logical_port"], row["type"], row["tunnel_key"], tuple(holders), as_dict(row["options"]), macs, addresses
    )


def _addresses(words: Iterable[str]) -> Iterable[IPv4Address | IPv6Address]:
    for word in words:
        with contextlib.suppress(ValueError):
            yield ip_interface(word).ip
