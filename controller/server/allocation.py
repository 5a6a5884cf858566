"""Turns an edited draft into a whole, admitted revision: VFs, VNIs and tunnel addresses. Pure."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from pqslice.common.errors import Clash, Problem
from pqslice.controller.server.state import Hold, SliceRecord, State
from pqslice.controller.server.view import View
from pqslice.controller.topology.admission import admit
from pqslice.controller.topology.checks import check, usable_addresses
from pqslice.controller.topology.model import AUTO
from pqslice.controller.topology.reader import refusal
from pqslice.dpu.backend import Address

# The highest 64 are left to the nodes, for ports that only send.
VNIS = range(1, (1 << 24) - 64)
MOST_VFS = 1024


def settle(before: View, draft: State, applied: Mapping[str, int], granted_only: bool = False) -> None:
    """Raises if the fabric cannot take the draft. `applied` is each node's revision, where known."""
    old, revision = before.state, before.state.revision + 1
    edited = [name for name, record in draft.slices.items() if record is not old.slices.get(name)]
    for name in edited:  # last in order, so that a clash is blamed on the newcomer
        draft.slices[name] = draft.slices.pop(name)
    _refuse(_take_vfs(draft, edited, granted_only))
    view = View(draft)
    _refuse(check(view.topology))
    _refuse([*admit(view.topology, dict.fromkeys(edited, view.uplink_mtus)), *_room_in_cards(before, view)])
    _hold_what_is_freed(before, view, applied, revision)
    _give_vnis(draft, edited)
    _refuse(_give_addresses(view))
    for name, record in draft.slices.items():
        if record is not old.slices.get(name) or view.topology.slices[name] != before.topology.slices[name]:
            draft.slices[name] = record.model_copy(update={"revision": revision})
    draft.update_head(revision=revision)


def _refuse(problems: Iterable[Problem]) -> None:
    if found := list(problems):
        raise refusal(found)


def _update(draft: State, name: str, **fields: object) -> None:
    draft.slices[name] = draft.slices[name].model_copy(update=fields)


def _take_vfs(draft: State, edited: list[str], granted_only: bool) -> Iterator[Problem]:
    def ports_of(record: SliceRecord) -> Iterator[tuple[str, str]]:
        return ((each.node, record.ports.get(name, each.port)) for name, each in record.spec.endpoints.items())

    wanting = [name for name in edited if any(port == AUTO for _, port in ports_of(draft.slices[name]))]
    taken = {port for record in draft.slices.values() for port in ports_of(record)} if wanting else set()
    shared = draft.shared.spec
    for name in wanting:
        record = draft.slices[name]
        tenant, ports = record.spec.resolved(shared.defaults).tenant, dict(record.ports)
        for key, endpoint in record.spec.endpoints.items():
            if endpoint.port != AUTO or key in ports or endpoint.type == "internal":
                continue
            node, member = endpoint.node, draft.members.get(endpoint.node)
            grants = {owner: each.ports.get(node, []) for owner, each in shared.tenants.items()}
            own, reserved = grants.get(tenant or "", []), {port for each in grants.values() for port in each}
            # A node that has reported no VFs gets the next name, and the endpoint waits for it.
            vfs = (member and member.facts and member.facts.vfs) or (f"pf0vf{n}" for n in range(MOST_VFS))
            choices = itertools.chain(own, () if granted_only else (vf for vf in vfs if vf not in reserved))
            if port := next((each for each in choices if (node, each) not in taken), None):
                ports[key] = port
                taken.add((node, port))
            else:
                none_free = f"{node} has no free VF; free one, or make more with `pqslice dpu setup --vfs N`"
                yield Clash(("slices", name, "endpoints", key, "port"), none_free, discreet="no granted port is free")
        _update(draft, name, ports=ports)


def _room_in_cards(before: View, view: View) -> Iterator[Problem]:
    limits = {name: facts.max_tunnels for name, facts in view.facts.items() if facts.max_tunnels}

    def tunnels(of: View) -> Counter[str]:
        return Counter(node for entry in of.topology.slices.values() for pair in entry.tunnels() for node in pair)

    now, earlier = (tunnels(view), tunnels(before)) if limits else (Counter(), Counter())
    for node, limit in limits.items():
        if now[node] > max(limit, earlier[node]):
            full = f"{node} would have {now[node]:,} tunnels, and its card holds {limit:,} with room to rekey"
            yield Clash(("slices", view.slices_on[node][-1]), f"{full}; use fewer", discreet=f"{node} is full")


def _addresses_to_keep(view: View, name: str) -> dict[str, Address]:
    members, nodes = view.topology.slices[name].members, view.topology.nodes
    given = view.state.slices[name].addresses if len(members) > 1 else {}
    return {node: each for node, each in given.items() if node in members and each in (nodes[node].tunnel_pool or ())}


def _hold_what_is_freed(before: View, view: View, applied: Mapping[str, int], revision: int) -> None:
    draft = view.state
    for key, hold in list(draft.holds.items()):
        if all(node not in draft.members or applied.get(node, 0) >= hold.revision for node in hold.nodes):
            del draft.holds[key]
    for name, record in before.state.slices.items():
        stays = name in draft.slices and draft.slices[name].id == record.id
        kept = _addresses_to_keep(view, name) if stays else {}
        freed = [f"address {each}" for node, each in record.addresses.items() if node not in kept]
        for key in freed if stays else [*freed, f"vni {record.vni}"]:
            if concerned := [node for node in before.topology.slices[name].members if node in draft.members]:
                draft.holds[key] = Hold(nodes=concerned, revision=revision)
        if stays and freed:
            _update(draft, name, addresses=kept)


def _give_vnis(draft: State, edited: list[str]) -> None:
    taken = {record.vni for record in draft.slices.values()}
    rotation = itertools.chain(VNIS[draft.head.last_vni :], VNIS)
    free = (vni for vni in rotation if vni not in taken and f"vni {vni}" not in draft.holds)
    for name in edited:
        if not draft.slices[name].vni:
            _update(draft, name, vni=(vni := next(free)))
            draft.update_head(last_vni=vni)


def _give_addresses(view: View) -> Iterator[Problem]:
    draft = view.state
    for node, names in view.slices_on.items():
        if not (pool := view.topology.nodes[node].tunnel_pool):
            continue
        taken = {draft.slices[name].addresses.get(node) for name in names}
        every = (pool[offset] for offset in usable_addresses(pool.num_addresses))
        free = (each for each in every if each not in taken and f"address {each}" not in draft.holds)
        for name in names:
            if node in draft.slices[name].addresses or len(view.topology.slices[name].members) < 2:
                continue
            if address := next(free, None):
                _update(draft, name, addresses=draft.slices[name].addresses | {node: address})
            else:
                waits = "its freed addresses wait until every node has applied their deletion"
                yield Clash(("slices", name), f"the pool of {node} is full: {waits}; try again, or widen it")
