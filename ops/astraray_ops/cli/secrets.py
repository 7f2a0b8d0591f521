"""Commands for secrets."""

import codecs
import re
import sys
from typing import BinaryIO

import click

from astraray.errors import InvalidInput
from astraray_ops.cli import options

_app = click.option("--app", default="", metavar="APP", help="The app that owns it. Default: it is shared.")


@click.group()
def secret() -> None:
    """Keep the values that apps get as environment variables.

    Example: astraray secret set HF_TOKEN --app embed
    """


# click's own refusal of a further word would print that word, and it is most likely the value.
@secret.command("set", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@click.argument("name")
@_app
@click.option("--file", type=click.File("rb"), help="Read the value from it. Default: standard input, or a prompt.")
@click.option("--rollout/--no-rollout", default=True, help="Whether the apps that use it get a new version now.")
@options.wait
@options.timeout
@options.fleet
def set_(
    name: str, app: str, file: BinaryIO | None, rollout: bool, wait: bool, timeout: float, fleet: str | None
) -> None:
    """Store a secret, and roll it out to the apps that use it.

    The value is never an argument, because others can see those.

    Example: astraray secret set HF_TOKEN --app embed < token.txt
    """
    from astraray.manifest import check_secret_name
    from astraray_ops.cli.output import stages

    if click.get_current_context().args or "=" in name:
        raise click.UsageError("give only a NAME and the options in --help; the value comes from stdin or --file")
    check_secret_name(name)
    with options.connect(fleet, f"setting {_described(name, app)}") as connection:
        if file or not sys.stdin.isatty():
            value = _read(name, file or sys.stdin.buffer)
        else:
            value = click.prompt(f"Value of {name}", hide_input=True, err=True)
        with stages() as progress:
            versions = connection.set_secret(
                name, value, app=app, rollout=rollout, wait=wait, timeout=timeout, progress=progress
            )
    click.echo(f"{name} is set" + "".join(f"; version {number} of {it} has it" for it, number in versions.items()))


def _read(name: str, file: BinaryIO) -> str:
    """Leave out what an editor or a shell adds: a byte order mark, and the end of a lone line."""
    from astraray.secrets import MAX_SIZE

    data = file.read(2 * MAX_SIZE + 8)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < 2 * MAX_SIZE + 8)
    except UnicodeDecodeError:
        raise InvalidInput(f"the value of {name} is not text, as a variable's must be; encode it with base64") from None
    line = re.fullmatch(r"([^\r\n]*)[\r\n]*", text)
    return line[1] if line else text


@secret.command("list")
@options.as_json
@options.fleet
def list_(as_json: bool, fleet: str | None) -> None:
    """Show the secrets, without their values, and the apps that use them.

    Example: astraray secret list
    """
    from astraray_ops.cli.output import print_json, print_table

    with options.connect(fleet) as connection:
        found = connection.secrets()
    if as_json:
        print_json(found)
        return
    rows = []
    for it in found:
        users = (app + " (an earlier value)" * (app in it.outdated) for app in it.used_by)
        rows.append([it.name, it.app or "(shared)", it.at[:19].replace("T", " "), it.by, ", ".join(users)])
    print_table("NAME APP SET(UTC) BY USERS", rows)


@secret.command()
@click.argument("name")
@_app
@options.fleet
def delete(name: str, app: str, fleet: str | None) -> None:
    """Remove a secret that no app uses, with all its earlier values.

    Example: astraray secret delete HF_TOKEN --app embed
    """
    from astraray.manifest import check_secret_name

    check_secret_name(name)
    with options.connect(fleet, f"deleting {_described(name, app)}") as connection:
        connection.delete_secret(name, app=app)
    click.echo(f"{name} is deleted")


def _described(name: str, app: str) -> str:
    return f"the secret {name} of {app}" if app else f"the shared secret {name}"


COMMANDS = [secret]
