"""Turns an edited draft into the next revision: checks it, and allocates VFs, VNIs and addresses. No I/O."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from pqslice.common.errors import Clash, Problem
from pqslice.common.incremental import changed_keys
from pqslice.controller.model.validation.claims import usable_offsets
from pqslice.controller.server.intent import (
    address_allocation,
    attachments,
    client_records,
    draft_checks,
    quarantine,
    removal_records,
    vf_allocation,
)
from pqslice.controller.server.intent.draft_checks import raise_if_any
from pqslice.controller.server.intent.view import View
from pqslice.controller.server.store.state import State

# The highest 64 VNIs are left to the nodes, for ports that only send.
VNIS = range(1, (1 << 24) - 64)


def check_and_complete(
    before: View, draft: State, applied: Mapping[str, int], tenant: str | None = None, *, is_attachment: bool = False
) -> View:
    """Checks an edited draft and completes it as the next revision. Raises if the fabric cannot accept the draft.

    `before` is the view of the state that the draft was copied from. `applied` has the revision that each node has
    applied, where that is known. `tenant` is set if a tenant's own token makes the change. `is_attachment` is set if a
    node attaches or detaches a port.

    Returns the view of the completed draft.
    """
    revision = before.state.revision + 1
    _reset_slices_with_new_tenant(before, draft)
    attachments.evict_unwanted(before, draft)
    changed = changed_keys(before.state.slices, draft.slices)  # new, edited or deleted
    edited = [name for name in changed if name in draft.slices]  # new or edited
    raise_if_any(client_records.assign_addresses(draft, edited))  # the assignments happen as this is iterated
    client_records.delete_orphaned_tokens(before.state, draft, changed)

    view = View(draft, before)
    changes = view.slice_changes_since(before, include_reported=False)
    records_before_allocation = [draft.slices[name] for name in edited]
    raise_if_any(vf_allocation.assign_vfs(before, view, changes, granted_only=bool(tenant)))
    if is_attachment:
        vf_allocation.forget_detached_ports(draft, changes.values())
    quarantine.release_applied(draft, applied)
    raise_if_any(address_allocation.assign_addresses(before.state, draft, changes.values(), revision))
    has_clashes = view.has_new_clashes
    if records_before_allocation != [draft.slices[name] for name in edited]:
        view = View(draft, view)
        has_clashes |= view.has_new_clashes
        changes = view.slice_changes_since(before, include_reported=False)
    draft_checks.check_draft(before, view, changes, edited=edited, tenant=tenant, has_clashes=has_clashes)

    # A slice in which only endpoints have changed has the same tunnels as before.
    reshaped = [name for name, change in changes.items() if not change.only_endpoints]
    quarantine.add_freed_vnis_and_addresses(before, view, reshaped, revision)
    _clear_ovn_records_if_unused(draft)
    quarantine.add_revoked_keys(before, draft, revision)
    removal_records.record_removals(before, draft, changed, revision)

    _allocate_vnis(draft, edited)
    raise_if_any(_allocate_tunnel_addresses(view, [name for name in reshaped if name in draft.slices]))
    for name, change in changes.items():
        is_same_record = draft.slices.get(name) is before.state.slices.get(name)
        if change.new and (not is_same_record or change.old != change.new):
            if not is_attachment:
                _set_settings_revision(before.state, draft, name)
            _set_revision(draft, name, revision, is_attachment=is_attachment)
    if is_attachment:
        draft.update_head(only_attachments_between=(before.state.edit_revision, revision))
    draft.update_head(revision=revision)
    view.follow_allocations()
    return view


def _set_settings_revision(before: State, draft: State, slice_name: str) -> None:
    """Keeps the slice's ETag through a change that leaves its settings alone, such as a rekey or an enrolment."""
    old_record = before.slices.get(slice_name)
    record = draft.slices[slice_name]
    has_same_settings = (
        old_record is not None
        and record.spec is old_record.spec
        and record.managed_by == old_record.managed_by
        and draft.fabric_record == before.fabric_record  # it has the defaults
    )
    settings_edited_at = record.settings_revision if has_same_settings else None
    if settings_edited_at != record.settings_edited_at:
        draft.update_slice(slice_name, settings_edited_at=settings_edited_at)


