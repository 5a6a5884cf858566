import json
import os
import subprocess
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PQSLICE = str(Path(sysconfig.get_path("scripts"), "pqslice"))
IN_VM = Path("/run/exchange/script").exists()
# Only a bound on how long a failure takes.
PATIENCE = 90 if IN_VM else 40


def eventually(condition, what=None):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, what() if what else "it never became true"
        time.sleep(PATIENCE / 400)
    return result


def pqslice(*arguments, status=0, stdin="", program=(PQSLICE,), **environment):
    """As a user runs it, with none of this machine's own settings."""
    clean = {key: value for key, value in os.environ.items() if not key.startswith("PQSLICE_")}
    defaults = {
        "PQSLICE_LAB": "none",
        "PQSLICE_CONFIG": os.devnull,
        "PQSLICE_STATE_DIR": "/nonexistent",
        "XDG_CONFIG_HOME": "/nonexistent",
    }
    env = clean | defaults | {key: str(value) for key, value in environment.items()}
    done = subprocess.run([*program, *map(str, arguments)], input=stdin, env=env, capture_output=True, text=True)
    assert "Traceback" not in done.stderr and "a bug" not in done.stderr, done.stderr
    assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    if "--json" in arguments:
        done.json = json.loads(done.stdout)
    return done
