"""How a daemon is told its fleet: `--join` with a join token, or `--credentials` with a server's file."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from astraray.errors import InvalidInput, Unavailable
from astraray_ops.cli.options import FILE

if TYPE_CHECKING:
    from astraray.credentials import Credentials

F = TypeVar("F", bound=Callable[..., Any])
VARIABLE = "ASTRARAY_JOIN"
_LONGEST_FILE = 2**16


def options(command: F) -> F:
    words = f"A join token, or a file that holds one. Default: ${VARIABLE}."
    command = click.option("--credentials", type=FILE, help="Instead of --join: a file that a server wrote.")(command)
    return click.option("--join", metavar="TOKEN|FILE", help=words)(command)


def token_in(text: str) -> str:
    """Take a token, or read it from the file that `text` names."""
    if text.strip().startswith("astra_") and not os.path.exists(text):  # noqa: PTH110, which allows a name of any length
        return text
    try:
        with Path(text).open("rb") as file:
            data = file.read(_LONGEST_FILE)
    except (OSError, ValueError):
        raise InvalidInput("that is neither a token, which starts with astra_, nor a file that can be read") from None
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", errors="replace")


def credentials(join: str | None, file: Path | None, state: Path) -> "Credentials":
    """The fleet's CA is fetched once, and kept in `state`. After that a daemon starts with no server, and no token."""
    from astraray.credentials import Credentials
    from astraray.tokens import parse_token, pin_of

    inherited = os.environ.pop(VARIABLE, "")  # so that no app inherits it
    if join and file:
        raise click.UsageError("give --join or --credentials, not both")
    if file:
        return Credentials.load(file)
    kept, saved = state / "fleet.json", None
    with contextlib.suppress(InvalidInput):
        saved = Credentials.load(kept)
    if not (given := join or inherited):
        if saved:
            return saved
        raise click.UsageError("give --join TOKEN; `astraray admin token create` makes one")
    token, pin, servers = parse_token(token_in(given))
    if not servers:
        raise InvalidInput("this token names no server; a daemon needs one that was made with its own --role")
    ca = saved.ca if saved and pin_of(saved.ca) == pin else _await_ca(servers, pin)
    if saved != (fleet := Credentials(servers, ca, "")):
        fleet.save(kept)
    return Credentials(servers, ca, token)


def _await_ca(servers: list[str], pin: str) -> str:
    from astraray.tokens import pinned_ca

    said = ""
    while True:
        try:
            return pinned_ca(servers, pin)
        except Unavailable as error:
            if str(error) != said:
                click.echo(f"cannot join yet: {(said := str(error))}", err=True)
            time.sleep(1)
