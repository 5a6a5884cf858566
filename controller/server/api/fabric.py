"""Routes for the topology, nodes and tokens."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import JSONResponse

from pqslice.common.errors import BadInput, Clash, Conflict, NotFound, Problem, printable
from pqslice.common.secret import Secret
from pqslice.controller.join_tokens import JoinToken
from pqslice.controller.server import edits, tokens
from pqslice.controller.server.api import problems
from pqslice.controller.server.api.requests import Admin, Anyone, Operator, Options, Pages, as_json, body
from pqslice.controller.server.api.shapes import TOPOLOGY_EXAMPLE, Applied, Identity, NewToken, Page, TokenInfo
from pqslice.controller.server.state import State, Token
from pqslice.controller.topology.model import Json, Tenant, Topology
from pqslice.controller.topology.reader import from_document, read_section, refusal
from pqslice.controller.topology.values import NAME
from pqslice.controller.topology.writer import to_yaml

router = APIRouter()

YAML = "application/yaml"
NodeName = Annotated[str, Path(pattern=f"^{NAME}$", examples=["dpu-a"])]


@router.get("/topology", tags=["Topology"], response_model=Topology, responses={200: {"content": {YAML: {}}}})
async def export_topology(
    call: Operator,
    file: Annotated[str | None, Query(pattern=f"^{NAME}$", description="Only the slices of this file")] = None,
    form: Annotated[Literal["json", "yaml"] | None, Query(alias="format", description="Default: by `Accept`")] = None,
) -> Response:
    state = call.service.state
    topology, headers = edits.export(state, file), {"ETag": f'"{state.revision}"'}
    if form == "yaml" or (form is None and "yaml" in call.request.headers.get("accept", "")):
        return Response(to_yaml(topology), headers=headers, media_type=YAML)
    return JSONResponse(topology, headers=headers)


@router.put(
    "/topology",
    tags=["Topology"],
    response_model=Applied,
    responses=problems.documented(409, 412, 413, 503)
    | {202: {"model": Applied, "description": "Stored, but not all up"}},
    openapi_extra=body("Topology", TOPOLOGY_EXAMPLE, "application/json", YAML),
)
async def apply_topology(
    call: Admin,
    options: Options,
    prune: Annotated[bool, Query(description="Delete what the file no longer has")] = False,
) -> Response:
    """All or nothing. It touches only what this file manages, unless `adopt` is set."""
    service, (parsed, topology) = call.service, await call.read(lambda parsed: (parsed, from_document(parsed)))

    def edit(draft: State) -> list[str]:
        options.check(f'"{draft.revision}"')
        return edits.apply_topology(draft, topology, prune, options.adopt)

    try:
        outcome = await service.change(call.caller, "topology.apply", topology.name, edit, options.dry_run)
    except BadInput as error:
        raise (refusal(error.problems, parsed) if type(error) in (BadInput, Conflict) else error) from None

    def is_up() -> bool:
        if not service.have_applied({*topology.nodes, *outcome.concerned}, outcome.state.revision):
            return False
        status = service.status
        states = {each.state for each in status.slices if each.name in topology.slices}
        states |= {each.state for each in status.nodes if each.name in topology.nodes}
        return states <= {"up"}

    applied = Applied(
        changed=bool(outcome.changes),
        dry_run=options.dry_run,
        revision=service.state.revision if options.dry_run else outcome.state.revision,
        changes=outcome.changes,
        unpruned=outcome.result,
    )
    code = 200 if await options.settled(service, is_up) else 202
    return JSONResponse(applied.model_dump(mode="json"), code, {"ETag": f'"{applied.revision}"'})


@router.delete(
    "/nodes/{name}", tags=["Nodes"], status_code=204, responses=problems.documented(404, 409, 412, 503) | {202: {}}
)
async def remove_node(
    call: Admin,
    options: Options,
    name: NodeName,
    force: Annotated[bool, Query(description="Remove its endpoints too")] = False,
) -> Response:
    """Revokes its key: its peers close their channels to it and delete the SAs."""

    def edit(draft: State) -> None:
        if name not in draft.nodes and name not in draft.members:
            raise NotFound(f"there is no node `{name}`; `pqslice node list` shows them")
        options.check(f'"{draft.revision}"')
        edits.remove_node(draft, name, force)

    service = call.service
    outcome = await service.change(call.caller, "node.remove", name, edit, options.dry_run)
    applied = await options.settled(service, lambda: service.have_applied(outcome.concerned, outcome.state.revision))
    return Response(status_code=204 if applied else 202)


def show_token(token_id: str, token: Token, secret: Secret | None = None) -> Json:
    facts = token.model_dump(exclude={"digest", "spent_by"})
    return as_json(TokenInfo(id=token_id, token=secret.reveal().decode() if secret else None, **facts))


@router.post(
    "/nodes/{name}/token", tags=["Nodes"], status_code=201, response_model=TokenInfo, responses=problems.documented(503)
)
async def create_join_token(
    call: Admin, name: NodeName, expires_in: Annotated[int, Query(ge=1, le=30 * 86400, description="Seconds")] = 3600
) -> Response:
    """It enrols one key under this name, in place of any earlier one."""
    outcome = await call.service.change(
        call.caller, "node.token", name, lambda draft: tokens.issue(draft, name, "join", expires_in)
    )
    state, token_id, credential = outcome.state, tokens.id_of(outcome.result), outcome.result.reveal().decode()
    token = JoinToken(servers=state.head.servers, root=call.nodes.root_fingerprint, name=name, credential=credential)
    return JSONResponse(show_token(token_id, state.tokens[token_id], token.encode()), 201)


@router.get("/tokens", tags=["Tokens"], response_model=Page[TokenInfo])
async def list_tokens(call: Admin, pages: Pages) -> Response:
    unspent = (
        (f"{each.name} {key}", (key, each)) for key, each in call.service.state.tokens.items() if not each.spent_by
    )
    return pages.page(unspent, lambda item: show_token(*item))


@router.post(
    "/tokens",
    tags=["Tokens"],
    status_code=201,
    response_model=TokenInfo,
    responses=problems.documented(409, 413, 503),
    openapi_extra=body("NewToken", {"name": "orchestrator", "role": "tenant", "tenant": "acme", "expires_in": "30d"}),
)
async def create_token(call: Admin) -> Response:
    given = await call.read(lambda parsed: read_section(NewToken, parsed.root, parsed))
    if (given.role == "tenant") != bool(given.tenant):
        raise BadInput([Problem(("tenant",), "goes with the role tenant, and only with it")])

    def edit(draft: State) -> Secret:
        for key, token in list(draft.tokens.items()):
            if token.name == given.name and token.role != "join" and not tokens.has_expired(draft.tokens.pop(key)):
                raise Conflict([Clash(("name",), f"`{given.name}` is taken; choose another, or revoke that token")])
        return tokens.issue(draft, given.name, given.role, given.expires_in, given.tenant)

    outcome = await call.service.change(call.caller, "token.create", given.name, edit)
    token_id = tokens.id_of(outcome.result)
    return JSONResponse(show_token(token_id, outcome.state.tokens[token_id], outcome.result), 201)


@router.delete("/tokens/{token}", tags=["Tokens"], status_code=204, responses=problems.documented(404, 409, 503))
async def revoke_token(call: Admin, token: Annotated[str, Path(description="Its id or its name")]) -> Response:
    def edit(draft: State) -> None:
        kept = {key: each for key, each in draft.tokens.items() if token not in (key, each.name)}
        if len(kept) == len(draft.tokens):
            raise NotFound("there is no token with that id or name; `pqslice token list` shows them")
        if not any(each.role == "admin" and not tokens.has_expired(each) for each in kept.values()):
            raise Conflict("this is the last admin token; create another first")
        draft.tokens = kept

    await call.service.change(call.caller, "token.revoke", printable(token), edit)
    return Response(status_code=204)


@router.get("/whoami", tags=["Tokens"], response_model=Identity)
async def show_caller(call: Anyone) -> Response:
    grant = call.service.view.topology.tenants.get(call.caller.tenant or "", Tenant())
    return JSONResponse(as_json(Identity(**vars(call.caller), ports=grant.ports if call.is_tenant else None)))
