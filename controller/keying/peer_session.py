"""Runs one open channel to a peer: gives its messages to the key manager, and sends pings to show it is alive."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from pqslice.common import codec
from pqslice.common.rate_limiter import RateLimiter
from pqslice.common.silence import silence_timeout
from pqslice.common.tasks import run_until_first_ends
from pqslice.controller.keying.key_manager import KeyManager
from pqslice.controller.protocol.server_messages import DEAD_PEER_SECONDS, HEARTBEAT_SECONDS
from pqslice.pqc.kex import messages
from pqslice.pqc.primitives import hybrid
from pqslice.pqc.transport.channel import Channel, ChannelError
from pqslice.pqc.transport.tls import TlsContext

MAX_RATE_LIMITED_MESSAGE_BYTES = 16 * 1024


def load_exchange_code() -> None:
    """Loads the libraries and builds the decoder now, so that the first key exchange need not wait for that."""
    hybrid.Initiator("ML-KEM-1024", "X25519")
    messages.decode(codec.encode(messages.Ping()))


async def run_peer_session(
    keys: KeyManager,
    peer: str,
    channel: Channel,
    tls: TlsContext,
    *,
    on_hello: Callable[[], None] = lambda: None,
    on_other_message: Callable[[bytes], None] = lambda _: None,
    rate_limiter: RateLimiter | None = None,
) -> None:
    """Serves a channel until it breaks.

    `on_hello` is called when the peer's first message has been handled. `on_other_message` gets each message that is
    not part of the key exchange. Pass a `rate_limiter` for a peer that is trusted less than a node: the peer's
    messages are then limited both in number and in length.
    """
    max_bytes = MAX_RATE_LIMITED_MESSAGE_BYTES if rate_limiter else messages.MAX_MESSAGE_BYTES

    async def receive_messages() -> NoReturn:
        while True:
            async with silence_timeout(DEAD_PEER_SECONDS):
                await channel.drain()  # so that a peer that never reads cannot make the send queue grow without end
                received = await channel.receive_batch(max_bytes)
            batch = _decode_exchange_messages(received, on_other_message)
            if batch:
                # Shielded, because the end of this channel must not interrupt a list of actions.
                await asyncio.shield(keys.handle_messages(peer, channel, batch))
                if isinstance(batch[0], messages.Hello):
                    on_hello()
            if channel.peer and channel.peer.root not in tls.roots:
                raise ChannelError("its certificate is from a CA that was retired")
            # Sleep even for 0 seconds: if messages were already waiting, nothing above has let other tasks run.
            pause = rate_limiter.spend(len(received)) if rate_limiter else 0
            await asyncio.sleep(pause)

    async def send_pings() -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            channel.send(codec.encode(messages.Ping()))

    try:
        await keys.handle_channel(peer, channel)
        await run_until_first_ends(receive_messages(), send_pings())
    finally:
        await keys.handle_channel_end(peer, channel)


def _decode_exchange_messages(
    received: list[bytes], on_other_message: Callable[[bytes], None]
) -> list[messages.Message]:
    """Returns the messages that the key exchange needs. Pings are dropped, since arriving is all they are for."""
    batch: list[messages.Message] = []
    for raw in received:
        message = messages.decode(raw)
        if message is None:
            on_other_message(raw)
        elif not isinstance(message, messages.Ping):
            batch.append(message)
    return batch
