"""API and join tokens. The store has only their digests."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from pqslice.common.secret import Secret
from pqslice.controller.server.state import Role, State, Token

KEPT_AFTER_EXPIRY = timedelta(days=7)  # so that a late user is told why it fails


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    tenant: str | None = None

    def sees(self, tenant: str | None) -> bool:
        return self.role != "tenant" or tenant == self.tenant


def issue(
    draft: State, name: str, role: Role | Literal["join", "client"], lifetime: int | None, tenant: str | None = None
) -> Secret:
    now, token_id = datetime.now(UTC).replace(microsecond=0), secrets.token_hex(6)
    for old_id, old in list(draft.tokens.items()):
        if old.expires and old.expires + KEPT_AFTER_EXPIRY < now:
            del draft.tokens[old_id]
    token = Secret(f"pqs_{token_id}_{secrets.token_urlsafe(32)}".encode())
    expires = None if lifetime is None else now + timedelta(seconds=lifetime + 1)
    draft.tokens[token_id] = Token(
        digest=_digest(token), name=name, role=role, tenant=tenant, created=now, expires=expires
    )
    return token


def id_of(token: Secret) -> str:
    return token.reveal()[4:16].decode(errors="replace")


def find(state: State, token: Secret) -> Token | None:
    """Also one that has expired."""
    found = state.tokens.get(id_of(token))
    return found if found and hmac.compare_digest(found.digest, _digest(token)) else None


def has_expired(token: Token) -> bool:
    return token.expires is not None and token.expires <= datetime.now(UTC)


def caller(state: State, token: Secret) -> Caller | None:
    found = find(state, token)
    if found is None or found.role == "join" or found.role == "client" or has_expired(found):
        return None
    return Caller(found.name, found.role, found.tenant)


def _digest(token: Secret) -> str:
    """A plain hash is enough for 256 random bits."""
    return hashlib.sha384(token.reveal()).hexdigest()
