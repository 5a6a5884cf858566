"""The real traffic keys, overheard on their way into the engine, are nowhere else."""

import base64
import contextlib
import json
import os
import re
import shutil
import socket
import sysconfig
import threading
from pathlib import Path

import pytest
from support import PQSLICE, eventually, key_search
from support.fabric import Fabric, pair, two_nodes

pytestmark = pytest.mark.system

TOOLS = ("ip", "tc", "nft", "ovs-ofctl", "ovs-appctl", "ethtool", "devlink")


@contextlib.contextmanager
def overhearing(front, back):
    """Relays one Unix socket to another, and gives all that is sent to it."""
    heard = bytearray()

    def relay(source, sink, record):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                record.extend(chunk)
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)

    def serve():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            while True:
                caller, engine = map(stack.enter_context, (listener.accept()[0], socket.socket(socket.AF_UNIX)))
                engine.connect(str(back))
                for way in [(caller, engine, heard), (engine, caller, bytearray())]:
                    threading.Thread(target=relay, args=way, daemon=True).start()

    with socket.socket(socket.AF_UNIX) as listener:
        front.unlink(missing_ok=True)
        listener.bind(str(front))
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield heard
        listener.shutdown(socket.SHUT_RDWR)


def recording_tools(directory, record):
    """A PATH on which each tool first writes its arguments down, since it may be gone before anyone could look."""
    directory.mkdir()
    for tool in TOOLS:
        (directory / tool).write_text(f'#!/bin/sh\necho "$0 $*" >>{record}\nexec {shutil.which(tool)} "$@"\n')
        (directory / tool).chmod(0o700)
    return f"{directory}:{os.environ['PATH']}"


def test_no_traffic_key_is_in_a_log_a_file_a_bundle_a_reply_or_a_command_line(tmp_path):
    with Fabric.up(two_nodes({"red": pair(0), "blue": pair(1)})) as fabric:
        fabric.was_damaged, system, home = True, fabric.system, fabric.system.directory_of("a")
        for process in ("controller", "engine"):
            fabric.lab.stop("a", process, kill=False)
        engine = Path(sysconfig.get_path("scripts"), "pqslice-engine")
        system.start("a", "engine", system.command_in("a", str(engine), "--socket", str(home / "real.sock")))
        eventually((home / "real.sock").exists)
        settings = {"PATH": recording_tools(tmp_path / "bin", home / "commands"), "PQSLICE_LOG_LEVEL": "debug"}
        with overhearing(home / "engine.sock", home / "real.sock") as heard:
            system.start(
                "a", "controller", system.command_in("a", PQSLICE, "run"), settings | {"PQSLICE_BACKEND": "engine"}
            )
            eventually(lambda: fabric.pings("red/one", "10.0.0.2") and fabric.until_healthy())
            replies = [fabric.write("POST", f"/slices/{name}/rekey").content for name in ("red", "blue")]
            replies.append(fabric.cli("trace", "red/one", "red/two", "--json").stdout.encode())
            replies.append(fabric.run("a", PQSLICE, "doctor", "--json", check=False).encode())
            texts = key_search.all_that_is_kept_or_said(fabric, "a", tmp_path) | {"replies": b"".join(replies)}
    keys = [bytes.fromhex(each.decode()) for each in re.findall(rb'"key":"(\w{72})"', heard)]
    assert len(set(keys)) >= 8 and b"ovs-ofctl" in texts[str(home / "commands")]
    for kind in ("store.db", "intent.json", "controller.log", "node/engine.json", "GET /metrics", "/cmdline"):
        assert any(text for name, text in texts.items() if name.endswith(kind)), kind
    assert key_search.found_in(keys, texts) == []

    key = keys[0]  # the control
    planted = [key, key.hex().upper().encode(), repr(key).encode(), json.dumps(list(key)).encode(), bytes(heard)]
    planted += [encode(b"x" * shift + key) for shift in range(5) for encode in (base64.b64encode, base64.b32encode)]
    assert key_search.found_in(keys, dict(enumerate(planted))) == list(range(len(planted)))
