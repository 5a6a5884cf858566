"""What each kind of request does to a draft. Pure. `allocation.settle` then checks and completes it."""

import secrets
from collections.abc import Iterator
from typing import Any

from pqslice.common.errors import Clash, Conflict, Problem
from pqslice.controller.server.state import ONLY, OVN, FabricRecord, NodeRecord, SliceRecord, State
from pqslice.controller.topology.model import AUTO, Fabric, Json, Slice, Topology, in_reading_order
from pqslice.controller.topology.reader import refusal

API = "api"


def _not_ours(path: tuple[str, ...], owner: str) -> Clash:
    return Clash(path, f"is managed by {owner}; change it there, or take it over with --adopt (?adopt=true)")


def put_slice(draft: State, name: str, spec: Slice, owner: str, adopt: bool) -> None:
    record, defaults = draft.slices.get(name), draft.shared.spec.defaults
    if record is None:
        draft.slices[name] = SliceRecord(id=secrets.token_hex(16), spec=spec, managed_by=owner)
        return
    if record.spec.resolved(defaults).canonical() == spec.resolved(defaults).canonical():
        if adopt and record.managed_by != owner:
            draft.slices[name] = record.model_copy(update={"managed_by": owner, "spec": spec})
        return
    if record.managed_by != owner and not adopt:
        raise Conflict([_not_ours(("slices", name), record.managed_by)])
    moved: Json = {} if spec.ovn == record.spec.ovn else {"chassis": []}
    still_auto = {key for key, each in spec.endpoints.items() if each.port == AUTO} & record.ports.keys()
    ports = {
        key: record.ports[key] for key in still_auto if spec.endpoints[key].node == record.spec.endpoints[key].node
    }
    draft.slices[name] = record.model_copy(update={"spec": spec, "managed_by": owner, "ports": ports, **moved})


def delete_slice(draft: State, name: str, owner: str, adopt: bool) -> None:
    if draft.slices[name].managed_by != owner and not adopt:
        raise Conflict([_not_ours(("slices", name), draft.slices[name].managed_by)])
    del draft.slices[name]


def demand_rekey(draft: State, name: str) -> None:
    draft.slices[name] = draft.slices[name].model_copy(update={"rekey_demand": draft.revision + 1})


def remove_node(draft: State, name: str, force: bool) -> None:
    """Its key is no longer listed, so its peers close their channels to it."""
    users = sorted(key for key, record in draft.slices.items() if name in record.members)
    if users and not force:
        raise Conflict(f"{name} has endpoints in {', '.join(users[:5])}; remove them, or pass --force (?force=true)")
    for key in users:
        record = draft.slices[key]
        is_hub = record.spec.resolved(draft.shared.spec.defaults).hub == name
        # Without their hub the spokes must not start to reach each other, so they go too.
        endpoints = {} if is_hub else {k: each for k, each in record.spec.endpoints.items() if each.node != name}
        changes: Json = {"endpoints": endpoints} | ({"connectivity": "mesh", "hub": None} if is_hub else {})
        changes |= _without_attachments(record.spec, name, is_hub)
        ports = {k: port for k, port in record.ports.items() if k in endpoints}
        draft.slices[key] = record.model_copy(update={"spec": record.spec.model_copy(update=changes), "ports": ports})
    _forget_node(draft, name)


def _without_attachments(spec: Slice, node: str, is_hub: bool) -> Json:
    changes: Json = {}
    if spec.gateways:
        changes["gateways"] = {key: each for key, each in spec.gateways.items() if each.node != node and not is_hub}
    if clients := spec.clients:
        members = {key: each for key, each in clients.members.items() if each.node != node}
        changes["clients"] = (
            None if is_hub or clients.gateway == node else clients.model_copy(update={"members": members})
        )
    return changes


def _forget_node(draft: State, name: str) -> None:
    draft.nodes.pop(name, None)
    draft.members.pop(name, None)
    for key, record in list(draft.slices.items()):
        if name in record.chassis:
            draft.slices[key] = record.model_copy(update={"chassis": [each for each in record.chassis if each != name]})
    draft.tokens = {key: token for key, token in draft.tokens.items() if (token.role, token.name) != ("join", name)}
    shared = draft.shared.spec.declared()
    if "links" in shared:
        shared["links"] = [link for link in shared["links"] if name not in link["between"]]
    for tenant in shared.get("tenants", {}).values():
        tenant.get("ports", {}).pop(name, None)
    if shared != draft.shared.spec.declared():
        draft.fabric[ONLY] = draft.shared.model_copy(update={"spec": Fabric.model_validate(shared)})


