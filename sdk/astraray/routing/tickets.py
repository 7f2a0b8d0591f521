"""A ticket lets a router call one app at the agents. Agents never see a user's token, and need no server to check."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from astraray.errors import Unauthenticated
from astraray.grants import Grant, Revocations

LIFETIME = 7 * 86400
"""How long an app goes on taking new connections without a control plane."""
BUILDERS = "~builders"
"""Stands for the app in a ticket to build runtimes. No app can have this name."""
_ALGORITHM = "ES256"


class Bearer(NamedTuple):
    """Whom a ticket was issued to."""

    grant: Grant = Grant()
    expires: float = 0
    """When its token does, or 0. That ends its open links too, as the end of a ticket's own lifetime does not."""


def issue_ticket(key: ec.EllipticCurvePrivateKey, app: str, bearer: Bearer = Bearer()) -> str:  # noqa: B008
    claims = {"sub": bearer.grant.subject, "grant": bearer.grant.number, "ends": bearer.expires}
    return jwt.encode({"aud": app, "exp": int(time.time()) + LIFETIME, **claims}, key, _ALGORITHM)


def check_ticket(key: ec.EllipticCurvePublicKey, ticket: str, app: str) -> Bearer:
    try:
        claims = jwt.decode(ticket, key, [_ALGORITHM], audience=app, options={"require": ["aud", "exp", "sub"]})
    except jwt.InvalidTokenError as error:
        raise Unauthenticated(f"the ticket is not good for {app}: {error}") from None
    if 0 < claims["ends"] <= time.time():
        raise Unauthenticated(f"the ticket is not good for {app}: its token has expired")
    return Bearer(Grant(claims["sub"], claims["grant"]), claims["ends"])


class Tickets(NamedTuple):
    """What an agent checks tickets against."""

    key: ec.EllipticCurvePublicKey
    revocations: Revocations

    @contextlib.contextmanager
    def admitting(self, ticket: str, app: str, end: Callable[[], object]) -> Iterator[None]:
        """Raise if the ticket is not good, and call `end` when its bearer is revoked or expires."""
        grant, expires = check_ticket(self.key, ticket, app)
        with self.revocations.admitting(grant, end), contextlib.ExitStack() as stack:
            if expires:
                stack.callback(asyncio.get_running_loop().call_later(expires - time.time(), end).cancel)
            yield
