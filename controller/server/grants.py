"""What a tenant's own token may put in a slice. Pure."""

from pqslice.common.errors import Forbidden, Problem
from pqslice.controller.server.state import State
from pqslice.controller.topology.model import AUTO, Slice, Tenant


def confine(state: State, name: str, spec: Slice, tenant: str | None) -> Slice:
    """Returns the slice as the tenant's. An endpoint that an operator placed may stay where it is."""
    old = state.slices[name].spec.endpoints if name in state.slices else {}
    granted = state.shared.spec.tenants.get(tenant or "", Tenant()).ports
    path, problems = ("slices", name), []
    if spec.tenant not in (None, tenant):
        problems.append(Problem((*path, "tenant"), f"must be your own, {tenant}"))
    if spec.ovn != (state.slices[name].spec.ovn if name in state.slices else None):
        problems.append(Problem((*path, "ovn"), "only an operator may choose a logical switch"))
    for key in ("clients", "gateways"):
        if getattr(spec, key) != (getattr(state.slices[name].spec, key) if name in state.slices else None):
            problems.append(
                Problem((*path, key), "only an operator may open a slice to the outside; leave it as it is")
            )
    for key, endpoint in spec.endpoints.items():
        if endpoint == old.get(key):
            continue
        ports = granted.get(endpoint.node, [])
        stays = key in old and all(
            getattr(old[key], f) == getattr(endpoint, f) for f in ("node", "port", "vlan", "type")
        )
        if endpoint.type == "internal":
            problems.append(
                Problem((*path, "endpoints", key, "type"), "only an operator may put a node itself in a slice")
            )
        elif not (stays or endpoint.port in ports or (endpoint.port == AUTO and ports)):
            not_yours = f"{endpoint.port} on {endpoint.node} is not granted to {tenant}; ask the operator"
            problems.append(Problem((*path, "endpoints", key, "port"), not_yours))
    if spec.hub and spec.hub not in spec.members:
        problems.append(Problem((*path, "hub"), "must be a node where the slice has an endpoint"))
    if problems:
        raise Forbidden(problems)
    return spec.model_copy(update={"tenant": tenant})
