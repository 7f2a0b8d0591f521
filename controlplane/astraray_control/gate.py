"""Who a token or a certificate stands for, by the root store as this server has it."""

import asyncio
import datetime
import time
from dataclasses import dataclass

from astraray import tls
from astraray.certificates import certified, key_id
from astraray.credentials import token_hash
from astraray.errors import Overloaded, Unauthenticated
from astraray.grants import Grant, Revocations
from astraray_control.access import Caller, Context, bearer_of
from astraray_control.model.fleet import Member, MemberAdmitted, Revocation, Token
from astraray_control.model.stores import World

RATE, BURST = 200, 2000
"""The calls a second that one server takes from one token, and how many at once. An admin's are not counted."""
_ROLES = {tls.SERVER: "server", tls.GATEWAY: "gateway", tls.RELAY: "relay"}


@dataclass(slots=True)
class Bucket:
    left: float
    at: float

    def take(self, now: float) -> bool:
        self.left, self.at = min(self.left + (now - self.at) * RATE, BURST), now
        if allowed := self.left >= 1:
            self.left -= 1
        return allowed


class Gate:
    def __init__(self, world: World) -> None:
        self._world = world
        self._buckets: dict[str, Bucket] = {}
        self._order: dict[str, tuple[int, int]] = {}
        """For each subject, oldest first: the `turn` at which it was revoked, and up to which grant."""
        self.turn = 0
        self.tokens: dict[str, Token] = {}
        """By hash."""
        self.revocations = Revocations()
        self.sightings: dict[str, MemberAdmitted] = {}
        """Members that have shown a good certificate, and whose records are missing or out of date."""
        self.sighted = asyncio.Event()
        world.root.observe(Token, self._on_token)
        world.root.observe(Revocation, self._on_revocation)

    def by_token(self, secret: str) -> Caller:
        hashed = token_hash(secret)
        self.revocations.check(grant := Grant.of_token(hashed))
        token = self.tokens.get(hashed)
        if not token or (token.provider and token.provider not in self._world.root[Token]):
            raise Unauthenticated("the fleet does not know this token; it may have expired or been revoked")
        if 0 < token.expires <= time.time():
            when = datetime.datetime.fromtimestamp(token.expires, datetime.UTC)
            raise Unauthenticated(f"the token {token.name} expired at {when:%Y-%m-%d %H:%M:%S} UTC")
        return Caller(token.name, token.role, token.apps, grant, token.expires)

    def by_bearer(self, context: Context) -> Caller:
        who = self.by_token(bearer_of(context))
        if who.role != "admin" or who.apps:
            now = time.monotonic()
            if not self._buckets.setdefault(who.name, Bucket(BURST, now)).take(now):
                raise Overloaded(f"the token {who.name} is over its limit of {RATE} calls a second to one server")
        return who

    def by_certificate(self, context: Context) -> Caller:
        """TLS has verified it. Its first name says who holds it."""
        names = [name.decode() for name in context.peer_identities() or [b""]]
        self.revocations.check(grant := Grant.among(names))
        node = tls.node_named(names[0])
        role = "node" if node else _ROLES.get(names[0], "stranger")
        who = Caller(node or grant.subject.rpartition(".")[0] or names[0], role, (), grant)
        if grant.subject:
            member = self._world.root[Member].get(grant.subject)
            if member and member.grant > grant.number:
                raise Unauthenticated(f"another machine has joined as {who.name} since this one did")
            if not member or member.grant < grant.number or (node and member.pool != self._world.pool.pool):
                self.sight(who, context)
        return who

    def sight(self, who: Caller, context: Context) -> None:
        old, pool = self._world.root[Member].get(who.grant.subject), self._world.pool.pool * (who.role == "node")
        key, token = key_id(certified(certificate_of(context))[0]), old.token if old else ""
        seen = MemberAdmitted(who.name, who.role, who.grant.number, time.time(), pool, key, token)
        self.sightings[who.grant.subject] = seen
        self.sighted.set()

    def revoked_since(self, turn: int) -> dict[str, int]:
        news = {}
        for subject, (at, grant) in reversed(self._order.items()):
            if at <= turn:
                break
            news[subject] = grant
        return news

    def _on_token(self, old: Token | None, new: Token | None) -> None:
        if old and not (new and new.sha256 == old.sha256):
            self.tokens.pop(old.sha256, None)
            self._buckets.pop(old.name, None)
            self.revocations.expel(Grant.of_token(old.sha256))
        if new:
            self.tokens[new.sha256] = new

    def _on_revocation(self, old: Revocation | None, new: Revocation | None) -> None:
        if old:
            del self._order[old.subject]
            self.revocations.forget(old.subject)
        if new:
            self.turn += 1
            self._order[new.subject] = self.turn, new.grant
            self.revocations.void(Grant(new.subject, new.grant))


def certificate_of(context: Context) -> bytes:
    return next(iter(context.auth_context()["x509_pem_cert"]))
