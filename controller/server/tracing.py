"""Follows a frame from one endpoint to another, asking each node on the way."""

from pqslice.common.errors import printable
from pqslice.controller.protocol import Record, TraceReply, TraceRequest
from pqslice.controller.server.nodes import Nodes
from pqslice.controller.server.service import Service


class Step(Record):
    node: str
    summary: str
    spi: str | None = None
    epoch: int | None = None
    ovs_trace: str | None = None


class Trace(Record):
    delivered: bool
    reason: str | None = None
    steps: list[Step] = []


async def trace(
    service: Service, nodes: Nodes, source: tuple[str, str], destination: tuple[str, str], detail: bool
) -> Trace:
    """Each end is a slice and one of its endpoints."""
    if source[0] != destination[0]:
        return Trace(
            delivered=False, reason=f"{source[0]} and {destination[0]} are different slices; nothing passes between"
        )
    name, entry = source[0], service.view.topology.slices[source[0]]
    sender, receiver = entry.endpoints[source[1]], entry.endpoints[destination[1]]
    request = TraceRequest(id=0, slice=service.state.slices[name].id, source=sender, destination=receiver)
    steps: list[Step] = []

    async def ask(node: str, summary: str, **entrance: str) -> TraceReply:
        reply = await nodes.trace(node, request.model_copy(update=entrance))
        steps.append(Step(node=node, summary=summary, ovs_trace=reply.detail if detail else None))
        return reply

    def dropped(node: str, reason: str) -> Trace:
        return Trace(delivered=False, reason=f"on {node}, {printable(reason, 500)}", steps=steps)

    reply = await ask(sender.node, f"enters {name} from {sender.port}", endpoint=source[1])
    if sender.node != receiver.node:
        pair = sorted([sender.node, receiver.node])
        tunnel = next((each for each in service.status.tunnels if (each.slice, each.nodes) == (name, pair)), None)
        if tunnel is None:
            return dropped(
                sender.node, f"there is no tunnel to {receiver.node}: spokes reach only the hub, {entry.hub}"
            )
        if receiver.node not in reply.peers or tunnel.state == "down":
            return dropped(
                sender.node, reply.dropped or f"the tunnel to {receiver.node} is {tunnel.state}: {tunnel.reason}"
            )
        here = pair.index(sender.node)
        route = f"{tunnel.addresses[here]} to {tunnel.addresses[1 - here]}"
        summary = f"leaves in ESP from {route}, under keys from {tunnel.kem} and {tunnel.ecdh}"
        steps.append(
            Step(node=sender.node, summary=summary, spi=tunnel.spis[here] if tunnel.spis else None, epoch=tunnel.epoch)
        )
        reply = await ask(receiver.node, f"arrives from {sender.node}", peer=sender.node)
    if destination[1] not in reply.endpoints:
        state = next((each.endpoints.get(destination[1]) for each in service.status.slices if each.name == name), None)
        return dropped(
            receiver.node, reply.dropped or (state and state.reason) or f"no flow sends it to {receiver.port}"
        )
    steps.append(Step(node=receiver.node, summary=f"leaves by {receiver.port}"))
    return Trace(delivered=True, steps=steps)
