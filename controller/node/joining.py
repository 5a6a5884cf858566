"""Enrols a node. Its key is made here and never leaves."""

import contextlib

from pqslice.common.errors import BadInput, PqsliceError, cause, printable
from pqslice.common.files import write_private
from pqslice.common.secret import Secret
from pqslice.common.tasks import EXPECTED
from pqslice.controller import protocol
from pqslice.controller.node.disk import Disk, Enrolment
from pqslice.controller.protocol import Certified, Intent, Join, JoinToken, Refused
from pqslice.controller.settings import NODE_PORT, host_and_port
from pqslice.pqc import certificates, tls
from pqslice.pqc.identity import Identity


async def join(disk: Disk, token: JoinToken, replace: bool) -> bool:
    """Returns whether anything changed."""
    if disk.identity_file.exists() and not replace:
        identity = disk.identity()
        root = certificates.fingerprint_of(identity.root)
        if (root, identity.subject.name) == (token.root, token.name):
            return False
        where = "this" if root == token.root else "another"
        raise BadInput(f"this node is already {identity.subject.name} in {where} deployment; --replace enrols it anew")
    # Kept until the certificate is saved, so that a join that was cut short can be repeated with its spent token.
    draft = disk.directory / "joining.pem"
    if not draft.exists():
        write_private(draft, certificates.key_to_pem(certificates.new_key()).reveal())
    key = certificates.key_from_pem(Secret(draft.read_bytes()))
    reply = await _ask(token, Join(token=token.credential, request=certificates.request_for(key)))
    if not isinstance(reply, Certified):
        raise PqsliceError(f"the server refused: {printable(reply.reason, 300) if isinstance(reply, Refused) else ''}")
    chain = certificates.from_pem(reply.chain.encode())
    if certificates.fingerprint_of(chain[-1]) != token.root:
        raise PqsliceError("the server certified us under another root than the token names")
    disk.save(Enrolment(servers=token.servers))
    disk.save(Intent())
    Identity.save(disk.identity_file, key, chain)
    draft.unlink()
    return True


async def _ask(token: JoinToken, request: Join) -> protocol.Message | None:
    failures = []
    for server in token.servers:
        host, port = host_and_port(server, NODE_PORT)
        try:
            root = await tls.fetch_root(host, port, token.root)
            with contextlib.closing(await tls.Endpoint([root]).connect(host, port, "server")) as channel:
                protocol.send(channel, request)
                return await protocol.receive(channel, protocol.LONGEST_JOIN)
        except EXPECTED as error:
            failures.append(f"{server}: {cause(error)}")
    raise PqsliceError(f"cannot join through {'; '.join(failures)}; check that `pqslice serve` runs there")
