"""Channels: whole messages over TLS 1.3 that is post-quantum in both key exchange and authentication."""

import asyncio
import contextlib
import hmac
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from cryptography import x509
from OpenSSL import SSL, crypto

from pqslice.common.errors import PqsliceError
from pqslice.common.secret import Secret
from pqslice.pqc import certificates
from pqslice.pqc.certificates import Role, Subject
from pqslice.pqc.identity import Identity

GROUP = "SecP384r1MLKEM1024"
SIGNATURE = "mldsa87"
CIPHER = "TLS_AES_256_GCM_SHA384"
EXPORTER_LABEL = b"EXPORTER-pqslice-channel"
HANDSHAKE_TIMEOUT = 10
CHUNK = 1 << 16
_VERIFY_ERRORS = {
    9: "is not valid yet; check the clocks",
    10: "has expired; check the clocks, or join again",
    19: "is from another deployment",
    20: "is from another deployment",
}


class ChannelError(PqsliceError):
    """A channel could not be made, or broke."""


@dataclass(frozen=True)
class Peer:
    subject: Subject
    fingerprint: str
    certificate: x509.Certificate


class Channel:
    """Made by `Endpoint`. `peer` is None only where `accept` was told to allow that."""

    def __init__(self, context: SSL.Context, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tls = SSL.Connection(context, None)
        self._reader, self._writer = reader, writer
        self._plain = bytearray()
        self.peer: Peer | None = None

    @property
    def binding(self) -> Secret:
        """Known only to this channel's two ends (RFC 8446, section 7.5)."""
        return Secret(self._tls.export_keying_material(EXPORTER_LABEL, 48))

    def send(self, message: bytes) -> None:
        """Queues the message. Whoever can outrun the peer must also `drain`."""
        if not self._writer.is_closing():
            with self._explained():
                self._tls.sendall(len(message).to_bytes(4, "big") + message)

    async def drain(self) -> None:
        await self._writer.drain()

    async def receive(self, limit: int) -> bytes:
        length = int.from_bytes(await self._read(4), "big")
        if length > limit:
            raise ChannelError(f"the peer sent a message of {length} bytes, over the limit of {limit}")
        return await self._read(length)

    def close(self, at_once: bool = False) -> None:
        if at_once:
            self._writer.transport.abort()
        self._writer.close()

    async def _handshake(self, as_client: bool) -> None:
        if as_client:
            self._tls.set_connect_state()
        else:
            self._tls.set_accept_state()
        while True:
            with contextlib.suppress(SSL.WantReadError), self._explained():
                self._tls.do_handshake()
                break
            await self._feed()
        # The context allows nothing else, but it is set through a private interface.
        if (self._tls.get_group_name() or "").lower() != GROUP.lower():
            raise ChannelError(f"the peer did not use {GROUP}")

    async def _read(self, length: int) -> bytes:
        while len(self._plain) < length:
            try:
                with self._explained():
                    self._plain += self._tls.recv(CHUNK)
            except SSL.WantReadError:
                await self._feed()
        taken = bytes(self._plain[:length])
        del self._plain[:length]
        return taken

    async def _feed(self) -> None:
        if not (received := await self._reader.read(CHUNK)):
            raise ChannelError("the peer closed the connection")
        self._tls.bio_write(received)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Around one TLS call: words its failure, and sends what it wrote, alerts included."""
        try:
            yield
        except SSL.WantReadError:
            raise
        except SSL.ZeroReturnError:
            raise ChannelError("the peer closed the connection") from None
        except SSL.Error as error:
            reasons = [entry[-1] for entry in error.args[0]] if error.args and type(error.args[0]) is list else []
            raise ChannelError(self._tls.get_app_data() or f"TLS failed: {', '.join(reasons)}") from None
        finally:
            with contextlib.suppress(SSL.WantReadError):
                while not self._writer.is_closing():
                    self._writer.write(self._tls.bio_read(CHUNK))


class Endpoint:
    """Our side of any number of channels. Without an identity it can only call a server, to join."""

    def __init__(self, root: x509.Certificate, identity: Identity | None = None) -> None:
        self._root = root
        self.use(identity)

    def use(self, identity: Identity | None) -> None:
        """For channels that are made from now on."""
        self._identity, self._context = identity, new_context()
        self._context.set_verify(SSL.VERIFY_PEER, _note_verify_error)
        cast(crypto.X509Store, self._context.get_cert_store()).add_cert(crypto.X509.from_cryptography(self._root))
        if identity:
            self._context.use_certificate(identity.chain[0])
            self._context.use_privatekey_file(identity.file)
            # A node that joins learns the root from the server's chain.
            for issuer in identity.chain[1 : None if identity.subject.role == "server" else -1]:
                self._context.add_extra_chain_cert(issuer)

    async def connect(self, host: str, port: int, role: Role, source: str | None = None) -> Channel:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            streams = await asyncio.open_connection(host, port, local_addr=(source, 0) if source else None)
            return await self._secure(Channel(self._context, *streams), True, role, False)

    async def accept(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        role: Role,
        or_anonymous: bool = False,
    ) -> Channel:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            return await self._secure(Channel(self._context, reader, writer), False, role, or_anonymous)

    async def _secure(self, channel: Channel, as_client: bool, role: Role, or_anonymous: bool) -> Channel:
        try:
            await channel._handshake(as_client)
            if channel._tls.get_peer_certificate(as_cryptography=True) is not None:
                channel.peer = self._peer(channel._tls.get_verified_chain(as_cryptography=True) or [], role)
            elif not or_anonymous:
                raise ChannelError("the peer has no certificate")
        except BaseException:
            channel.close()
            raise
        return channel

    def _peer(self, chain: list[x509.Certificate], role: Role) -> Peer:
        keys = [certificates.public_key(certificate) for certificate in chain]
        subject = Subject.of(chain[0])
        if self._identity and subject.deployment != self._identity.subject.deployment:
            raise ChannelError("the peer's certificate is from another deployment")
        if subject.role != role:
            raise ChannelError(f"the peer is the {subject.role} {subject.name}, not a {role}")
        return Peer(subject, certificates.fingerprint(keys[0]), chain[0])


async def fetch_root(host: str, port: int, fingerprint: str) -> x509.Certificate:
    """Asks a server for the root with this key. Nothing else from this unverified connection is used."""
    async with asyncio.timeout(HANDSHAKE_TIMEOUT):
        channel = Channel(new_context(), *await asyncio.open_connection(host, port))
        with contextlib.closing(channel):
            await channel._handshake(as_client=True)
            root = (channel._tls.get_peer_cert_chain(as_cryptography=True) or [])[-1]
    if not hmac.compare_digest(certificates.fingerprint(certificates.public_key(root)), fingerprint):
        raise ChannelError("the server is not of the deployment that made this token")
    return root


def new_context() -> SSL.Context:
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.set_tls13_ciphersuites(CIPHER.encode())
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.set_options(SSL.OP_NO_TICKET)
    # pyOpenSSL has no public setters for these, and its defaults accept X25519 and ECDSA.
    library, handle = cast(Any, SSL)._lib, cast(Any, context)._context
    if not (
        library.SSL_CTX_set1_curves_list(handle, GROUP.encode())
        and library.SSL_CTX_set1_sigalgs_list(handle, SIGNATURE.encode())
    ):
        raise PqsliceError(f"this OpenSSL lacks {GROUP} or ML-DSA; install cryptography from its wheel")
    return context


def _note_verify_error(tls: SSL.Connection, _: crypto.X509, error: int, _depth: int, ok: int) -> bool:
    if not ok:
        tls.set_app_data(f"the peer's certificate {_VERIFY_ERRORS.get(error, f'is not valid (X.509 {error})')}")
    return bool(ok)
