"""What `forking` has ready."""

import importlib

from pqslice.controller import protocol
from pqslice.pqc import loader, messages

for module in ("cli.main", "server.main", "node.agent", "node.joining", "support.installation", "support.selftest"):
    importlib.import_module(f"pqslice.controller.{module}")
importlib.import_module("support.forking")
loader.liboqs()
for decode in (protocol.decode, messages.decode):
    decode(b'{"type": "ping"}')
