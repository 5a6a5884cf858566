"""One channel: a TLS connection that carries whole messages, each preceded by its length in four bytes.

Python's `ssl` module cannot export keying material, and uses the system's OpenSSL, which may lack the post-quantum
algorithms. So a channel runs pyOpenSSL on memory buffers, and copies the bytes to and from asyncio's streams itself.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from cryptography import x509
from OpenSSL import SSL

from pqslice.common.errors import PqsliceError
from pqslice.common.secret import Secret
from pqslice.pqc.pki.certificates import Subject
from pqslice.pqc.pki.credentials import PublicKeys
from pqslice.pqc.transport import openssl
from pqslice.pqc.transport.tls_parameters import GROUP
from pqslice.pqc.transport.tls_session import TlsSession

# Part of the protocol.
BINDING_EXPORTER_LABEL = b"EXPORTER-pqslice-channel"
_EXPORTED_SECRET_BYTES = 48
_LENGTH_PREFIX_BYTES = 4

# Local choices.
HANDSHAKE_TIMEOUT = 10  # seconds
MAX_UNSENT_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 16

# OpenSSL's X509_V_ERR codes, which a verify callback records with `record_verify_error`.
DATE_ERRORS = (9, 10)  # CERT_NOT_YET_VALID, CERT_HAS_EXPIRED
_UNKNOWN_ROOT_ERRORS = (19, 20)  # SELF_SIGNED_CERT_IN_CHAIN, UNABLE_TO_GET_ISSUER_CERT_LOCALLY
NOT_PINNED_ERROR = -1  # pqslice's own code, for a key that does not have a pinned fingerprint
NOT_PINNED_MESSAGE = "the peer's key does not have the fingerprint that we were given"


class ChannelError(PqsliceError):
    """A channel could not be opened, or has broken."""


class PeerRefused(ChannelError):
    """The peer ended the handshake with a TLS alert."""


@dataclass(frozen=True)
class Peer:
    """The authenticated other end of a channel."""

    subject: Subject
    fingerprint: str
    certificate: x509.Certificate
    root: x509.Certificate  # the root certificate at the top of the peer's chain
    keys: PublicKeys


def record_verify_error(connection: SSL.Connection, code: int) -> None:
    """Lets a verify callback, which sees only OpenSSL's connection, add to that channel's `verify_errors`."""
    connection.get_app_data().add(code)


class Channel:
    """A connection to one peer. Get one from `TlsContext`, which runs the handshake and authenticates the peer."""

    def __init__(self, context: SSL.Context, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # After the handshake, this is None only if `TlsContext.accept` was asked to allow an anonymous client.
        self.peer: Peer | None = None
        self.verify_errors: set[int] = set()  # what was wrong with the peer's certificates
        self._reader = reader
        self._writer = writer
        self._plaintext = bytearray()  # decrypted, but not yet returned by `receive`
        self._tls = SSL.Connection(context, None)
        self._tls.set_app_data(self.verify_errors)

        # The callback does not refer to `self`, so that it makes no reference cycle.
        tls_events: set[int] = set()
        self._tls.set_info_callback(lambda _connection, event, _code: tls_events.add(event))
        self._tls_events = tls_events

    @property
    def binding(self) -> Secret:
        """A secret that only this channel's two ends know. The key schedule uses it to tie keys to the channel."""
        return self.export_secret(BINDING_EXPORTER_LABEL)

    @property
    def session(self) -> TlsSession:
        """The algorithms that the handshake has negotiated."""
        return openssl.session_of(self._tls)

    def send(self, *messages: bytes) -> None:
        """Queues messages without waiting. Closes the channel instead if the peer has stopped reading."""
        if self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.close(at_once=True)
        if messages and not self._writer.is_closing():
            framed = b"".join(len(message).to_bytes(_LENGTH_PREFIX_BYTES, "big") + message for message in messages)
            with self._tls_call():
                self._tls.sendall(framed)

    async def drain(self) -> None:
        """Waits until the queue of unsent bytes is short."""
        await self._writer.drain()

    async def receive(self, limit: int) -> bytes:
        """Returns the next message. A message of more than `limit` bytes is an error."""
        while (message := self._take_message(limit)) is None:
            await self._wait_for_more_plaintext()
        return message

    async def receive_batch(self, limit: int) -> list[bytes]:
        """Waits for the next message, and returns it together with later messages that have already arrived."""
        batch = [await self.receive(limit)]
        with contextlib.suppress(SSL.WantReadError), self._tls_call():
            while len(self._plaintext) < _CHUNK_BYTES:
                self._plaintext += self._tls.recv(_CHUNK_BYTES)
        while (message := self._take_message(limit)) is not None:
            batch.append(message)
        return batch

    def write(self, data: bytes) -> None:
        """Queues bytes without a length before them, for a protocol that has its own framing. Call `drain` next."""
        with self._tls_call():
            self._tls.sendall(data)

    async def read(self) -> bytes:
        """Waits for bytes that the peer has sent with `write`, and returns at least one."""
        if not self._plaintext:
            await self._wait_for_more_plaintext()
        data = bytes(self._plaintext)
        self._plaintext.clear()
        return data

    def close(self, at_once: bool = False) -> None:
        """Closes the connection. With `at_once`, unsent bytes are discarded."""
        if at_once:
            self._writer.transport.abort()
        self._writer.close()

    # The following are for the modules of this package that set a channel up.

    def set_server_name(self, name: bytes) -> None:
        """Sets the name that a client sends in its handshake."""
        self._tls.set_tlsext_host_name(name)

    async def handshake(self, *, as_client: bool, allow_classical: bool = False) -> None:
        """Runs the TLS handshake. Afterwards the caller must still decide whether to trust the peer."""
        if as_client:
            self._tls.set_connect_state()
        else:
            self._tls.set_accept_state()
        while True:
            with contextlib.suppress(SSL.WantReadError), self._tls_call():
                self._tls.do_handshake()
                break
            await self._read_from_network()
        # The context allows no other group. But the group is set through a private interface of pyOpenSSL, so check.
        if self.group.lower() != GROUP.lower() and not allow_classical:
            raise ChannelError(f"the peer did not use {GROUP}")

    @property
    def group(self) -> str:
        """The negotiated key exchange group."""
        return self._tls.get_group_name() or ""

    @property
    def remote_address(self) -> str:
        """The peer's IP address, for logs. Empty if the connection is not over IP."""
        address = self._writer.get_extra_info("peername")
        return str(address[0]) if isinstance(address, tuple) else ""

    def export_secret(self, label: bytes) -> Secret:
        """Returns the value of the TLS exporter with this label (RFC 8446, section 7.5)."""
        return Secret(self._tls.export_keying_material(label, _EXPORTED_SECRET_BYTES))

    def peer_certificate(self) -> x509.Certificate | None:
        return self._tls.get_peer_certificate(as_cryptography=True)

    def verified_chain(self) -> list[x509.Certificate]:
        """Returns the chain that OpenSSL has built from the peer's leaf to a trusted root."""
        return self._tls.get_verified_chain(as_cryptography=True) or []

    def unverified_chain(self) -> list[x509.Certificate]:
        """Returns the certificates as the TLS server sent them, leaf first."""
        return self._tls.get_peer_cert_chain(as_cryptography=True) or []

    def _take_message(self, limit: int) -> bytes | None:
        """Returns the next message, or None if some of it has yet to be decrypted."""
        if len(self._plaintext) < _LENGTH_PREFIX_BYTES:
            return None
        length = int.from_bytes(self._plaintext[:_LENGTH_PREFIX_BYTES], "big")
        if length > limit:
            raise ChannelError(f"the peer sent a message of {length} bytes, over the limit of {limit}")
        end = _LENGTH_PREFIX_BYTES + length
        if len(self._plaintext) < end:
            return None
        message = bytes(self._plaintext[_LENGTH_PREFIX_BYTES:end])
        del self._plaintext[:end]
        return message

    async def _wait_for_more_plaintext(self) -> None:
        while True:
            try:
                with self._tls_call():
                    self._plaintext += self._tls.recv(_CHUNK_BYTES)
                return
            except SSL.WantReadError:
                await self._read_from_network()

    async def _read_from_network(self) -> None:
        """Waits for bytes from the peer, and hands them to OpenSSL."""
        received = await self._reader.read(_CHUNK_BYTES)
        if not received:
            raise ChannelError("the peer closed the connection")
        self._tls.bio_write(received)

    def _write_to_network(self) -> None:
        """Sends all bytes that OpenSSL has produced."""
        with contextlib.suppress(SSL.WantReadError):  # OpenSSL has no more
            while not self._writer.is_closing():
                self._writer.write(self._tls.bio_read(_CHUNK_BYTES))

    @contextlib.contextmanager
    def _tls_call(self) -> Iterator[None]:
        """Wraps a call to OpenSSL: turns a failure into `ChannelError`, and sends the output, including any alert."""
        try:
            yield
        except SSL.WantReadError:
            raise  # not a failure: OpenSSL needs more bytes from the peer
        except SSL.ZeroReturnError:
            raise ChannelError("the peer closed the connection") from None
        except SSL.Error as error:
            raise self._explain(error) from None
        finally:
            self._write_to_network()

    def _explain(self, error: SSL.Error) -> ChannelError:
        """Returns an error that names the most specific known cause of a TLS failure."""
        if NOT_PINNED_ERROR in self.verify_errors:
            return ChannelError(NOT_PINNED_MESSAGE)
        fatal_codes = self.verify_errors.difference(DATE_ERRORS)
        if fatal_codes:
            code = next(iter(fatal_codes))
            if code in _UNKNOWN_ROOT_ERRORS:
                return ChannelError("the peer's certificate is from another deployment or CA")
            return ChannelError(f"the peer's certificate is not valid (X.509 {code})")
        message = f"TLS failed: {', '.join(openssl.reasons_of(error))}"
        if SSL.SSL_CB_READ_ALERT in self._tls_events:
            return PeerRefused(message)
        return ChannelError(message)
