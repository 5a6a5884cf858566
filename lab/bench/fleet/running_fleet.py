"""Starts a fleet of a given size, and waits for it. The caller must be in a network namespace of its own."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

from pqslice.common.errors import PqsliceError, Unavailable
from pqslice.controller.model.section import Json
from pqslice.lab.bench.fleet.node_process import NodeProcess
from pqslice.lab.bench.fleet.servers import Client, Server, create_cluster

API = "/api/v1"
WAIT_SECONDS = 240  # for anything that the fleet should do by itself
_POLL_SECONDS = 0.02
_STATUS_POLL_SECONDS = 0.2
_FIRST_NODE_ADDRESS = IPv4Address("198.18.0.1")


class FleetSize(NamedTuple):
    nodes: int
    slices: int

    def divided_by(self, divisor: int) -> "FleetSize":
        return FleetSize(nodes=max(2, self.nodes // divisor), slices=max(1, self.slices // divisor))


def node_name(number: int) -> str:
    return f"n{number:04}"


def slice_name(number: int) -> str:
    return f"s{number:05}"


def topology(size: FleetSize) -> Json:
    """Each slice has an endpoint on each of two nodes. A node's slices lead to as many different peers as they can."""
    nodes = {node_name(number): {"address": str(_FIRST_NODE_ADDRESS + number)} for number in range(size.nodes)}
    slices = {}
    for number in range(size.slices):
        lap, first = divmod(number, size.nodes)
        second = (first + 1 + lap % (size.nodes - 1)) % size.nodes
        endpoints = {
            "one": {"node": node_name(first), "port": f"t{number}", "ip": "10.0.0.1/24"},
            "two": {"node": node_name(second), "port": f"t{number}", "ip": "10.0.0.2/24"},
        }
        slices[slice_name(number)] = {"endpoints": endpoints}
    return {"name": "fleet", "nodes": nodes, "slices": slices}


class Fleet:
    def __init__(self, size: FleetSize, servers: list[Server], nodes: NodeProcess) -> None:
        self.size = size
        self.servers = servers
        self.nodes = nodes
        self._token = servers[0].deployment.admin_token_file.read_text().strip()

    @property
    def running_servers(self) -> list[Server]:
        return [server for server in self.servers if server.is_running]

    def client(self, server: Server | None = None) -> contextlib.closing[Client]:
        return contextlib.closing(Client((server or self.running_servers[0]).api_port, self._token))

    def wait_until(self, condition: Callable[[], object], what: str, poll_seconds: float = _POLL_SECONDS) -> None:
        """`what` completes the sentence "gave up waiting for". A server that does not answer counts as not yet."""
        deadline = time.monotonic() + WAIT_SECONDS
        problem = ""
        while time.monotonic() < deadline:
            try:
                if condition():
                    return
            except Unavailable as error:
                problem = f" ({error})"
            for server in self.servers:
                server.check()
            time.sleep(poll_seconds)
        raise PqsliceError(f"gave up waiting for {what} after {WAIT_SECONDS} seconds{problem}")

    def are_all_nodes_connected(self) -> bool:
        nodes_by_server = self.nodes.ask().nodes_by_server
        return sum(nodes_by_server.get(server.address, 0) for server in self.running_servers) == self.size.nodes

    def wait_until_up(self) -> None:
        """Waits until every running server shows all nodes at the latest revision, and everything as up."""

        def is_all_up(server: Server) -> bool:
            with self.client(server) as client:
                status = client.get(f"{API}/status")
            are_nodes_current = all(node["applied_revision"] == status["revision"] for node in status["nodes"])
            return are_nodes_current and all(entry["state"] == "up" for entry in [*status["nodes"], *status["slices"]])

        self.wait_until(self.are_all_nodes_connected, "the nodes to connect")
        self.wait_until(lambda: all(map(is_all_up, self.running_servers)), "all slices to be up", _STATUS_POLL_SECONDS)


@contextlib.contextmanager
def running(size: FleetSize) -> Iterator[Fleet]:
    """Yields a fleet whose slices are all up."""
    with tempfile.TemporaryDirectory(prefix="pqslice-fleet-") as scratch, contextlib.ExitStack() as stack:
        identities = Path(scratch, "nodes")
        files = {name: identities / f"{name}.pem" for name in map(node_name, range(size.nodes))}
        servers = create_cluster(Path(scratch), files)
        for server in servers:
            stack.callback(server.kill)
            server.start()
        nodes = stack.enter_context(contextlib.closing(NodeProcess(identities, [server.address for server in servers])))
        fleet = Fleet(size, servers, nodes)

        def have_all_servers_joined() -> bool:
            with fleet.client() as client:
                states = [server["state"] for server in client.get(f"{API}/servers")["items"]]
            return states == ["up"] * len(servers)

        fleet.wait_until(have_all_servers_joined, "the servers to form a cluster", _STATUS_POLL_SECONDS)
        fleet.wait_until(fleet.are_all_nodes_connected, "the nodes to connect")
        with fleet.client() as client:
            client.request("PUT", f"{API}/topology", topology(size))
        fleet.wait_until_up()
        # The nodes started before their servers did. Until one has settled, several servers send it each change.
        fleet.wait_until(lambda: nodes.ask("count moving").moving_nodes == 0, "each node to settle on one server")
        yield fleet
