"""A server's own files: its keys, its store, and the `ovsdb-server` that serves it."""

import asyncio
import contextlib
import ctypes
import secrets
import shutil
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pqslice.common.errors import BadInput, Fatal, PqsliceError
from pqslice.common.files import private_directory, sole_owner, sync_directory, write_private
from pqslice.common.tasks import run_tool
from pqslice.controller.server import store, tokens
from pqslice.controller.server.state import FORMAT, ONLY, Meta, State
from pqslice.pqc import certificates
from pqslice.pqc.certificates import Authority, Subject
from pqslice.pqc.identity import Identity

SERVER_NAME = "server"
RENEW_WITHIN = timedelta(days=120)
NO_OVS = "is not installed; install Open vSwitch (apt install openvswitch-switch)"
_PR_SET_PDEATHSIG = 1


class Deployment:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.database = directory / "store.db"
        self.root_file = directory / "root.pem"
        self.admin_token_file = directory / "admin.token"
        self._issuer_file, self._identity_file = directory / "issuer.pem", directory / "identity.pem"
        self._advertised_file = directory / "advertised"

    async def create(self, advertise: str) -> bool:
        """Returns whether anything changed. The store comes last, so a run that was cut short starts over."""
        if not shutil.which("ovsdb-tool"):
            raise PqsliceError(f"ovsdb-tool {NO_OVS}")
        with sole_owner(self.directory / "init.lock", "pqslice init"):
            if self.database.exists():
                if self.advertised != advertise:
                    raise BadInput(f"{self.directory} holds a deployment at {self.advertised}; nothing was changed")
                return False
            if self._advertised_file.exists():
                raise PqsliceError(f"{self.directory} has keys but no store; restore store.db, or remove the directory")
            name = secrets.token_hex(8)
            root = Authority.new_root(name)
            issuer = root.new_intermediate(name, SERVER_NAME)
            Identity.save(self.root_file, root.key, [root.certificate])
            Identity.save(self._issuer_file, issuer.key, [issuer.certificate, root.certificate])
            self._certify_self(name)
            state = State(meta={ONLY: Meta(format=FORMAT, deployment=name, servers=[advertise])})
            write_private(self.admin_token_file, tokens.issue(state, "admin", "admin", None).reveal() + b"\n")
            draft = self.directory / "store.new"
            draft.unlink(missing_ok=True)
            await run_tool("ovsdb-tool", "create", str(draft), str(store.SCHEMA))
            await run_tool("ovsdb-tool", "transact", str(draft), store.first_transaction(state))
            write_private(self._advertised_file, advertise.encode())
            write_private(self.database, draft.read_bytes())
            for left_over in (draft, self.directory / ".store.new.~lock~"):
                left_over.unlink(missing_ok=True)
            sync_directory(self.directory)
        return True

    @property
    def advertised(self) -> str:
        return self._advertised_file.read_text()

    def issuer(self) -> Identity:
        return Identity.load(self._issuer_file)

    def identity(self) -> Identity:
        """Renewed if its end is near."""
        if not self.database.exists():
            raise PqsliceError(f"there is no deployment in {self.directory}; run `pqslice init --advertise ADDRESS`")
        identity = Identity.load(self._identity_file)
        if identity.expires - datetime.now(UTC) < RENEW_WITHIN:
            return self._certify_self(identity.subject.deployment)
        return identity

    def _certify_self(self, name: str) -> Identity:
        issuer, key = self.issuer(), certificates.new_key()
        leaf = issuer.as_authority().issue(Subject(name, "server", SERVER_NAME), key.public_key())
        return Identity.save(self._identity_file, key, [leaf, *issuer.chain])

    async def serve_store(self, socket: Path) -> None:
        """Runs `ovsdb-server` until it ends. It ends with us, even if we are killed."""
        private_directory(socket.parent)
        prctl = ctypes.CDLL(None).prctl
        try:
            process = await asyncio.create_subprocess_exec(
                *("ovsdb-server", str(self.database), f"--remote=punix:{socket}", "--no-chdir"),
                *(f"--unixctl={socket.with_suffix('.ctl')}", "-vconsole:warn", "-vfatal_signal:off", "-vsyslog:off"),
                stdin=asyncio.subprocess.DEVNULL,
                process_group=0,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        except FileNotFoundError:
            raise Fatal(f"ovsdb-server {NO_OVS}") from None
        try:
            raise PqsliceError(f"ovsdb-server ended with status {await process.wait()}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
