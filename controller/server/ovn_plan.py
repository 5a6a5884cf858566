"""From OVN's logical network to slices, their nodes, and the fence. Pure."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from pqslice.common.errors import BadInput
from pqslice.controller.protocol import Localnet
from pqslice.controller.server import edits, ovn_marks
from pqslice.controller.server.state import ONLY, OVN, Finding, LogicalPort, OvnRecord, State, SwitchRecord
from pqslice.ovs.ovn import bypasses
from pqslice.ovs.ovn.network import Network, Switch

Edit = Callable[[State], None]


@dataclass(frozen=True)
class Attachment:
    switch: Switch | None
    finding: Finding | None = None  # what keeps the slice from it


def attachments(state: State, network: Network) -> dict[str, Attachment]:
    """By the name of each slice that has `ovn`. A declared slice comes before a mark."""
    found: dict[str, Attachment] = {}
    owners: dict[str, str] = {}
    wanting = [
        (each.managed_by == OVN, name, each.spec.ovn.switch) for name, each in state.slices.items() if each.spec.ovn
    ]
    for _, name, called in sorted(wanting):
        exact = network.switches.get(called)
        matches = [exact] if exact else [each for each in network.switches.values() if each.is_called(called)]
        if len(matches) != 1:
            many = f"{len(matches)} logical switches are called {called}; name one by its UUID"
            found[name] = Attachment(
                None, Finding(code="ovn_no_switch", message=many if matches else f"OVN has no switch {called}")
            )
        elif (owner := owners.setdefault(matches[0].uuid, name)) != name:
            found[name] = Attachment(
                None, Finding(code="ovn_no_switch", message=f"the switch {called} belongs to the slice {owner}")
            )
        elif ways_out := matches[0].ways_out:
            leaves = f"the switch {called} reaches a physical network in clear, by its port {ways_out[0]}"
            found[name] = Attachment(matches[0], Finding(code="ovn_provider", message=leaves))
        else:
            found[name] = Attachment(matches[0])
    return found


def marked(state: State, network: Network) -> Iterator[tuple[Switch, Edit]]:
    """What each marked switch asks for, where the slices do not say that already. An edit may raise BadInput."""
    own = {
        each.spec.ovn.switch: name for name, each in state.slices.items() if each.managed_by == OVN and each.spec.ovn
    }
    declared = _declared(state, network)
    for switch in network.switches.values():
        if ovn_marks.is_marked(switch) and switch.uuid not in declared:
            yield switch, partial(_put_marked, switch, own.get(switch.uuid))


def _declared(state: State, network: Network) -> set[str]:
    found = attachments(state, network).items()
    return {each.switch.uuid for name, each in found if each.switch and state.slices[name].managed_by != OVN}


def _put_marked(switch: Switch, present_name: str | None, draft: State) -> None:
    name, spec = ovn_marks.read(switch, present_name)
    if name != present_name and name in draft.slices:
        raise BadInput(f"the name {name} is taken; set {ovn_marks.MARK}.name")
    if present_name and name != present_name:
        draft.slices[name] = draft.slices.pop(present_name)
    edits.put_slice(draft, name, spec, OVN, adopt=False)


def drop_unmarked(network: Network, draft: State) -> None:
    declared = _declared(draft, network)
    for name, record in list(draft.slices.items()):
        switch = network.switches.get(record.spec.ovn.switch) if record.spec.ovn else None
        if record.managed_by == OVN and (not switch or not ovn_marks.is_marked(switch) or switch.uuid in declared):
            del draft.slices[name]


def nodes_by_chassis(state: State) -> dict[str, str]:
    joined = ((name, each.facts) for name, each in sorted(state.members.items()) if name in state.nodes)
    return {facts.chassis: name for name, facts in joined if facts and facts.chassis}


def moves(state: State, network: Network) -> Iterator[tuple[str, Edit]]:
    """For each slice whose nodes are no longer the chassis of its switch and of all that is routed to it."""
    nodes = nodes_by_chassis(state)
    for name, attachment in attachments(state, network).items():
        datapath = network.of_switch.get(attachment.switch.uuid) if attachment.switch else None
        if attachment.switch and not datapath:
            continue  # the southbound database is being made again
        reach = network.reach(datapath) if datapath and not attachment.finding else ()
        wanted = sorted(
            {nodes[each] for path in reach for port in path.ports for each in port.chassis if each in nodes}
        )
        if wanted != state.slices[name].chassis:
            yield name, partial(_move, name, wanted)


def _move(name: str, nodes: list[str], draft: State) -> None:
    if name in draft.slices:
        draft.slices[name] = draft.slices[name].model_copy(
            update={"chassis": [each for each in nodes if each in draft.nodes]}
        )


def localnets(state: State, network: Network) -> dict[str, tuple[str, int]]:
    """By switch, the name and tag of the port that it should have."""
    found = ((name, each.switch) for name, each in attachments(state, network).items() if not each.finding)
    ports = {
        switch.uuid: Localnet.of(state.slices[name].id, state.slices[name].vni) for name, switch in found if switch
    }
    return {switch: (port.name, port.tag) for switch, port in ports.items()}


def note_network(network: Network, refusals: Mapping[str, str], draft: State) -> None:
    """Stores the fence, and what status shows. `refusals` are by slice, or by the UUID of a switch that has none."""
    found, nodes = attachments(draft, network), nodes_by_chassis(draft)
    slices = {each.switch.uuid: name for name, each in found.items() if each.switch}
    fenced = slices.keys() | {uuid for uuid, each in network.switches.items() if ovn_marks.is_marked(each)}
    earlier, records = draft.overlay, dict[str, SwitchRecord]()
    for name, attachment in found.items():
        key = draft.slices[name].id
        record = _describe(network, attachment, slices, nodes) or draft.switches.get(key)
        refused = refusals.get(name) or (attachment.switch and refusals.get(attachment.switch.uuid))
        if record and refused:
            findings = [each for each in record.findings if each.code != "ovn_refused"]
            record = record.model_copy(update={"findings": [*findings, Finding(code="ovn_refused", message=refused)]})
        records |= {key: record} if record else {}
    draft.switches = records
    # Keys that the southbound database has lost for now stay fenced: the chassis still forward by them.
    is_whole = fenced <= network.of_switch.keys()
    fence = bypasses.fence_for(network, fenced) if fenced or found else None
    if fence and earlier.fence and not is_whole:
        fence = fence.joined_with(earlier.fence)
    strays = [
        f"the switch {network.switches[key].name}: {why}"
        for key, why in refusals.items()
        if key in fenced - slices.keys()
    ]
    draft.ovn[ONLY] = OvnRecord(fence=fence, refused=sorted(strays))
    if fence != earlier.fence:
        draft.advance()


def _describe(
    network: Network, attachment: Attachment, slices: Mapping[str, str], nodes: Mapping[str, str]
) -> SwitchRecord | None:
    switch = attachment.switch
    if switch is None or attachment.finding:
        named = {"name": switch.name, "uuid": switch.uuid} if switch else {}
        return SwitchRecord.model_validate(named | {"findings": [attachment.finding]})
    if (datapath := network.of_switch.get(switch.uuid)) is None:
        return None
    reach = network.reach(datapath)
    findings = [Finding(code=code, message=text) for code, text in bypasses.findings(network, datapath, slices)]
    for chassis in sorted({each for path in reach for port in path.ports for each in port.chassis} - nodes.keys()):
        findings.append(
            Finding(
                code="ovn_foreign_chassis",
                message=f"the chassis {chassis} has one of its ports or routes, and is no node",
            )
        )
    ports = {
        port.name: LogicalPort(
            chassis=next(iter(port.chassis), None),
            node=nodes.get(next(iter(port.chassis), "")),
            mac=next(iter(port.macs), None),
            addresses=list(port.addresses),
        )
        for port in sorted(datapath.ports, key=lambda port: port.name)
        if port.is_a_guests
    }
    routed = sorted(
        slices[each.switch] for each in reach if each.switch and each.switch in slices and each is not datapath
    )
    return SwitchRecord(name=switch.name, uuid=switch.uuid, ports=ports, routed_to=routed, findings=findings)
