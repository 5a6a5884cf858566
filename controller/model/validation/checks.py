"""Runs the rules that involve more than one key. They apply to a file alone, and to the fabric after any change."""

from collections.abc import Iterable, Iterator, Mapping

from pqslice.common.errors import Problem
from pqslice.controller.model.topology import MAX_SLICES, Ovn, Ports, Tenant, Topology
from pqslice.controller.model.validation import crypto_policy, node_checks, slice_checks
from pqslice.controller.model.validation.claims import Claims
from pqslice.controller.model.validation.known_names import KnownNames, describe_unknown_node
from pqslice.controller.model.validation.slice_change import SliceChange
from pqslice.controller.model.values import MAX_NODES

# The pairs of keys under `ports` that are ports of the same transport protocol.
_PORTS_THAT_MUST_DIFFER = [("vxlan", "esp"), ("clients", "esp"), ("clients", "vxlan"), ("clients", "channel")]


def check_topology(topology: Topology, invalid_nodes: Iterable[str] = ()) -> Iterator[Problem]:
    """Checks a whole resolved topology.

    `invalid_nodes` names the nodes that were declared, but were left out of `topology` because of their own errors.
    """
    node_names = KnownNames({*topology.nodes, *invalid_nodes})
    yield from check_counts(len(topology.nodes), len(topology.slices))
    yield from check_fabric(topology, node_names)
    yield from check_tenants(topology.tenants, node_names)
    new_slices = (SliceChange.between(name, None, slice_) for name, slice_ in topology.slices.items())
    yield from check_slices(new_slices, topology, node_names, Claims())


def check_fabric(topology: Topology, node_names: KnownNames) -> Iterator[Problem]:
    """Checks the nodes and the fabric-wide keys."""
    yield from node_checks.check_nodes(topology.nodes)
    yield from _check_ports(topology.ports)
    yield from _check_links(topology, node_names)
    yield from crypto_policy.check_profile(topology)
    if topology.ovn:
        yield from _check_ovn(topology.ovn)
    yield from slice_checks.check_settings(("defaults",), topology.defaults, topology)


def check_slices(
    changes: Iterable[SliceChange], topology: Topology, node_names: KnownNames, claims: Claims | None
) -> Iterator[Problem]:
    """Checks what is new in these slices, in their order. What has not changed has passed before.

    `claims` has what all slices take, without what these changes have released. It gains what the changes take.
    It is None if the slices are known not to clash.
    """
    for change in changes:
        if change.new:
            endpoints = change.new_endpoints if change.has_same_settings else None
            yield from slice_checks.check_slice(("slices", change.name), change.new, topology, node_names, endpoints)
            if claims is not None:
                yield from claims.take(change, topology.nodes)


def check_counts(node_count: int, slice_count: int) -> Iterator[Problem]:
    """Checks the number of nodes and of slices."""
    if node_count > MAX_NODES:
        yield Problem(("nodes",), f"{node_count:,} are over the limit of {MAX_NODES:,}")
    if slice_count > MAX_SLICES:
        yield Problem(("slices",), f"{slice_count:,} are over the limit of {MAX_SLICES:,}")


def _check_ports(ports: Ports) -> Iterator[Problem]:
    for key, other_key in _PORTS_THAT_MUST_DIFFER:
        if getattr(ports, key) == getattr(ports, other_key):
            yield Problem(("ports", key), f"must differ from `{other_key}`")


def _check_links(topology: Topology, node_names: KnownNames) -> Iterator[Problem]:
    device_names = set(node_names.names)
    devices = KnownNames(device_names)
    for index, switch in enumerate(topology.switches):
        if switch in devices:
            yield Problem(("switches", index), f"`{switch}` already names a node or switch; rename one")
        device_names.add(switch)

    linked_pairs = set()
    for index, link in enumerate(topology.links):
        path = ("links", index, "between")
        ends = frozenset(link.between)
        for end in sorted(ends - device_names):
            cure = devices.suggestion(end) or "; declare it"
            yield Problem(path, f"there is no node or switch `{end}`{cure}")
        if len(ends) == 1:
            yield Problem(path, "a link needs two different ends")
        elif ends in linked_pairs:
            yield Problem(path, "these two are already linked; declare one link with the summed capacity")
        linked_pairs.add(ends)


def _check_ovn(ovn: Ovn) -> Iterator[Problem]:
    uses_tls = any(remote.startswith("ssl:") for remote in ovn.northbound + ovn.southbound)
    if uses_tls and not ovn.tls:
        yield Problem(("ovn",), "an ssl: address needs `tls`, with `certificate`, `key` and `ca`")


def check_tenants(tenants: Mapping[str, Tenant], node_names: KnownNames) -> Iterator[Problem]:
    """Checks that the tenants' ports are on nodes that exist."""
    for name, tenant in tenants.items():
        for node in tenant.ports:
            if node not in node_names:
                yield Problem(("tenants", name, "ports", node), describe_unknown_node(node, node_names))