def apply_topology(draft: State, topology: Topology, prune: bool, adopt: bool) -> list[str]:
    """Returns what the file once declared and no longer does, unless that was pruned."""
    owner = f"file:{topology.name}"
    old_nodes = [name for name, each in draft.nodes.items() if each.managed_by == owner and name not in topology.nodes]
    old_slices = [
        name for name, each in draft.slices.items() if each.managed_by == owner and name not in topology.slices
    ]
    problems = list(_apply_fabric(draft, topology, owner, adopt, [] if prune else old_nodes))
    for name, node in topology.nodes.items():
        record = draft.nodes.get(name)
        differs = record is None or record.spec.resolved() != node.resolved()
        if record and record.managed_by != owner and not adopt:
            problems += [_not_ours(("nodes", name), record.managed_by)] if differs else []
        elif differs or (record and record.managed_by != owner):
            draft.nodes[name] = NodeRecord(spec=node, managed_by=owner)
    for name, spec in topology.slices.items():
        try:
            put_slice(draft, name, spec, owner, adopt)
        except Conflict as conflict:
            problems += conflict.problems
    for name in old_slices if prune else ():
        del draft.slices[name]
    for name in old_nodes if prune else ():
        if user := next((key for key, record in draft.slices.items() if name in record.spec.nodes), None):
            problems.append(Clash(("nodes",), f"{name} cannot be pruned while the slice {user} has an endpoint on it"))
        _forget_node(draft, name)
    if problems:
        raise refusal(problems)
    return [] if prune else [*(f"node {name}" for name in old_nodes), *(f"slice {name}" for name in old_slices)]


def _apply_fabric(
    draft: State, topology: Topology, owner: str, adopt: bool, kept_nodes: list[str]
) -> Iterator[Problem]:
    shared, blank = draft.shared, Fabric()
    wanted: dict[str, Any] = {key: getattr(topology, key) for key in Fabric.model_fields}
    if kept_nodes and shared.owners.get("links") == owner:
        # A node that is not pruned keeps its way into the network.
        declared, known = {frozenset(link.between) for link in topology.links}, {*topology.nodes, *topology.switches}
        kept = [link for link in shared.spec.links if not known.issuperset(link.between)]
        wanted["links"] = [*topology.links, *(link for link in kept if frozenset(link.between) not in declared)]
        wanted["switches"] = [*topology.switches, *(each for each in shared.spec.switches if each not in known)]
    values, owners = dict[str, Any](), dict(shared.owners)
    for key, value in wanted.items():
        is_silent, differs = _same(key, value, getattr(blank, key)), not _same(key, value, getattr(shared.spec, key))
        if owners.get(key, owner) != owner and (is_silent or not adopt):
            if differs and not is_silent:
                yield _not_ours((key,), owners[key])
            continue
        owners.pop(key, None)
        owners |= {} if is_silent else {key: owner}
        values |= {key: value} if differs else {}
    if values or owners != shared.owners:
        draft.fabric[ONLY] = FabricRecord(spec=shared.spec.model_copy(update=values), owners=owners)


def _same(key: str, one: Any, other: Any) -> bool:
    return Fabric.model_construct(**{key: one}).canonical() == Fabric.model_construct(**{key: other}).canonical()


def merge_patch(target: Any, patch: Any) -> Any:
    """RFC 7396."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def export(state: State, only: str | None = None) -> Json:
    """Everything that was declared, or with `only` the nodes, the shared keys and that file's slices."""
    owners = [record.managed_by for record in state.nodes.values()]
    name = only or (max(sorted(owners), key=owners.count).removeprefix("file:") if owners else "pqslice")
    slices = {key: each for key, each in state.slices.items() if not only or each.managed_by == f"file:{only}"}
    slices = {key: each for key, each in slices.items() if each.managed_by != OVN}
    return in_reading_order(
        {key: value for key, value in state.shared.spec.declared().items() if value}
        | {"version": 1, "name": name}
        | {"nodes": {key: record.spec.declared() for key, record in sorted(state.nodes.items())}}
        | {"slices": {key: record.spec.declared() for key, record in sorted(slices.items())}}
    )
