"""Makes an endpoint's status from the status of its port, or of its two ports while it moves. No I/O."""

from collections.abc import Sequence

from pqslice.controller.model.topology import Endpoint
from pqslice.controller.model.values import IFACE_ID_PREFIX
from pqslice.controller.protocol.attachments import Attachment
from pqslice.controller.server.health.status import EndpointStatus, NextPortStatus


def combine(
    endpoint: Endpoint, ports: Sequence[EndpointStatus], attachment: Attachment | None = None
) -> EndpointStatus:
    """`endpoint` has the addresses that it was given, and `ports` has a status for each of its `locations`."""
    status = ports[0]
    fields: dict[str, object] = {}
    if endpoint.ip:
        fields["ip"] = [str(interface) for interface in endpoint.ip]
    if attachment:
        fields["attached"] = attachment
    if endpoint.mac and endpoint.mac != status.mac:
        fields |= {"mac": endpoint.mac, "vf_mac": status.mac}
    for next_port in ports[1:]:
        move_to = NextPortStatus(
            state=next_port.state, reason=next_port.reason, node=next_port.node, port=next_port.port
        )
        if status.state == "up" and next_port.state == "waiting" and next_port.interface:
            # The next port is attached, and lacks only the carrier that the guest will bring.
            move_to = move_to.model_copy(update={"state": "up", "reason": None})
        fields["move_to"] = move_to
        has_guest_left = status.state == "waiting" and next_port.state == "up"  # a hypervisor deletes the old port
        if has_guest_left:
            fields |= {"state": "up", "reason": None, "interface": None}
    return status.model_copy(update=fields) if fields else status


def holds_up_its_slice(status: EndpointStatus) -> bool:
    """Whether the endpoint is waiting for a port that ought to be there, unlike a VM's or a container's."""
    comes_and_goes = status.port.startswith(IFACE_ID_PREFIX) or status.attached is not None or status.is_idle_tap
    return status.state == "waiting" and not comes_and_goes
