"""TLS settings for every link.

Certificates name roles, not hosts: a server is `server.astraray` wherever it runs, and a node is
`NAME.node.astraray`. So addresses may change, and NATs and load balancers need no certificate of their own.
"""

import ipaddress
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

from astraray.grants import Revocations

SERVER = "server.astraray"
GATEWAY = "gateway.astraray"
RELAY = "relay.astraray"
_NODE_SUFFIX = ".node.astraray"


def node_identity(node: str) -> str:
    return node + _NODE_SUFFIX


def node_named(identity: str) -> str | None:
    return identity.removesuffix(_NODE_SUFFIX) if identity.endswith(_NODE_SUFFIX) else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Presenter(Protocol):
    """It shows a certificate in its handshakes. Links that are open already are not touched by a new one."""

    def load_cert_chain(self, certfile: Path, keyfile: Path, /) -> None: ...


@dataclass(frozen=True)
class Identity:
    """The PEM files with which a process proves who it is, and of the CA that it trusts."""

    ca: Path
    certificate: Path
    key: Path
    presenters: WeakSet[Presenter] = field(default_factory=WeakSet, init=False, compare=False, repr=False)

    def lend(self, presenter: Presenter) -> None:
        """Give it the certificate now, and again after each renewal."""
        presenter.load_cert_chain(self.certificate, self.key)
        self.presenters.add(presenter)

    @classmethod
    def at(cls, folder: Path) -> "Identity":
        return cls(folder / "ca.pem", folder / "certificate.pem", folder / "key.pem")


class Context(ssl.SSLContext):
    revocations: Revocations | None = None
    """A link on this context is ended if the other end's certificate is revoked, then or later."""


def client_context(ca: str, identity: Identity | None = None, revocations: Revocations | None = None) -> ssl.SSLContext:
    context = Context(ssl.PROTOCOL_TLS_CLIENT)
    context.revocations = revocations
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=ca)
    if identity:
        identity.lend(context)
    return context


def server_context(identity: Identity, revocations: Revocations | None = None) -> ssl.SSLContext:
    """A client may show a certificate. One who doesn't must show a token or a ticket in its first frame."""
    context = Context(ssl.PROTOCOL_TLS_SERVER)
    context.revocations = revocations
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    identity.lend(context)
    context.load_verify_locations(identity.ca)
    context.verify_mode = ssl.CERT_OPTIONAL
    return context