def _set_revision(draft: State, slice_name: str, revision: int, *, is_attachment: bool) -> None:
    record = draft.slices[slice_name]
    if is_attachment:
        draft.update_slice(slice_name, edited_at=record.edit_revision)
    elif record.edited_at:
        draft.update_slice(slice_name, edited_at=None)
    draft.update_slice(slice_name, revision=revision)


def _reset_slices_with_new_tenant(before: View, draft: State) -> None:
    """Revokes the clients of each slice that leaves its tenant, and makes operators the authors of the whole slice.

    The old tenant's clients, and its tokens for enrolling more, must not give access to the new tenant's slice.
    """
    defaults = draft.fabric_record.spec.defaults
    if defaults.tenant != before.topology.defaults.tenant:
        candidates = list(draft.slices)
    else:
        candidates = changed_keys(before.state.slices, draft.slices)
    for name in candidates:
        if name not in before.topology.slices or name not in draft.slices:
            continue
        old_tenant = before.topology.slices[name].tenant
        if old_tenant and old_tenant != draft.slices[name].spec.resolved(defaults).tenant:
            client_records.revoke_all(draft, name)
            draft.update_slice(name, said_by_operators=None)


def _clear_ovn_records_if_unused(draft: State) -> None:
    """Once `ovn` has left the topology, no slice has a switch, and no synchroniser runs that could clear these."""
    if draft.fabric_record.spec.ovn is None:
        draft.ovn.clear()
        draft.switches.clear()


def _allocate_vnis(draft: State, slice_names: list[str]) -> None:
    """Gives a VNI to each slice that has none. VNIs are taken in rotation, which delays reusing a freed one."""
    in_rotation = itertools.chain(VNIS[draft.head.last_vni :], VNIS)
    unused = (vni for vni in in_rotation if not draft.slices_by_vni[vni])
    free_vnis = (vni for vni in unused if quarantine.vni_key(vni) not in draft.holds)
    vni = None
    for name in slice_names:
        if not draft.slices[name].vni:
            vni = next(free_vnis)
            draft.update_slice(name, vni=vni)
    if vni:
        draft.update_head(last_vni=vni)


def _allocate_tunnel_addresses(view: View, slice_names: list[str]) -> Iterator[Problem]:
    """Gives each slice an address from the `tunnel_pool` of each of its nodes that has a pool."""
    draft = view.state
    for node, names in _slices_without_address(view, slice_names).items():
        pool = view.topology.nodes[node].tunnel_pool
        if not pool:
            continue
        # Offsets into the pool are much cheaper to compare than address objects.
        first_address = int(pool.network_address)
        taken_offsets = set()
        for name in view.slices_on[node]:
            if address := draft.slices[name].addresses.get(node):
                taken_offsets.add(int(address) - first_address)
        unused = (pool[offset] for offset in usable_offsets(pool.num_addresses) if offset not in taken_offsets)
        free_addresses = (address for address in unused if quarantine.address_key(address) not in draft.holds)

        for name in names:
            if address := next(free_addresses, None):
                draft.update_slice(name, addresses=draft.slices[name].addresses | {node: address})
            else:
                cause = "its freed addresses wait until every node has applied their deletion"
                yield Clash(("slices", name), f"the pool of {node} is full: {cause}; try again, or widen it")


def _slices_without_address(view: View, slice_names: list[str]) -> dict[str, list[str]]:
    """For each node of these slices, the slices that have no tunnel address on that node yet."""
    by_node: dict[str, list[str]] = defaultdict(list)
    for name in slice_names:
        nodes = view.topology.slices[name].members
        if len(nodes) < 2:  # such a slice has no tunnel
            continue
        for node in nodes:
            if node not in view.state.slices[name].addresses:
                by_node[node].append(name)
    return by_node
