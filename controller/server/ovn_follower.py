"""Keeps the slices in step with OVN. In a cluster only the store's leader does, so that servers do not disagree."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Iterable
from functools import partial
from typing import NoReturn

from pqslice.common.errors import BadInput, PqsliceError, cause
from pqslice.common.tasks import EXPECTED, Allowance, Nudge, first_to_end
from pqslice.controller.server import ovn_plan
from pqslice.controller.server.ovn_plan import Edit
from pqslice.controller.server.service import Service
from pqslice.controller.server.state import ONLY, OVN, State
from pqslice.controller.server.tokens import Caller
from pqslice.controller.topology.model import Ovn
from pqslice.ovs.ovn import databases, network
from pqslice.ovs.ovn.databases import Mirror
from pqslice.ovs.ovn.network import Network

log = logging.getLogger(__name__)

CALLER = Caller(OVN, "admin")
RETRY = 2.0
FOLLOWING_SHARE, BURST = 0.25, 1.0  # of our time, and in seconds


async def follow(service: Service) -> NoReturn:
    def wanted() -> Ovn | None:
        return service.state.shared.spec.ovn if service.store.ready and service.store.is_leader else None

    async def until_other_than(settings: Ovn) -> None:
        await service.stored.until(lambda: wanted() != settings)

    while True:
        await service.stored.until(wanted)
        if settings := wanted():
            await first_to_end(_Follower(service, settings).run(), until_other_than(settings))
            if service.state.shared.spec.ovn is None:
                with contextlib.suppress(*EXPECTED):
                    await _Follower(service, settings).leave()


class _Follower:
    def __init__(self, service: Service, settings: Ovn) -> None:
        self._service, self._settings, self._nudge = service, settings, Nudge()
        self._north = Mirror("OVN_Northbound", network.NORTHBOUND, settings.northbound, self._tls, self._nudge)
        self._south = Mirror("OVN_Southbound", network.SOUTHBOUND, settings.southbound, self._tls, self._nudge)

    def _tls(self) -> ssl.SSLContext:
        """OVN's certificates name no host."""
        files, context = self._settings.tls, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        assert files, "an ssl: remote is refused without"
        context.check_hostname = False
        try:
            context.load_verify_locations(files.ca)
            context.load_cert_chain(files.certificate, files.key, password=lambda: b"")
        except OSError as error:
            why = "not in PEM, or not a pair" if isinstance(error, ssl.SSLError) else cause(error)
            raise PqsliceError(f"cannot use the files of `ovn.tls` on this server: {why}") from None
        return context

    async def run(self) -> None:
        await first_to_end(self._north.run(), self._south.run(), self._watch_store(), self._keep_up())

    async def leave(self) -> None:
        """OVN has gone from the topology, perhaps together with the last slices."""

        async def remove_ports() -> None:
            while not self._north.connection:
                await self._nudge.wait(None)
            found = Network(self._north.tables, self._south.tables, self._service.state.head.deployment)
            await self._north.connection.transact(*databases.localnet_changes(found.localnets, {}, ""))

        async with asyncio.timeout(5 * RETRY):
            await first_to_end(self._north.run(), remove_ports())

    async def _watch_store(self) -> NoReturn:
        while True:
            await self._service.stored.next()
            self._nudge()

    async def _keep_up(self) -> NoReturn:
        allowance = Allowance(FOLLOWING_SHARE, BURST)
        while True:
            started, is_settled, problem = time.thread_time(), False, self._north.problem or self._south.problem
            if self._north.connection and self._south.connection:
                try:
                    is_settled, problem = await self._catch_up(), ""
                except EXPECTED as error:
                    problem = cause(error)
                    await asyncio.sleep(RETRY / 4)  # noting it wakes us
            if problem:
                with contextlib.suppress(*EXPECTED):
                    await self._service.store.change(partial(_note_problem, problem))
            await asyncio.sleep(allowance.spend(time.thread_time() - started))
            await self._nudge.wait(None if is_settled else RETRY)

    async def _catch_up(self) -> bool:
        """Returns whether nothing was refused."""
        service, deployment = self._service, self._service.state.head.deployment
        found = Network(self._north.tables, self._south.tables, deployment)
        # The fence comes first, so that a switch is shut in as soon as it is marked.
        if self._has_new_fence(found):
            await service.store.change(partial(ovn_plan.note_network, found, {}))
        await service.change(CALLER, "ovn.unmark", "switches", partial(ovn_plan.drop_unmarked, found))
        marks = [(switch.uuid, edit) for switch, edit in ovn_plan.marked(service.state, found)]
        refusals = await self._each("ovn.mark", marks) | await self._each(
            "ovn.bind", ovn_plan.moves(service.state, found)
        )
        await service.store.change(partial(ovn_plan.note_network, found, refusals))
        operations = databases.localnet_changes(found.localnets, ovn_plan.localnets(service.state, found), deployment)
        if operations and self._north.connection:
            await self._north.connection.transact(*operations)
        return not refusals

    def _has_new_fence(self, found: Network) -> bool:
        ovn_plan.note_network(found, {}, draft := self._service.state.draft())
        return draft.overlay.fence != self._service.state.overlay.fence

    async def _each(self, action: str, edits: Iterable[tuple[str, Edit]]) -> dict[str, str]:
        """All at once if the fabric takes that, and else in halves, so that one refusal holds up no other."""
        wanted = list(edits)

        def together(draft: State) -> None:
            for _, edit in wanted:
                edit(draft)

        try:
            if wanted:
                await self._service.change(CALLER, action, "switches", together)
            return {}
        except BadInput as error:
            if len(wanted) == 1:
                return {wanted[0][0]: str(error).replace("\n", "; ")}
        middle = len(wanted) // 2
        return await self._each(action, wanted[:middle]) | await self._each(action, wanted[middle:])


def _note_problem(problem: str, draft: State) -> None:
    """Everything else stays as it is: an OVN that cannot be reached deletes nothing."""
    if draft.shared.spec.ovn:
        draft.ovn[ONLY] = draft.overlay.model_copy(update={"problem": problem})
