"""Looks for keys in whatever a fabric writes or says, in every usual encoding."""

import base64
import json
import re
import tarfile
from pathlib import Path

from support import PQSLICE

PIECE = 15  # bytes; enough that no text has them by chance


def spellings(key):
    """Of three pieces, so that one of them is aligned wherever the key stands in longer base64. Five for base32."""
    for start in range(5):
        piece = key[start : start + PIECE]
        yield from (piece, piece[::-1], repr(piece)[2:-1].encode(), json.dumps(piece.decode("latin-1"))[1:-1].encode())
        yield from (base64.b64encode(piece), base64.urlsafe_b64encode(piece), base64.b32encode(piece))
        for separator in (b"", b":", b" ", b"-"):
            text = separator.join(b"%02x" % byte for byte in piece)
            yield from (text, text.upper())
        yield from (separator.join(b"%d" % byte for byte in piece) for separator in (b",", b", ", b" "))
    yield from (b"%d" % int.from_bytes(part, "big") for part in (key, key[:32]))


def found_in(keys, texts):
    """The names of the texts that hold one."""
    pattern = re.compile(b"|".join(re.escape(each) for key in keys for each in spellings(key)))
    return [name for name, text in texts.items() if pattern.search(text)]


def all_that_is_kept_or_said(fabric, node, scratch):
    """Every file of the lab, a bundle, every reply that needs no argument, and each process's command and settings."""
    texts = {str(file): file.read_bytes() for file in fabric.system.directory.rglob("*") if file.is_file()}
    fabric.run(node, "env", f"--chdir={scratch}", PQSLICE, "bundle")
    with tarfile.open(scratch / "pqslice-bundle.tar.gz") as bundle:
        texts |= {entry.name: bundle.extractfile(entry).read() for entry in bundle}
    root = fabric.lab.login.url
    for path, methods in fabric.api.get(f"{root}/openapi.json").json()["paths"].items():
        if "get" in methods and "{" not in path:
            query = {"follow": False, "history": True} if path.endswith("events") else {}
            texts[f"GET {path}"] = fabric.api.get(root + path, params=query).content
    for pid in fabric.system.all_pids():
        texts |= {f"/proc/{pid}/{part}": Path(f"/proc/{pid}/{part}").read_bytes() for part in ("cmdline", "environ")}
    return texts
