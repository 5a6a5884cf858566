"""Checks whether the fabric can accept a changed draft. No I/O.

The checks of a topology as such are in `model/validation`. This module runs them on only what has changed, and
adds the checks that need the stored state, such as what the nodes have reported.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from pqslice.common.errors import Clash, Problem
from pqslice.common.incremental import changed_keys
from pqslice.controller.model.parsing.reader import input_error, limit_problems
from pqslice.controller.model.validation import crypto_policy, host_addresses, internal_subnets, slice_checks
from pqslice.controller.model.validation.admission import admit
from pqslice.controller.model.validation.checks import check_counts, check_fabric, check_slices, check_tenants
from pqslice.controller.model.validation.claims import Claims
from pqslice.controller.model.validation.known_names import KnownNames
from pqslice.controller.model.validation.slice_change import SliceChange
from pqslice.controller.server.intent import attachments, cordons, slice_mtu, tenant_permissions
from pqslice.controller.server.intent.view import View
from pqslice.controller.server.store.state import State
from pqslice.pqc.primitives.suite import Algorithms


def raise_if_any(problems: Iterable[Problem]) -> None:
    """Raises one error that lists the first few problems, if there are any."""
    if first_problems := limit_problems(problems):
        raise input_error(first_problems)


def check_draft(
    before: View,
    view: View,
    changes: Mapping[str, SliceChange],
    *,
    edited: list[str],
    tenant: str | None,
    has_clashes: bool,
) -> None:
    """Raises if the fabric cannot accept `view.state`, which is a draft. Also pins the MTUs of the draft's new slices.

    `edited` names the slices whose own records are new or edited. `changes` also has the deleted ones, and those that
    depend on something else that has changed. `tenant` is set if a tenant's own token makes the change.
    `has_clashes` says that building the view has met a clash, for which a slice must now be blamed.
    """
    # Slices are checked in order. With the edited ones last, a conflict is blamed on the slice that has just changed.
    edited_names = set(edited)
    in_order = sorted(changes.values(), key=lambda change: change.name in edited_names)
    claims = before.claims.copy()
    for change in in_order:
        claims.release(change, before.underlay)
    raise_if_any(_check_rules(before, view, in_order, claims if has_clashes else None))
    _admit(before, view, [change for change in in_order if change.new and not change.only_endpoints], claims)

    if tenant:
        tenant_permissions.check_outcome(before, view, in_order, tenant)
    raise_if_any(crypto_policy.check_enrolled_identities(view.topology, _identities_to_check(before, view)))
    raise_if_any(itertools.chain.from_iterable(map(host_addresses.check_new_addresses, in_order)))
    raise_if_any(_new_subnet_overlaps(view, in_order))
    raise_if_any(attachments.check_outcome(before, view, in_order))
    raise_if_any(cordons.check_nothing_is_added(view.state, in_order))


def _check_rules(before: View, view: View, changes: list[SliceChange], claims: Claims | None) -> Iterator[Problem]:
    """Validates what has changed. Everything else has passed before, and counts only by what it claims."""
    topology = view.topology
    node_names = KnownNames(topology.nodes)
    yield from check_counts(len(topology.nodes), len(topology.slices))
    if view.has_same_fabric_as(before):
        changed = changed_keys(before.topology.tenants, topology.tenants)
        yield from check_tenants(
            {name: topology.tenants[name] for name in changed if name in topology.tenants}, node_names
        )
    else:
        yield from check_fabric(topology, node_names)
        yield from check_tenants(topology.tenants, node_names)
        fully_checked = {change.name for change in changes if not change.has_same_settings}
        for name in _slices_that_depend_on_the_fabric(before, view):
            if name not in fully_checked:
                yield from slice_checks.check_slice(("slices", name), topology.slices[name], topology, node_names)
    yield from check_slices(changes, topology, node_names, claims)


def _slices_that_depend_on_the_fabric(before: View, view: View) -> Iterator[str]:
    """After a change of the nodes or the fabric-wide keys, the slices that may be invalid although unchanged."""
    is_new_profile = view.topology.profile != before.topology.profile
    has_lost_nodes = not before.topology.nodes.keys() <= view.topology.nodes.keys()
    for name, spec in view.topology.slices.items():
        if is_new_profile or spec.ovn or spec.clients or spec.gateways or (spec.hub and has_lost_nodes):
            yield name


def _admit(before: View, view: View, reshaped: list[SliceChange], claims: Claims) -> None:
    """Raises unless the underlay and the NICs have room for these slices, whose tunnels or settings may be new."""
    if not reshaped:
        return
    slices = {change.name: view.topology.slices[change.name] for change in reshaped}
    slice_mtu.pin_mtus(view, slices, before)
    uplink_mtus = {
        name: slice_mtu.uplink_mtus_to_check(before, view, name) for name, spec in slices.items() if spec.mtu
    }
    problems = itertools.chain(
        admit(view.topology.model_copy(update={"slices": slices}), uplink_mtus, (view.underlay, claims.booked)),
        slice_mtu.check_pinned_mtus(before, view, slices),
        _overfull_nics(before, view, slices),
    )
    raise_if_any(problems)


def _overfull_nics(before: View, view: View, slice_names: Iterable[str]) -> Iterator[Problem]:
    """Reports each node of these slices that gains tunnels and would then have more than its NIC can offload."""
    last_slice_by_node = {node: name for name in slice_names for node in view.topology.slices[name].members}
    for node, slice_name in last_slice_by_node.items():
        limit = view.facts[node].max_tunnels if node in view.facts else None
        count = view.claims.tunnels[node]
        if limit and count > limit and count > before.claims.tunnels[node]:
            cause = f"{node} would have {count:,} tunnels, and its card holds {limit:,} with room to rekey"
            yield Clash(("slices", slice_name), f"{cause}; use fewer", message_for_tenant=f"{node} is full")


def _new_subnet_overlaps(view: View, changes: list[SliceChange]) -> Iterator[Problem]:
    """Reports each new or changed internal endpoint whose subnet overlaps another slice's on the same node.

    An overlap that is already stored does not block other changes. The node leaves the later slice's port unbound.
    """
    for change in changes:
        for name, endpoint in change.new_endpoints.items():
            if endpoint.type == "internal":
                other_slices = (other for other in view.slices_on[endpoint.node] if other != change.name)
                yield from internal_subnets.check_endpoint(view.topology, change.name, name, other_slices)


def _identities_to_check(before: View, view: View) -> dict[str, Algorithms]:
    """Every enrolled key if the policy has changed, and otherwise only the nodes' new keys."""
    if view.topology.identities != before.topology.identities:
        return _identity_algorithms(view.state)
    members = view.state.members
    changed = changed_keys(before.state.members, members)
    return {name: members[name].identity_algorithms for name in changed if name in members}


def _identity_algorithms(state: State) -> dict[str, Algorithms]:
    """The signature algorithms of every enrolled key, by the node's name or by "SLICE/CLIENT"."""
    algorithms = {name: member.identity_algorithms for name, member in state.members.items()}
    for slice_name, record in state.slices.items():
        for name, client in record.seats.items():
            if client.fingerprint:
                algorithms[f"{slice_name}/{name}"] = Algorithms.from_fingerprint(client.fingerprint)
    return algorithms
