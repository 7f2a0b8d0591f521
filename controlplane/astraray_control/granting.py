"""The decisions about tokens and members. No I/O."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import cast, get_args

from astraray.errors import InvalidInput, NotFound, PermissionDenied
from astraray.grants import Grant
from astraray.manifest import check_name, suggest
from astraray.routing import tickets
from astraray.tokens import DAEMONS, JOINERS
from astraray_control.access import Caller
from astraray_control.model.fleet import (
    Member,
    MemberAdmitted,
    MemberRemoved,
    Revocation,
    RevocationLapsed,
    Revoked,
    Role,
    Token,
    TokenCreated,
    TokenRemoved,
)
from astraray_control.model.nodes import Node
from astraray_control.model.stores import World
from astraray_control.nodes.transitions import check_node_name
from astraray_control.store.state import Change, Step
from astraray_proto.access_pb2 import CreateTokenRequest

HOUR, DAY = 3600, 86400
MOST_TOKENS = 10_000
"""Of those that admins have made, and again of each provider's."""
MOST_APPS = 100
_LONGEST = 3650 * DAY


def token_from(request: CreateTokenRequest, who: Caller, now: float) -> TokenCreated:
    name, role, provider = request.name, request.role, who.name if who.role == "provider" else ""
    if role not in (roles := get_args(Role)):
        raise InvalidInput(f"a role is one of {', '.join(roles)}, not {role[:40]!r}")
    if not re.fullmatch("[0-9a-f]{64}", request.sha256):
        raise InvalidInput("`sha256` must be the token's SHA-256, as 64 hexadecimal digits")
    usual = HOUR if provider else DAY if role in JOINERS else 0
    lifetime = request.lifetime if request.HasField("lifetime") else usual
    if not (math.isfinite(lifetime) and 0 <= lifetime <= _LONGEST):
        raise InvalidInput("a token lasts for up to 10 years, or for ever")
    if not provider:
        check_name("token name", name)
    elif role != "node" or not 0 < lifetime <= DAY:
        raise PermissionDenied("a provider may make only nodes' join tokens, which last a day at most")
    else:
        name = f"{provider}.{request.sha256[:12]}"
    if request.apps and role in DAEMONS:
        raise InvalidInput(f"a {role}'s token cannot be limited to apps")
    if len(request.apps) > MOST_APPS:
        raise InvalidInput(f"a token names at most {MOST_APPS} apps")
    for app in request.apps:
        check_name("app name", app)
    if request.node:
        check_node_name(request.node)
        if role != "node":
            raise InvalidInput("only a token with the role node can be for one node")
    apps, expires = tuple(sorted(set(request.apps))), lifetime and round(now + lifetime, 3)
    return TokenCreated(name, cast(Role, role), request.sha256, apps, expires, request.node, provider)


def create_token(world: World, by_hash: Mapping[str, Token], token: TokenCreated, now: float) -> Step:
    tokens, twin = world.root[Token], by_hash.get(token.sha256)
    if twin and (twin.name, twin.role, twin.apps) == (token.name, token.role, token.apps):
        return []
    if twin or Grant.of_token(token.sha256).subject in world.root[Revocation]:
        raise InvalidInput("this token has been used before; make a new one")
    if (old := tokens.get(token.name)) and not _expired(old, now):
        raise InvalidInput(f"there is a token named {token.name} already; revoke it, or choose another name")
    if len(tokens) >= MOST_TOKENS and sum(it.provider == token.provider for it in tokens.values()) >= MOST_TOKENS:
        raise InvalidInput(f"there are {MOST_TOKENS:,} tokens, which is the limit; revoke some, or let them expire")
    limits = [f" for {name}" for name in (", ".join(token.apps), token.node) if name]
    return [Change(token.name, token, f"it has the role {token.role}{''.join(limits)}")]


def revoke_token(world: World, name: str, now: float) -> Step:
    tokens = world.root[Token]
    if not (token := tokens.get(name)):
        named = [it.name for it in tokens.values() if not it.provider]
        raise NotFound(f"there is no token {name[:80]!r}{suggest(name[:80], named)}")
    if [it for it in tokens.values() if it.role == "admin" and not it.apps and not _expired(it, now)] == [token]:
        raise InvalidInput(f"{name} is the last admin's token; make another one first")
    subject = Grant.of_token(token.sha256).subject
    return [
        Change(name, TokenRemoved(), "it was revoked"),
        Change(subject, Revoked(subject, 0, now), f"the token {name} was revoked"),
    ]


