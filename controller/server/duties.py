"""What a server does unasked. Each is level-triggered, so any server of a cluster may be the one that does it."""

import asyncio
import logging
from importlib.metadata import version
from typing import NoReturn

from pqslice.common.errors import cause
from pqslice.common.tasks import EXPECTED, Allowance
from pqslice.controller.protocol import Report
from pqslice.controller.server import health, rotation
from pqslice.controller.server import state as records
from pqslice.controller.server.deployment import Deployment
from pqslice.controller.server.nodes import Nodes
from pqslice.controller.server.service import Service
from pqslice.controller.server.state import Member, Server, State
from pqslice.controller.server.tokens import Caller

log = logging.getLogger(__name__)

WRITES_PER_SECOND, BURST = 2, 50  # so that no node can keep the store busy
BELIEVABLE = 1 << 40  # a node cannot use up the revisions by claiming a high one


class Duties:
    def __init__(self, service: Service, nodes: Nodes, deployment: Deployment) -> None:
        self._service, self._nodes, self._deployment = service, nodes, deployment
        self._version, self._caller = version("pqslice"), Caller(f"server {deployment.advertised}", "admin")
        self._considered: dict[str, Report | None] = {}

    async def run(self) -> NoReturn:
        service, allowance, last_complaint = self._service, Allowance(WRITES_PER_SECOND, BURST), ""
        while True:
            revision, assessments, complaint = service.state.revision, service.assessed.count, ""
            try:
                self._nodes.refresh_credentials()
                if service.store.ready:
                    await self._write()
            except EXPECTED as error:
                if (complaint := cause(error)) != last_complaint:
                    log.warning("%s", complaint)
            last_complaint = complaint
            if service.state.revision != revision:
                await asyncio.sleep(allowance.spend(1))
            elif service.assessed.count == assessments:
                await service.assessed.next()

    async def _write(self) -> None:
        service, store = self._service, self._service.store
        await store.change(self._register, in_any_format=True)
        if all(server.format >= records.latest_format() for server in service.state.servers.values()):
            await store.migrate()
        if store.is_outdated:
            return
        # Each report counts once. A server with an older one would otherwise undo what another stored.
        news = {name: each for name, each in service.presences.items() if each.report is not self._considered.get(name)}
        seen = [each.report.seen for each in news.values() if each.report and max(each.report.seen) < BELIEVABLE]
        if _is_overtaken(service.state, seen):
            await service.change(self._caller, "store.rolled_back", "store", lambda draft: _overtake(draft, seen))
        await store.change(lambda draft: _note_facts(draft, news))
        self._considered |= {name: each.report for name, each in news.items()}
        standings = health.standings(service.presences)
        if (under_way := service.state.head.rotation) and not rotation.awaited(service.state, standings):
            await service.change(
                self._caller, "ca.advance", under_way.phase, lambda draft: rotation.advance(draft, standings)
            )

    def _register(self, draft: State) -> None:
        address, under_way = self._deployment.advertised, draft.head.rotation
        known, request, certificate = draft.servers.get(address), None, None
        if under_way and known and known.request:
            request, certificate = known.request, known.certificate
        elif under_way:
            request = self._deployment.request_next_issuer()
        draft.servers[address] = Server(
            version=self._version,
            format=records.latest_format(),
            root=self._nodes.root_fingerprint,
            store_address=self._deployment.cluster.address,
            request=request,
            certificate=certificate,
        )
        if address not in draft.head.servers:
            draft.advance(servers=[*draft.head.servers, address])


def _is_overtaken(state: State, seen: list[tuple[int, int]]) -> bool:
    return any(generation > state.head.generation or revision > state.revision for generation, revision in seen)


def _overtake(draft: State, seen: list[tuple[int, int]]) -> None:
    """A node knows a later revision than the store, so the store was put back. Nodes follow a new generation.

    A server that merely lags cannot commit this, and finds nothing to do once it has caught up.
    """
    if _is_overtaken(draft, seen):
        generation, revision = map(max, zip((draft.head.generation, draft.revision), *seen, strict=True))
        draft.advance(generation=generation + 1, revision=revision + 1)


def _note_facts(draft: State, presences: dict[str, health.Presence]) -> None:
    for name, presence in presences.items():
        member, facts = draft.members.get(name), presence.report.facts if presence.report else None
        if member and facts and member.fingerprint == presence.fingerprint and member.facts != facts:
            draft.members[name] = Member(fingerprint=member.fingerprint, facts=facts)
            draft.advance()
