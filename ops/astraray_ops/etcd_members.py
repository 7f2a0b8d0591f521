"""An etcd cluster on the fleet's own etcd CA. One file holds all that one member needs."""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

import msgspec

from astraray.certificates import Authority, key_pem, new_key
from astraray.errors import InvalidInput
from astraray.folders import write_private
from astraray.links import join_address
from astraray.tls import Identity

_CLIENT_PORT = 2379
_MOST = 7
_ADDRESS = re.compile(r"(?:https://)?(?:\[([0-9a-f:.]+)\]|([a-z0-9][a-z0-9.-]{0,252}))(?::(\d{1,5}))?/?", re.ASCII)


class Seat(msgspec.Struct, frozen=True):
    """Where a member is. Its peers use the port after the clients'."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Seat":
        found = _ADDRESS.fullmatch(text.strip().lower())
        seat = cls(found[1] or found[2], int(found[3] or _CLIENT_PORT)) if found else None
        if not seat or not 0 < seat.port < 65535 or seat.host in ("0.0.0.0", "::"):
            raise InvalidInput(f"{text!r} is not where others reach a member; write HOST, HOST:PORT or [IPV6]:PORT")
        return seat

    @property
    def name(self) -> str:
        host = self.host.replace(":", "_")
        return host if self.port == _CLIENT_PORT else f"{host}-{self.port}"

    @property
    def client_url(self) -> str:
        return f"https://{join_address(self.host, self.port)}"

    @property
    def peer_url(self) -> str:
        return f"https://{join_address(self.host, self.port + 1)}"


class Member(msgspec.Struct, frozen=True):
    seat: Seat
    cluster: list[Seat]
    cluster_token: str
    """Keeps a survivor of an earlier cluster at the same addresses out of this one."""
    ca: str
    certificate: str
    key: str

    def __repr__(self) -> str:
        return f"Member({self.seat})"

    @classmethod
    def load(cls, path: Path) -> "Member":
        try:
            return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=cls)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InvalidInput(f"{path} is not a file from `astraray admin etcd-members`: {error}") from None

    def save(self, path: Path) -> None:
        write_private(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def save_identity(self, identity: Identity) -> Identity:
        for path, pem in ((identity.ca, self.ca), (identity.certificate, self.certificate), (identity.key, self.key)):
            write_private(path, pem.encode())
        return identity


def issue_members(authority: Authority, addresses: Sequence[str]) -> list[Member]:
    seats = [Seat.parse(address) for words in addresses for address in words.split(",")]
    if not 0 < len(seats) <= _MOST:
        raise InvalidInput(f"an etcd cluster has from 1 to {_MOST} members; three outlive the loss of one")
    urls = [url for seat in seats for url in (seat.client_url, seat.peer_url)]
    if twice := [url for url in urls if urls.count(url) > 1]:
        raise InvalidInput(f"two members would listen at {twice[0]}; each takes its port and the next")
    token = secrets.token_hex(8)

    def issue(seat: Seat) -> Member:
        key = new_key()
        # A peer's certificate must name the address that it calls from, which on loopback is always this one.
        certificate = authority.sign(key.public_key(), [seat.host, "127.0.0.1"])
        return Member(seat, seats, token, authority.pem.decode(), certificate.decode(), key_pem(key).decode())

    return [issue(seat) for seat in seats]


def flags(member: Member, data: Path, identity: Identity, listen: str | None, *, existing: bool) -> list[str]:
    """Return etcd's flags. It heeds those about the first cluster only while it has no data."""
    bound = Seat(listen or _bindable(member.seat.host), member.seat.port)
    settings = {
        "name": member.seat.name,
        "data-dir": data,
        "listen-client-urls": bound.client_url,
        "listen-peer-urls": bound.peer_url,
        "advertise-client-urls": member.seat.client_url,
        "initial-advertise-peer-urls": member.seat.peer_url,
        "initial-cluster": ",".join(f"{seat.name}={seat.peer_url}" for seat in member.cluster),
        "initial-cluster-token": member.cluster_token,
        "initial-cluster-state": "existing" if existing else "new",
        "pre-vote": "true",  # or a member that comes back unseats the leader
        "snapshot-count": 10_000,
        "quota-backend-bytes": 8 * 2**30,
        "logger": "zap",
    }
    files = {"cert-file": identity.certificate, "key-file": identity.key, "trusted-ca-file": identity.ca}
    mutual_tls: dict[str, object] = {side + name: value for side in ("", "peer-") for name, value in files.items()}
    mutual_tls |= {"client-cert-auth": "true", "peer-client-cert-auth": "true"}
    return [f"--{name}={value}" for name, value in {**settings, **mutual_tls}.items()]


def _bindable(host: str) -> str:
    """etcd refuses to listen at a name."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return "127.0.0.1" if host == "localhost" else "0.0.0.0"
