"""The file that says where a fleet is, how to recognise it, and who we are to it."""

import hashlib
import os
from pathlib import Path

import msgspec

from astraray import folders
from astraray.errors import InvalidInput, Unavailable

LOCAL = "local"


class Credentials(msgspec.Struct, frozen=True):
    servers: list[str]
    ca: str
    token: str

    def __repr__(self) -> str:
        return f"Credentials(servers={self.servers})"

    @classmethod
    def load(cls, path: Path) -> "Credentials":
        try:
            return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=cls)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InvalidInput(f"cannot read the credentials in {path}: {error}") from None

    def save(self, path: Path) -> None:
        folders.write_private(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def token_hash(token: str) -> str:
    """Tokens are 256 random bits, so a plain hash is as good as a slow one."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def saved_fleet(home: Path, name: str) -> Path:
    return home / "fleets" / f"{name}.json"


def find_fleet(fleet: str | os.PathLike[str] | None) -> tuple[str, Credentials]:
    """Resolve the name of a saved fleet, or the path of a credentials file."""
    name = os.fspath(fleet or os.environ.get("ASTRARAY_FLEET") or LOCAL)
    for path in (saved_fleet(folders.home(), name), Path(name)):
        if path.is_file():
            return name, Credentials.load(path)
    if name == LOCAL:
        raise Unavailable("no fleet is running; start one with `astraray up`")
    saved = ", ".join(sorted(path.stem for path in (folders.home() / "fleets").glob("*.json")))
    hint = f"the saved fleets are {saved}" if saved else "save one with `astraray login URL --name NAME`"
    raise InvalidInput(
        f"{name!r} is neither a fleet saved in {folders.home() / 'fleets'} nor a credentials file; {hint}"
    )
