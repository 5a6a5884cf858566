"""Two nodes' channels over real TLS, on the loopback device of a new namespace."""

import asyncio
import subprocess
from unittest.mock import Mock

import pytest

from pqslice.common.namespaces import run_in_namespace
from pqslice.controller.agent.peers import channels
from pqslice.controller.agent.peers.channels import Channels
from pqslice.controller.keying.key_manager import KeyManager
from pqslice.controller.protocol.intent import Peer
from pqslice.pqc.pki import certificates
from pqslice.pqc.pki.certificates import Authority, Subject
from pqslice.pqc.pki.identity import Identity
from pqslice.pqc.transport.tls import TlsContext

pytestmark = pytest.mark.system

ADDRESSES = {"a": "127.0.1.1", "b": "127.0.1.2"}


class Node:
    def __init__(self, name, root, directory):
        issuer = root.new_intermediate("abc", "server")
        key = certificates.new_key()
        leaf = issuer.issue(Subject("abc", "node", name), key.public_key())
        identity = Identity.save(directory / name, key, [leaf, issuer.certificate, root.certificate])
        self.tls = TlsContext([root.certificate], identity)
        self.as_peer = Peer.model_construct(
            control_address=ADDRESSES[name], fingerprint=certificates.fingerprint_of(leaf)
        )
        self.outcomes = asyncio.Queue()
        self.channels = Channels(
            name=name,
            address=ADDRESSES[name],
            port=7472,
            tls=self.tls,
            keys=KeyManager(name, backend=Mock(), on_change=lambda: None),
            on_change=lambda: self.outcomes.put_nowait(dict(self.channels.problems)),
        )


@pytest.mark.parametrize("is_expected", [True, False])
def test_a_node_that_is_ahead_of_its_peer_is_refused_only_if_the_peer_never_learns_of_it(
    tmp_path, monkeypatch, is_expected
):
    async def scenario():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        root = Authority.new_root("abc")
        node_a, node_b = (Node(name, root, tmp_path) for name in ADDRESSES)
        accept = node_b.tls.accept

        async def accept_and_get_the_intent_later(*arguments):
            channel = await accept(*arguments)
            if is_expected:
                asyncio.get_running_loop().call_later(0.05, node_b.channels.set_peers, {"a": node_a.as_peer})
            return channel

        monkeypatch.setattr(node_b.tls, "accept", accept_and_get_the_intent_later)
        tasks = [asyncio.create_task(node.channels.run()) for node in (node_a, node_b)]
        while not subprocess.getoutput(f"ss -Hltn src {ADDRESSES['b']}"):
            await asyncio.sleep(0.01)
        node_a.channels.set_peers({"b": node_b.as_peer})
        first_outcome = await node_a.outcomes.get()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return first_outcome

    monkeypatch.setattr(channels, "MAX_SECONDS_FOR_EXPECTED_PEER", 60 if is_expected else 0.05)
    first_outcome = run_in_namespace(None, lambda: asyncio.run(scenario()))
    assert first_outcome == {"b": "" if is_expected else "the peer closed the connection"}
