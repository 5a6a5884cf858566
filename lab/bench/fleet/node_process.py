"""Runs the simulated nodes in a process of their own, so that they do not delay the benchmark's timed requests.

The benchmark writes a command on a line, and the process answers with a `Census` on a line.
"""

import asyncio
import gc
import logging
import subprocess
import sys
from collections import Counter
from ipaddress import IPv4Address
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from pqslice.common.errors import PqsliceError
from pqslice.common.tasks import run_until_first_ends
from pqslice.controller.server.api.listener import claim_connection_capacity
from pqslice.lab.bench.fleet.simulated_node import SimulatedNode
from pqslice.pqc.pki.identity import Identity

_FIRST_ADDRESS = IPv4Address("127.1.0.1")

Command = Literal["count", "count moving", "start traffic", "stop traffic"]


class Census(BaseModel):
    nodes_by_server: dict[str, int]  # the nodes that each server has accepted, and has sent their intent
    # Those that are trying a better server, or have yet to leave a worse one. Counting them takes enough time to slow a
    # failover, so only the command `count moving` does it.
    moving_nodes: int | None
    intents_received: int  # whole or as deltas, by all nodes together


class NodeProcess:
    """The benchmark's handle on the process."""

    def __init__(self, identities: Path, servers: list[str]) -> None:
        command = [sys.executable, "-P", "-m", __name__, str(identities), *servers]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def ask(self, command: Command = "count") -> Census:
        assert self._process.stdin and self._process.stdout, "both are pipes"
        self._process.stdin.write(f"{command}\n".encode())
        answer = self._process.stdout.readline()
        if not answer:
            raise PqsliceError("the simulated nodes have stopped; their error is above")
        return Census.model_validate_json(answer)

    def close(self) -> None:
        if self._process.poll() is None:
            self._process.kill()
            self._process.communicate()


async def _run_nodes(identities: Path, servers: list[str]) -> None:
    nodes = [
        SimulatedNode(Identity.load(file), str(_FIRST_ADDRESS + number), servers)
        for number, file in enumerate(sorted(identities.iterdir()))
    ]
    await run_until_first_ends(_answer_commands(nodes), *(node.connections.run() for node in nodes))


async def _answer_commands(nodes: list[SimulatedNode]) -> None:
    """Returns when the benchmark has gone."""
    commands = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    async for line in commands:
        command = line.decode().strip()
        if command in ("start traffic", "stop traffic"):
            for node in nodes:
                node.has_traffic = command == "start traffic"
        servers = (node.connections.in_use for node in nodes)
        census = Census(
            nodes_by_server=Counter(server for server in servers if server),
            moving_nodes=sum(map(_is_moving, nodes)) if command == "count moving" else None,
            intents_received=sum(node.intents_received for node in nodes),
        )
        sys.stdout.write(census.model_dump_json() + "\n")
        sys.stdout.flush()


def _is_moving(node: SimulatedNode) -> bool:
    return bool(node.connections.unreachable) or len(node.connections.handshakes) > 1


if __name__ == "__main__":
    logging.disable()  # every node would log each lost server
    gc.disable()  # a collection would stall all nodes at once, and the process lives only for minutes
    claim_connection_capacity()
    asyncio.run(_run_nodes(Path(sys.argv[1]), sys.argv[2:]))