def made_by(world: World, provider: str) -> list[Step]:
    made = (token.name for token in world.root[Token].values() if token.provider == provider)
    return [[Change(name, TokenRemoved(), f"{provider}, which made it, was revoked")] for name in made]


def join(world: World, token: Token, name: str, pool: str, key: str, now: float) -> Step:
    """A name belongs to the key that first asked for it. Only a token that was made for that name can take it over."""
    subject, by = f"{name}.{token.role}", token.provider or token.name
    old, revocation = world.root[Member].get(subject), world.root[Revocation].get(subject)
    if token.node not in ("", name):
        raise PermissionDenied(f"this token is for the node {token.node}, not for {name}")
    if old and old.key == key:
        return []
    if old and not (token.node and token.provider in ("", old.token)):
        raise PermissionDenied(
            f"the name {name} belongs to another machine, so choose another --name; or if that one is gone for good, "
            f"free the name with `astraray admin certificate revoke {name}`"
        )
    # However the servers' clocks differ, it is above all that came before.
    number = max(int(now * 1000), *(it.grant + 1 for it in (old, revocation) if it), 1)
    admitted = MemberAdmitted(name, token.role, number, now, pool, key, by)
    changes = [Change(subject, admitted, f"it joined with the token {token.name}")]
    if old:
        changes.append(Change(subject, Revoked(subject, number - 1, now), f"another machine has joined as {name}"))
    return changes


def find_member(world: World, name: str) -> Member | None:
    members = world.root[Member]
    return next((members[id] for role in JOINERS if (id := f"{name}.{role}") in members), None)


def revoke_member(world: World, name: str, now: float, *, unlisted: bool) -> Step:
    check_node_name(name)
    member = find_member(world, name)
    subjects = [f"{name}.{role}" for role in ([member.role] if member else JOINERS)]
    if not (member or unlisted):
        if any(subject in world.root[Revocation] for subject in subjects):
            return []
        hint = suggest(name, [it.name for it in itertools.islice(world.root[Member].values(), 10_000)])
        raise NotFound(
            f"no certificate is listed for {name!r}{hint or '; if it has been gone for long, add --unlisted'}"
        )
    number = max(int(now * 1000), member.grant if member else 0)
    why = f"the certificate of {name} was revoked"
    removal = [Change(subjects[0], MemberRemoved(), "its certificate was revoked")] if member else []
    return [*removal, *(Change(subject, Revoked(subject, number, now), why) for subject in subjects)]


def relist(world: World, subject: str, seen: MemberAdmitted) -> Step:
    """A member that comes back after its name was freed, or after a restore, holds the name again."""
    old, revocation = world.root[Member].get(subject), world.root[Revocation].get(subject)
    if (revocation and revocation.grant >= seen.grant) or (old and old.grant > seen.grant):
        return []
    if old and (old.grant, old.pool) == (seen.grant, seen.pool) and old.at > seen.at - HOUR:
        return []
    return [Change(subject, seen, "it showed its certificate")]


def lapses(world: World, now: float, lifetime: float) -> Iterator[Step]:
    """What has run out. `lifetime` is a certificate's. Of nodes, only this pool's are judged."""
    root, nodes = world.root, world.pool[Node]
    for token in root[Token].values():
        if _expired(token, now - (60 if token.provider else 7 * DAY)):
            yield [Change(token.name, TokenRemoved(), "it has expired")]
    for subject, member in root[Member].items():
        if member.role != "node":
            if member.at < now - lifetime:
                yield [Change(subject, MemberRemoved(), "its certificate has expired")]
        elif member.pool == world.pool.pool and member.at < now - HOUR and member.name not in nodes:
            yield [Change(subject, MemberRemoved(), "its node has been gone for long, so the name is free")]
    for revocation in root[Revocation].values():
        if revocation.at < now - max(lifetime, tickets.LIFETIME) - DAY:
            yield [Change(revocation.subject, RevocationLapsed(), "all that it voided has expired")]


def _expired(token: Token, now: float) -> bool:
    return 0 < token.expires <= now
