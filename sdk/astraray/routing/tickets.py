"""A ticket lets a router call one app at the agents. Agents never see a user's token, and need no server to check."""

import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from astraray.errors import Unauthenticated

LIFETIME = 7 * 86400
"""How long an app goes on taking new connections without a control plane."""
BUILDERS = "~builders"
"""Stands for the app in a ticket to build runtimes. No app can have this name."""
_ALGORITHM = "ES256"


def issue_ticket(key: ec.EllipticCurvePrivateKey, app: str) -> str:
    return jwt.encode({"aud": app, "exp": int(time.time()) + LIFETIME}, key, _ALGORITHM)


def check_ticket(key: ec.EllipticCurvePublicKey, ticket: str, app: str) -> None:
    try:
        jwt.decode(ticket, key, [_ALGORITHM], audience=app, options={"require": ["aud", "exp"]})
    except jwt.InvalidTokenError as error:
        raise Unauthenticated(f"the ticket is not good for {app}: {error}") from None
