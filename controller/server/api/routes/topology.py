"""Routes that export the topology and apply a topology file."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse

from pqslice.common.errors import BadInput, Conflict
from pqslice.controller.model.parsing.reader import input_error, topology_from_document
from pqslice.controller.model.parsing.writer import to_yaml
from pqslice.controller.model.topology import Topology
from pqslice.controller.server.api import bodies
from pqslice.controller.server.api.openapi import JSON, YAML, errors, request_body
from pqslice.controller.server.api.parameters import NAME_PATTERN
from pqslice.controller.server.api.roles import Admin, AdminOrViewer
from pqslice.controller.server.api.schemas import TOPOLOGY_EXAMPLE, Applied
from pqslice.controller.server.api.write_options import Options, revision_etag
from pqslice.controller.server.intent import edits
from pqslice.controller.server.service import Outcome, Service
from pqslice.controller.server.store.state import State

router = APIRouter(tags=["Topology"])


@router.get(
    "/topology", operation_id="export_topology", response_model=Topology, responses={200: {"content": {YAML: {}}}}
)
async def export_topology(
    call: AdminOrViewer,
    file: Annotated[
        str | None,
        Query(pattern=NAME_PATTERN, description="Export only the tenants and slices that this topology file manages"),
    ] = None,
    output_format: Annotated[
        Literal["json", "yaml"] | None, Query(alias="format", description="By default the `Accept` header decides")
    ] = None,
) -> Response:
    """Returns the intent as a topology file."""
    state = call.service.state
    topology = edits.export(state, file)
    headers = {"ETag": revision_etag(state)}
    if output_format is None:
        accepted_types = call.request.headers.get("accept", "")
        output_format = "yaml" if "yaml" in accepted_types else "json"
    if output_format == "yaml":
        return Response(to_yaml(topology), headers=headers, media_type=YAML)
    return JSONResponse(topology, headers=headers)


@router.put(
    "/topology",
    operation_id="apply_topology",
    response_model=Applied,
    responses=errors(409, 412, 413, 503)
    | {202: {"model": Applied, "description": "The file is stored, but not all of it was up when `wait` ran out"}},
    openapi_extra=request_body(Topology, TOPOLOGY_EXAMPLE, JSON, YAML),
)
async def apply_topology(
    call: Admin,
    options: Options,
    prune: Annotated[bool, Query(description="Delete the entries that the file manages but no longer has")] = False,
) -> Response:
    """Applies a topology file, either completely or not at all.

    The request changes only the entries that this file manages, unless `adopt` is set. With `wait`, the reply comes
    once the file's nodes and slices are up.
    """
    service = call.service
    document, topology = await bodies.read_document(call, lambda body: (body, topology_from_document(body)))

    def edit(draft: State) -> list[str]:
        options.check_revision(draft)
        return edits.apply_topology(draft, topology, prune=prune, adopt=options.adopt)

    try:
        outcome = await call.change("topology.apply", topology.name, edit, dry_run=options.dry_run)
    except BadInput as error:
        is_about_the_file = type(error) in (BadInput, Conflict)
        if is_about_the_file:
            raise input_error(error.problems, document) from None  # adds the line numbers
        raise

    applied = Applied.of(
        outcome, dry_run=options.dry_run, stored_revision=service.state.revision, unpruned=outcome.result
    )
    is_up = await options.wait_for_each(call, _conditions_of_file(service, topology, outcome))
    headers = {"ETag": f'"{applied.revision}"'}
    return JSONResponse(applied.model_dump(mode="json"), 200 if is_up else 202, headers)


def _conditions_of_file(
    service: Service, topology: Topology, outcome: Outcome[list[str]]
) -> Iterator[Callable[[], bool]]:
    """What must hold for a topology file to be up: the nodes have applied it, and its slices and nodes are up."""
    yield partial(service.have_applied_unless_away, {*topology.nodes, *outcome.affected_nodes}, outcome.state.revision)
    for name in topology.slices:
        yield partial(_is_slice_up, service, name)
    for name in topology.nodes:
        yield partial(_is_node_up, service, name)


def _is_slice_up(service: Service, name: str) -> bool:
    """A slice that has been deleted since is not waited for."""
    return name not in service.state.slices or service.health.is_as_expected(name)


def _is_node_up(service: Service, name: str) -> bool:
    node = service.health.node(name)
    return node is None or node.state == "up" or node.is_away
