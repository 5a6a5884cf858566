"""A slice's IKEv2 gateways, as a topology declares them."""

import hashlib
from typing import Annotated, Literal

from pqslice.controller.topology.section import Section
from pqslice.controller.topology.values import Address, Interface, Name, Networks, choice

Method = Literal["mlkem", "ppk"]


class Gateway(Section):
    node: Name
    ip: Interface
    peer: Address
    remote_subnets: Networks
    method: Annotated[Method, choice(Method)]


def port_of(slice_id: str, name: str) -> str:
    """The interface by which a gateway's router joins the bridge."""
    return "pqs-gw" + hashlib.sha256(f"{slice_id}/{name}".encode()).hexdigest()[:9]
