"""The third parties that a lab's IKEv2 gateways talk to."""

from pqslice.controller.client import Client
from pqslice.controller.topology.model import Topology
from pqslice.lab.system import System


def follow(system: System, client: Client, topology: Topology) -> None:
    """After each change of the intent, once the places are wired and the nodes run."""


def start_daemon(system: System, node: str) -> None:
    """A node's gateway daemon."""
