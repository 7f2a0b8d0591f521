"""TLS settings for every link.

Certificates name roles, not hosts: a server is `server.astraray` wherever it runs, and a node is
`NAME.node.astraray`. So addresses may change, and NATs and load balancers need no certificate of their own.
"""

import ipaddress
import ssl
from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class Identity:
    """The PEM files with which a process proves who it is, and of the CA that it trusts."""

    ca: Path
    certificate: Path
    key: Path

    @classmethod
    def at(cls, folder: Path) -> "Identity":
        return cls(folder / "ca.pem", folder / "certificate.pem", folder / "key.pem")


def client_context(ca: str, identity: Identity | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=ca)
    if identity:
        context.load_cert_chain(identity.certificate, identity.key)
    return context


def server_context(identity: Identity) -> ssl.SSLContext:
    """A client may show a certificate. One who doesn't must show a token or a ticket in its first frame."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_cert_chain(identity.certificate, identity.key)
    context.load_verify_locations(identity.ca)
    context.verify_mode = ssl.CERT_OPTIONAL
    return context
