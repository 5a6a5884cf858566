"""What the routes share: who calls, what they sent, and the options of reads and writes."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Header, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from pqslice.common.errors import Forbidden, Stale
from pqslice.common.secret import Secret
from pqslice.controller.server import tokens
from pqslice.controller.server.nodes import Nodes
from pqslice.controller.server.service import Service
from pqslice.controller.server.state import Role
from pqslice.controller.server.status import Status
from pqslice.controller.server.tokens import Caller
from pqslice.controller.topology import document
from pqslice.controller.topology.document import Document
from pqslice.controller.topology.model import Json

LONGEST_WAIT = 3600
BODY_TIMEOUT = 60
SMALL_BODY = 64 << 10

Item = TypeVar("Item")
_bearer = HTTPBearer(auto_error=False, description="From `pqslice token create`")


@dataclass(frozen=True)
class Call:
    service: Service
    nodes: Nodes
    caller: Caller
    token: Secret
    request: Request

    @property
    def is_tenant(self) -> bool:
        return self.caller.role == "tenant"

    @property
    def status(self) -> Status:
        return self.service.status.for_tenant(self.caller.tenant) if self.is_tenant else self.service.status

    async def read(self, interpret: Callable[[Document], Item]) -> Item:
        """The body as YAML or JSON, whatever its Content-Type says."""
        too_large = HTTPException(413, f"the body is over the limit of {document.LARGEST >> 20} MiB")
        if int(self.request.headers.get("content-length", 0)) > document.LARGEST:
            raise too_large
        raw = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                async for chunk in self.request.stream():
                    raw += chunk
                    if len(raw) > document.LARGEST:
                        raise too_large
        except TimeoutError:
            raise HTTPException(408, "the body came too slowly") from None
        if len(raw) < SMALL_BODY:
            return interpret(document.parse(bytes(raw)))
        # One at a time bounds the memory, and a thread keeps the nodes served meanwhile.
        async with self.request.app.state.large_body:
            return await asyncio.to_thread(lambda: interpret(document.parse(bytes(raw))))


def _needs(*roles: Role) -> Any:
    async def call(request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> Call:
        service, token = request.app.state.service, Secret(given.credentials.encode() if given else b"")
        if not (caller := tokens.caller(service.state, token)):
            why = "the token is unknown, expired or revoked" if given else "send `Authorization: Bearer TOKEN`"
            raise HTTPException(401, why, {"WWW-Authenticate": "Bearer"})
        if caller.role not in roles:
            raise Forbidden(f"this needs a token with the role {' or '.join(roles)}, and yours is {caller.role}")
        return Call(service, request.app.state.nodes, caller, token, request)

    return Depends(call)


Admin = Annotated[Call, _needs("admin")]
Operator = Annotated[Call, _needs("admin", "viewer")]
Writer = Annotated[Call, _needs("admin", "tenant")]
Reader = Annotated[Call, _needs("admin", "viewer", "tenant")]
Anyone = Annotated[Call, _needs("admin", "viewer", "tenant", "metrics")]


@dataclass(frozen=True)
class WriteOptions:
    dry_run: Annotated[bool, Query(description="Check and answer, but change nothing")] = False
    wait: Annotated[
        float, Query(ge=0, le=LONGEST_WAIT, description="Seconds to wait for it to be up; 202 if it is not")
    ] = 0
    adopt: Annotated[bool, Query(description="Take over what someone else manages")] = False
    if_match: Annotated[str, Header(description="Write only if the ETag is still this")] = ""

    def check(self, etag: str | None) -> None:
        allowed = {each.strip() for each in self.if_match.split(",")}
        if self.if_match and not (etag and allowed & {"*", etag}):
            raise Stale("it has changed since you read it; read it again")

    async def settled(self, service: Service, condition: Callable[[], bool]) -> bool:
        return not self.wait or self.dry_run or await service.assessed.until(condition, self.wait)


@dataclass(frozen=True)
class Paging:
    limit: Annotated[int, Query(ge=1, le=1000)] = 100
    cursor: Annotated[str, Query(description="`next` of the page before")] = ""

    def page(
        self, items: Iterable[tuple[str, Item]], show: Callable[[Item], Json], newest_first: bool = False
    ) -> JSONResponse:
        """A cursor is the last key shown, so changes between pages repeat and skip nothing else."""
        after = [
            each
            for each in items
            if not self.cursor or (each[0] < self.cursor if newest_first else each[0] > self.cursor)
        ]
        shown = sorted(after, key=lambda each: each[0], reverse=newest_first)[: self.limit]
        following = shown[-1][0] if len(after) > len(shown) else None
        return JSONResponse({"items": [show(item) for _, item in shown], "next": following})


Options = Annotated[WriteOptions, Depends()]
Pages = Annotated[Paging, Depends()]


def as_json(record: BaseModel) -> Json:
    return record.model_dump(mode="json", exclude_none=True)


def body(schema: str, example: Json, *media_types: str) -> Json:
    """Describes a body that `Call.read` reads."""
    described = {"schema": {"$ref": f"#/components/schemas/{schema}"}, "example": example}
    return {"requestBody": {"required": True, "content": dict.fromkeys(media_types or ["application/json"], described)}}
