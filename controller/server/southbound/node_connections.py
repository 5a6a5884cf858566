"""The server's connections to nodes.

A client without a certificate may only join, by presenting a join token. A node that has joined keeps one connection
open, to one of the servers. On that connection the server sends intents and renewed certificates, and receives reports.
The servers of a cluster connect to the same port, and relay their nodes' reports to each other.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from pqslice.common.errors import BadInput, PqsliceError, Unavailable, describe_error
from pqslice.common.secret import Secret
from pqslice.common.tasks import EXPECTED_ERRORS, run_until_first_ends
from pqslice.controller.protocol import server_messages
from pqslice.controller.protocol.intent import Intent
from pqslice.controller.protocol.server_messages import (
    Certified,
    Enrol,
    Enrolled,
    Join,
    Refused,
    TraceReply,
    TraceRequest,
)
from pqslice.controller.protocol.warning_codes import WarningCode
from pqslice.controller.server.auth.tokens import Caller
from pqslice.controller.server.health.presences import RECONNECT_SECONDS, NodePresence
from pqslice.controller.server.intent import client_records
from pqslice.controller.server.pki.deployment import Deployment
from pqslice.controller.server.pki.server_credentials import ServerCredentials
from pqslice.controller.server.service import Service
from pqslice.controller.server.southbound.attach_requests import AttachRequests
from pqslice.controller.server.southbound.intent_sender import IntentSender
from pqslice.controller.server.southbound.joining import redeem_join_token
from pqslice.controller.server.southbound.node_session import NodeLeftError, NodeSession, is_member
from pqslice.controller.server.southbound.relay_publisher import RelayPublisher
from pqslice.controller.server.southbound.relay_subscriber import RelaySubscribers
from pqslice.controller.server.store.state import State
from pqslice.pqc.pki.credentials import requested_keys
from pqslice.pqc.transport.channel import Channel, ChannelError, Peer
from pqslice.pqc.transport.tls import CertificateDatesError

log = logging.getLogger(__name__)

TRACE_TIMEOUT = 10  # seconds


class NodeConnections:
    """Accepts and serves the connections of all nodes."""

    def __init__(self, service: Service, deployment: Deployment) -> None:
        self._service = service
        self._deployment = deployment
        self.credentials = ServerCredentials(deployment)
        self._sessions: dict[str, NodeSession] = {}  # by node
        self._intent_sender = IntentSender(service, self._sessions, self._check_credentials)
        self._subscribers = RelaySubscribers(service, self.credentials.tls, deployment.advertised)
        self._trace_ids = itertools.count()
        self._pending_traces: dict[tuple[str, int], asyncio.Future[TraceReply]] = {}  # by node and trace ID

    async def run(self) -> None:
        """Sends intents and heartbeats to this server's nodes, and follows the other servers' nodes."""
        await run_until_first_ends(self._intent_sender.run(), self._subscribers.run())

    async def handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, mark_authenticated: Callable[[], object]
    ) -> None:
        """Serves one TCP connection until it ends.

        `mark_authenticated` frees the connection from the listener's limits on unauthenticated clients.
        """
        if self._service.store.has_lost_changes:
            raise Unavailable("the store has yet to catch up")
        try:
            channel = await self.credentials.tls.accept(reader, writer, ("node", "server"), allow_anonymous=True)
        except CertificateDatesError as error:
            self._record_wrong_dates(error)
            raise
        if channel.peer is None:
            await self._handle_join(channel)
        elif channel.peer.subject.role == "server":
            mark_authenticated()
            await RelayPublisher(channel, self._service.presences, self._deployment.advertised, self._trace_own).run()
        elif is_member(self._service, channel.peer):
            mark_authenticated()
            await self._serve_node(channel, channel.peer)
        else:
            self._reject_revoked_node(channel, channel.peer)

    async def trace(self, node: str, request: TraceRequest) -> TraceReply:
        """Asks a node to trace a frame through its flows, and waits for the reply."""
        server = self._service.presences.server_of(node)
        if node in self._sessions or not server:
            return await self._trace_own(node, request)
        try:
            return await asyncio.wait_for(self._subscribers.trace(server, node, request), TRACE_TIMEOUT)
        except TimeoutError:
            raise Unavailable(f"{node} did not answer") from None

    async def _trace_own(self, node: str, request: TraceRequest) -> TraceReply:
        if node not in self._sessions:
            raise Unavailable(f"the controller of {node} is not connected, so it cannot be asked")
        trace_id = next(self._trace_ids)
        reply: asyncio.Future[TraceReply] = asyncio.get_running_loop().create_future()
        self._pending_traces[node, trace_id] = reply
        try:
            self._sessions[node].send(request.model_copy(update={"id": trace_id}))
            return await asyncio.wait_for(reply, TRACE_TIMEOUT)
        except TimeoutError:
            raise Unavailable(f"{node} did not answer") from None
        finally:
            del self._pending_traces[node, trace_id]

    async def _handle_join(self, channel: Channel) -> None:
        """Serves a client without a certificate: exchanges its join token for a node's certificate."""
        try:
            request = await server_messages.receive(channel, server_messages.MAX_JOIN_BYTES)
        except ChannelError:  # the client connected only to fetch the root certificate
            return
        try:
            if not isinstance(request, Join):
                raise BadInput("a client without a certificate may only join")
            token = Secret(request.token.encode())
            keys = requested_keys(request.request)

            def edit(draft: State) -> str:
                return redeem_join_token(draft, token, keys)

            name = edit(self._service.state.draft())  # a trial, which yields the name for the audit entry
            caller = Caller(f"node {name}", "admin", address=channel.remote_address, tls_group=channel.session.group)
            await self._service.change(caller, "node.join", name, edit)
            server_messages.send(channel, self.credentials.issue(name, keys))
        except PqsliceError as error:
            server_messages.send(channel, Refused(reason=str(error)))
            raise

    async def _enrol_client(self, gateway: str, request: Enrol) -> Certified | Refused:
        """Answers an edge client's request to enrol or to renew, which the client gateway `gateway` has relayed."""
        service = self._service
        try:
            token = Secret(request.token.encode())
            keys = requested_keys(request.request)

            def edit(draft: State) -> None:
                client_records.enrol(draft, gateway, request.client, token, keys)

            trial = service.state.draft()
            edit(trial)
            if not trial.has_same_intent(service.state):  # a renewal changes nothing in the store
                slice_name, client_name = client_records.find_by_id(trial, gateway, request.client)
                target = f"{slice_name}/{client_name}"
                caller = Caller(f"client {target}", "admin", tenant=service.view.topology.slices[slice_name].tenant)
                await service.change(caller, "client.join", target, edit)
            return self.credentials.issue(request.client, keys, role="client")
        except PqsliceError as error:
            log.debug("refused to enrol an edge client", extra={"node": gateway, "reason": str(error)})
            is_revoked = isinstance(error, client_records.ClientRevokedError)
            return Refused(code="revoked" if is_revoked else "", reason=str(error))

    def _reject_revoked_node(self, channel: Channel, peer: Peer) -> NoReturn:
        """Sends an empty intent and a refusal to a node that is no longer a member.

        The empty intent makes an honest node drop its keys. The node's peers drop their tunnels to it in any case.
        """
        state = self._service.state
        # A store that needs confirming may merely be older than the node's enrolment, so then the node keeps its keys.
        if not state.needs_confirming:
            meta = state.head
            empty_intent = Intent(generation=meta.generation, revision=meta.revision, servers=meta.servers)
            server_messages.send(channel, empty_intent)
        reason = f"{peer.subject.name} was removed or enrolled anew; join it again"
        server_messages.send(channel, Refused(reason=reason))
        raise PqsliceError(reason)

    def _record_wrong_dates(self, error: CertificateDatesError) -> None:
        """Records that a member cannot connect, because by this server's clock its certificate is invalid."""
        peer = error.peer
        if is_member(self._service, peer) and peer.subject.name not in self._sessions:
            earlier = self._service.presences.get(peer.subject.name)
            presence = NodePresence(
                report=None,
                certificate_expires=peer.certificate.not_valid_after_utc,
                disconnect_reason=str(error),
                disconnect_code=WarningCode.CLOCK,
                since=time.time(),
                heard_at=earlier.heard_at if earlier else 0,
            )
            self._service.set_presence(peer.subject.name, presence)

    async def _serve_node(self, channel: Channel, peer: Peer) -> None:
        """Serves a member until its connection ends. A new connection from the same node replaces the old one."""
        name = peer.subject.name
        if old_session := self._sessions.get(name):
            log.debug("closing the node's previous connection, because it has connected again", extra={"node": name})
            old_session.end(PqsliceError("it has connected again"))
            old_session.channel.close(at_once=True)
        session = NodeSession(self._service, channel, peer, on_first_report=lambda: self._intent_sender.add(name))
        self._sessions[name] = session
        log.info("connected", extra={"node": name})

        attach_requests = AttachRequests(self._service, session)
        reason = "the server is stopping"
        code = WarningCode.NODE_UNREACHABLE
        will_reconnect = True
        try:
            await session.receive_forever(self._handle_request, attach_requests.start)
        except EXPECTED_ERRORS as error:
            reason = describe_error(session.end_reason or error)
            nodes_code = error.code if isinstance(error, NodeLeftError) else ""
            if nodes_code == "clock":
                code = WarningCode.CLOCK
            will_reconnect = nodes_code == "moved"
            level = logging.INFO if will_reconnect else logging.WARNING
            log.log(level, "disconnected: %s", reason, extra={"node": name})
        finally:
            attach_requests.cancel()
            if self._sessions.get(name) is session:
                del self._sessions[name]
                self._record_departure(session, session.ended_presence(reason, code), will_reconnect)
                log.debug("node left", extra={"node": name, "reason": reason, "connected_nodes": len(self._sessions)})

    def _record_departure(self, session: NodeSession, ended: NodePresence, will_reconnect: bool) -> None:
        """Status gives the reason why a member is not connected, unless it comes back in time after a planned end."""
        name = session.name
        presences = self._service.presences
        if not session.is_member:
            presences.set(name, None)
        elif will_reconnect and name in presences.own.presences and session.has_reported:
            kept = presences.expect_reconnection(name)

            def give_up() -> None:
                if presences.own.presences.get(name) is kept:
                    presences.set(name, ended)

            asyncio.get_running_loop().call_later(RECONNECT_SECONDS, give_up)
        else:
            presences.set(name, ended)

    def _check_credentials(self, session: NodeSession) -> None:
        """Raises if the node's key or CA is no longer trusted. Sends the node a new certificate if one is due."""
        peer = session.peer
        if not session.is_member:
            self._reject_revoked_node(session.channel, peer)
        if not self.credentials.accepts_root_of(peer, self._service.state):
            raise PqsliceError("its certificate is from a CA that was retired")
        may_renew = not session.has_new_certificate and not self._service.state.head.in_doubt
        if may_renew and self.credentials.is_renewal_due(peer, session.trusted_roots):
            session.send(self.credentials.issue(session.name, peer.keys))
            session.has_new_certificate = True

    async def _handle_request(self, session: NodeSession, message: Enrol | TraceReply) -> None:
        if isinstance(message, TraceReply):
            pending = self._pending_traces.get((session.name, message.id))
            if pending and not pending.done():
                pending.set_result(message)
        elif session.is_member:
            answer = await self._enrol_client(session.name, message)
            session.send(Enrolled(id=message.id, answer=answer))
