"""A node that is marked as a builder makes runtimes for clients on other platforms."""

from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from astraray.links import Link, Message
from astraray_agent.roles import Site


class Build(Message, frozen=True):
    ticket: str


Visit = Build


async def receive(link: Link[Any], greeting: Build, site: Site, ticket_key: ec.EllipticCurvePublicKey) -> None:
    link.close()
