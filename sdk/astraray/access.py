"""A client's calls about tokens and certificates."""

from collections.abc import Sequence
from typing import Any

from astraray.control import Control
from astraray.credentials import token_hash
from astraray.tokens import DAEMONS, join_token, new_token
from astraray_proto import access_pb2 as pb
from astraray_proto.access_pb2_grpc import AccessStub

_MOST_SERVERS = 5


async def create_token(
    control: Control, name: str, role: str, *, apps: Sequence[str] = (), expires: float | None = None, node: str = ""
) -> str:
    """Return the token, or a join token if it is a daemon's. Only its hash leaves this process.

    `expires` is in seconds: 0 for never, or None for the role's default. A provider's tokens are named for it.
    """
    token = new_token(control.credentials.ca)
    request = pb.CreateTokenRequest(name=name, role=role, sha256=token_hash(token), apps=apps, node=node)
    if expires is not None:
        request.lifetime = expires
    made = await control.ask("CreateToken", request, stub=AccessStub)
    return join_token(token, made.servers[:_MOST_SERVERS]) if role in DAEMONS else token


async def who_am_i(control: Control) -> pb.Token:
    token: pb.Token = await control.ask("WhoAmI", pb.WhoAmIRequest(), stub=AccessStub)
    return token


async def tokens(control: Control) -> list[pb.Token]:
    return await _pages(control, "ListTokens", "tokens", "name")


async def certificates(control: Control) -> list[pb.Certificate]:
    return await _pages(control, "ListCertificates", "certificates", "id")


async def revoke_token(control: Control, name: str) -> int:
    """Return how many members joined with it. They stay."""
    return int((await control.ask("RevokeToken", pb.RevokeTokenRequest(name=name), stub=AccessStub)).members)


async def revoke_certificate(control: Control, name: str, *, unlisted: bool = False) -> str:
    """Return the name of the token that it joined with, if that is still good."""
    request = pb.RevokeCertificateRequest(name=name, unlisted=unlisted)
    return str((await control.ask("RevokeCertificate", request, stub=AccessStub)).token)


async def _pages(control: Control, method: str, field: str, key: str) -> list[Any]:
    found: list[Any] = []
    while True:
        request = pb.PageRequest(after=getattr(found[-1], key) if found else "")
        if not (page := getattr(await control.ask(method, request, stub=AccessStub), field)):
            return found
        found += page
