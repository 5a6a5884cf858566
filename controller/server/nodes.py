"""The server's side of its connections to nodes: joining, intent down, reports up."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NoReturn

from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA87PublicKey

from pqslice.common.errors import BadInput, PqsliceError, Unavailable, cause
from pqslice.common.secret import Secret
from pqslice.common.tasks import EXPECTED, first_to_end
from pqslice.controller import protocol
from pqslice.controller.protocol import Certified, Facts, Intent, Join, Ping, Refused, Report, TraceReply, TraceRequest
from pqslice.controller.server import tokens
from pqslice.controller.server.deployment import RENEW_WITHIN, Deployment
from pqslice.controller.server.health import Presence
from pqslice.controller.server.service import Service
from pqslice.controller.server.state import Member, State
from pqslice.controller.server.tokens import Caller
from pqslice.pqc import certificates
from pqslice.pqc.certificates import Subject
from pqslice.pqc.tls import Channel, ChannelError, Endpoint, Peer

log = logging.getLogger(__name__)

TRACE_TIMEOUT = 10


class Nodes:
    def __init__(self, service: Service, deployment: Deployment) -> None:
        self._service, self._deployment = service, deployment
        self._identity, self._issuer = deployment.identity(), deployment.issuer()
        self._endpoint = Endpoint(self._identity.root, self._identity)
        self._channels: dict[str, Channel] = {}
        self._trace_ids = itertools.count()
        self._traces: dict[tuple[str, int], asyncio.Future[TraceReply]] = {}

    @property
    def root_fingerprint(self) -> str:
        return certificates.fingerprint(certificates.public_key(self._issuer.root))

    async def keep_certificate_fresh(self) -> NoReturn:
        while True:
            await asyncio.sleep(timedelta(days=1).total_seconds())
            self._endpoint.use(self._deployment.identity())

    async def answer(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, known: Callable[[], None]
    ) -> None:
        channel = await self._endpoint.accept(reader, writer, "node", or_anonymous=True)
        if channel.peer is None:
            await self._join(channel)
        elif self._is_member(channel.peer):
            known()
            await self._converse(channel, channel.peer)
        else:
            self._dismiss(channel, channel.peer)

    async def trace(self, node: str, request: TraceRequest) -> TraceReply:
        if node not in self._channels:
            raise Unavailable(f"the controller of {node} is not connected, so it cannot be asked")
        number = next(self._trace_ids)
        self._traces[node, number] = asyncio.get_running_loop().create_future()
        try:
            protocol.send(self._channels[node], request.model_copy(update={"id": number}))
            return await asyncio.wait_for(self._traces[node, number], TRACE_TIMEOUT)
        except TimeoutError:
            raise Unavailable(f"{node} did not answer") from None
        finally:
            del self._traces[node, number]

    async def _join(self, channel: Channel) -> None:
        try:
            request = await protocol.receive(channel, protocol.LONGEST_JOIN)
        except ChannelError:  # it came only for the root
            return
        try:
            if not isinstance(request, Join):
                raise BadInput("a caller without a certificate may only join")
            token, key = Secret(request.token.encode()), certificates.requested_key(request.request)
            name = _spend(self._service.state.draft(), token, certificates.fingerprint(key))
            caller = Caller(f"node {name}", "admin")
            await self._service.change(
                caller, "node.join", name, lambda draft: _spend(draft, token, certificates.fingerprint(key))
            )
            protocol.send(channel, self._certify(name, key))
        except PqsliceError as error:
            protocol.send(channel, Refused(reason=str(error)))
            raise

    def _certify(self, name: str, key: MLDSA87PublicKey) -> Certified:
        leaf = self._issuer.as_authority().issue(Subject(self._identity.subject.deployment, "node", name), key)
        return Certified(chain=certificates.to_pem(leaf, *self._issuer.chain).decode())

    def _is_member(self, peer: Peer) -> bool:
        member = self._service.state.members.get(peer.subject.name)
        return member is not None and member.fingerprint == peer.fingerprint

    def _dismiss(self, channel: Channel, peer: Peer) -> NoReturn:
        """An empty intent makes an honest node drop its keys. Its peers have dropped it either way."""
        head, reason = self._service.state.head, f"{peer.subject.name} was removed or enrolled anew; join it again"
        protocol.send(channel, Intent(generation=head.generation, revision=head.revision))
        protocol.send(channel, Refused(reason=reason))
        raise PqsliceError(reason)

    async def _converse(self, channel: Channel, peer: Peer) -> None:
        name, lost = peer.subject.name, "the server is stopping"
        if replaced := self._channels.get(name):
            replaced.close(at_once=True)
        self._channels[name] = channel
        if peer.certificate.not_valid_after_utc - datetime.now(UTC) < RENEW_WITHIN:
            protocol.send(channel, self._certify(name, certificates.public_key(peer.certificate)))
        log.info("connected", extra={"node": name})
        try:
            await first_to_end(self._tell(channel, peer), self._listen(channel, peer))
        except EXPECTED as error:
            lost = cause(error)
            log.warning("disconnected: %s", lost, extra={"node": name})
        finally:
            if self._channels.get(name) is channel:
                del self._channels[name]
                absence = Presence(None, peer.certificate.not_valid_after_utc, lost)
                self._service.note_presence(name, absence if self._is_member(peer) else None)

    async def _tell(self, channel: Channel, peer: Peer) -> None:
        service, sent = self._service, -1
        renew_at = peer.certificate.not_valid_after_utc - RENEW_WITHIN
        was_due = datetime.now(UTC) > renew_at

        def is_behind() -> bool:
            return service.state.revision != sent

        # A connection that outlasts the renewal date ends there, so that the next one renews.
        while was_due or datetime.now(UTC) <= renew_at:
            if not self._is_member(peer):
                self._dismiss(channel, peer)
            is_news, sent = is_behind(), service.state.revision
            protocol.send(channel, service.view.intent(peer.subject.name) if is_news else Ping())
            await channel.drain()
            await service.stored.until(is_behind, protocol.HEARTBEAT)

    async def _listen(self, channel: Channel, peer: Peer) -> NoReturn:
        name = peer.subject.name
        while True:
            match message := await protocol.receive(channel):
                case Report() if self._is_member(peer) and self._channels.get(name) is channel:
                    self._service.note_presence(name, Presence(message, peer.certificate.not_valid_after_utc))
                    if message.facts and message.facts != self._service.state.members[name].facts:
                        with contextlib.suppress(Unavailable):  # the next report tries again
                            await self._store_facts(peer, message.facts)
                case TraceReply() if (waiting := self._traces.get((name, message.id))) and not waiting.done():
                    waiting.set_result(message)

    async def _store_facts(self, peer: Peer, facts: Facts) -> None:
        def edit(draft: State) -> None:
            if self._is_member(peer):
                draft.members[peer.subject.name] = Member(fingerprint=peer.fingerprint, facts=facts)
                draft.update_head(revision=draft.revision + 1)

        await self._service.store.change(edit)


def _spend(draft: State, token: Secret, fingerprint: str) -> str:
    """Returns the node's name. The same key may ask again, in case it missed the answer."""
    found = tokens.find(draft, token)
    if found is None or found.role != "join":
        raise BadInput("the join token is not known, or was revoked; make another with `pqslice node token`")
    member = draft.members.get(found.name)
    if found.spent_by and not (member and member.fingerprint == found.spent_by == fingerprint):
        raise BadInput("the join token has been used; make another with `pqslice node token`")
    if tokens.has_expired(found):
        raise BadInput("the join token has expired; make another with `pqslice node token`")
    if not found.spent_by:
        draft.tokens[tokens.id_of(token)] = found.model_copy(update={"spent_by": fingerprint})
        draft.members[found.name] = Member(fingerprint=fingerprint)
    return found.name
