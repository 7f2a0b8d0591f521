"""Commands for tokens, certificates and saved fleets."""

import datetime
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from astraray import folders
from astraray.errors import InvalidInput
from astraray_ops.cli import joining, options

if TYPE_CHECKING:
    from astraray.control import Control

T = TypeVar("T")
_ROLES = ("admin", "deployer", "caller", "node", "gateway", "relay", "provider")


def _ask(opening: Callable[[], "Control"], change: str, call: Callable[["Control"], Awaitable[T]]) -> T:
    import asyncio

    async def ask() -> T:
        control = opening()
        if change:
            click.echo(f"{change} on fleet {control.name} ({', '.join(control.credentials.servers)})", err=True)
        try:
            return await call(control)
        finally:
            await control.channels.close()

    return asyncio.run(ask())


def _on(fleet: str | None, change: str, call: Callable[["Control"], Awaitable[T]]) -> T:
    from astraray.control import Control

    return _ask(lambda: Control(fleet), change, call)


def _as_server(state: Path) -> "Control":
    """A server's own certificate opens its port for members, which is the one after the API's."""
    from astraray import tls
    from astraray.channels import Channels
    from astraray.control import Control
    from astraray.credentials import Credentials
    from astraray.links import join_address, split_address

    control = Control(credentials := Credentials.load(state / "admin.json"))
    ports = [join_address(host, port + 1) for host, port in map(split_address, credentials.servers)]
    control.channels = Channels.to_servers(ports, credentials.ca, identity=tls.Identity.at(state / "tls"))
    return control


def _when(seconds: float) -> str | None:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}" if seconds else None


@click.group()
def token() -> None:
    """Make, list and revoke tokens.

    Example: astraray admin token create ci --role deployer --app ocr
    """


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(_ROLES, case_sensitive=False), required=True)
@click.option("--app", "apps", multiple=True, metavar="APP", help="Only for this app. May be repeated.")
@click.option(
    "--expires",
    callback=options.duration,
    metavar="TIME|never",
    help="Such as 90d. Default: 24h for a join token, else never.",
)
@click.option("--node", default="", metavar="NAME", help="Only this node may join, and it may take the name over.")
@click.option("--state", type=options.PATH, metavar="DIR", help="With no admin's token: a running server's folder.")
@options.as_json
@options.fleet
def create(
    name: str,
    role: str,
    apps: tuple[str, ...],
    expires: float | None,
    node: str,
    state: Path | None,
    as_json: bool,
    fleet: str | None,
) -> None:
    """Make a token, and print it. It cannot be shown again.

    People have the roles admin, deployer and caller. The others are for daemons, which take the token as --join.

    Example: astraray admin token create rack-7 --role node --expires 2h
    """
    from astraray.access import create_token
    from astraray_ops.cli.output import print_json

    def call(control: "Control") -> Awaitable[str]:
        return create_token(control, name, role, apps=apps, expires=expires, node=node)

    change = f"creating the token {name}"
    secret = _ask(lambda: _as_server(state), change, call) if state else _on(fleet, change, call)
    print_json({"name": name, "role": role, "token": secret}) if as_json else click.echo(secret)


@token.command("list")
@options.as_json
@options.fleet
def list_tokens(as_json: bool, fleet: str | None) -> None:
    """List the tokens, without their secrets.

    Example: astraray admin token list
    """
    import time

    from astraray.access import tokens
    from astraray_ops.cli.output import print_json, print_table

    found, now = _on(fleet, "", tokens), time.time()
    if as_json:
        print_json(
            [
                {"name": it.name, "role": it.role, "apps": list(it.apps), "node": it.node, "provider": it.provider}
                | {"expires": _when(it.expires), "expired": 0 < it.expires <= now}
                for it in found
            ]
        )
        return
    ends = ("expired" if 0 < it.expires <= now else _when(it.expires) or "never" for it in found)
    rows = ((it.name, it.role, ",".join(it.apps) or it.node or "-", end) for it, end in zip(found, ends, strict=True))
    print_table("NAME ROLE ONLY EXPIRES", rows)


@token.command("revoke")
@click.argument("name")
@options.fleet
def revoke_token(name: str, fleet: str | None) -> None:
    """Revoke a token, and end all that it has open.

    Machines that joined with it stay; revoke their certificates to put them out.

    Example: astraray admin token revoke ci
    """
    from astraray import access

    members = _on(fleet, f"revoking the token {name}", lambda control: access.revoke_token(control, name))
    click.echo(f"revoked {name}")
    if members:
        click.echo(f"those that joined with it stay ({members:,}); see `astraray admin certificate list`", err=True)


@click.group()
def certificate() -> None:
    """List and revoke the certificates of nodes and gateways.

    Example: astraray admin certificate revoke node-7
    """


@certificate.command("list")
@options.as_json
@options.fleet
def list_certificates(as_json: bool, fleet: str | None) -> None:
    """List who has joined, when, and with which token.

    Example: astraray admin certificate list
    """
    from astraray.access import certificates
    from astraray_ops.cli.output import print_json, print_table

    rows = [(it.name, it.role, it.pool, _when(it.joined), it.token) for it in _on(fleet, "", certificates)]
    if as_json:
        print_json([dict(zip(("name", "role", "pool", "joined", "token"), row, strict=True)) for row in rows])
    else:
        print_table("NAME ROLE POOL JOINED TOKEN", ([cell or "-" for cell in row] for row in rows))


@certificate.command("revoke")
@click.argument("name")
@click.option("--unlisted", is_flag=True, help="Even if it is not listed, having been gone for over an hour.")
@options.fleet
def revoke_certificate(name: str, unlisted: bool, fleet: str | None) -> None:
    """Put a node or a gateway out of the fleet at once, and free its name.

    Example: astraray admin certificate revoke node-7
    """
    from astraray import access

    change = f"revoking the certificate of {name}"
    still = _on(fleet, change, lambda control: access.revoke_certificate(control, name, unlisted=unlisted))
    click.echo(f"revoked {name}")
    if still:
        click.echo(f"it joined with the token {still}, which is still good; if that was stolen, revoke it", err=True)


@click.command()
@click.argument("url")
@click.option("--name", required=True, help="What to call the fleet on this machine.")
@click.option("--token", "given", metavar="TOKEN|FILE", help="Default: it is asked for, or read from standard input.")
def login(url: str, name: str, given: str | None) -> None:
    """Save a remote fleet, for --fleet and ASTRARAY_FLEET.

    URL is a server's HOST[:PORT], or several with commas. The token is shown only to a server that has the CA that
    the token names.

    Example: astraray login https://fleet.example.com:7400 --name prod
    """
    from astraray.access import who_am_i
    from astraray.control import Control
    from astraray.credentials import LOCAL, Credentials, saved_fleet
    from astraray.manifest import check_name
    from astraray.tokens import DAEMONS, parse_servers, parse_token, pinned_ca
    from astraray_proto.api_pb2 import DescribeRequest

    check_name("fleet name", name)
    servers, file = parse_servers(url), saved_fleet(folders.home(), name)
    secret, pin, _ = parse_token(joining.token_in(given) if given else _read_token())
    ca = pinned_ca(servers, pin)
    if name == LOCAL and not (file.exists() and Credentials.load(file).ca == ca):
        raise InvalidInput(f"the name {LOCAL!r} is for the fleet that `astraray up` starts; choose another")

    async def greet(control: Control) -> tuple[str, list[str]]:
        who = await who_am_i(control)
        if who.role in DAEMONS:
            raise InvalidInput(f"this is a {who.role}'s token; log in with an admin's, a deployer's or a caller's")
        told = [server.api for server in (await control.ask("Describe", DescribeRequest())).servers]
        return f"{who.name} ({who.role}{' of ' * bool(who.apps)}{', '.join(who.apps)})", told

    who, told = _ask(lambda: Control(Credentials(servers, ca, secret)), "", greet)
    # Behind a load balancer, the servers' own addresses may be out of reach.
    servers = list(dict.fromkeys([*servers, *told])) if set(servers) <= set(told) else servers
    Credentials(servers, ca, secret).save(file)
    click.echo(f"logged in to {name} as {who}")
    click.echo(f"choose it with --fleet {name}, or `export ASTRARAY_FLEET={name}`", err=True)


def _read_token() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Token", hide_input=True, err=True))
    if not (text := sys.stdin.buffer.read(2**16).decode(errors="replace")).strip():
        raise InvalidInput("give the token on standard input, or with --token")
    return text


@click.command()
@click.argument("name")
def logout(name: str) -> None:
    """Forget a saved fleet. Its token stays good until it is revoked.

    Example: astraray logout prod
    """
    from astraray.credentials import saved_fleet
    from astraray.manifest import check_name

    check_name("fleet name", name)
    if not (file := saved_fleet(folders.home(), name)).is_file():
        raise InvalidInput(f"no fleet named {name} is saved in {file.parent}")
    file.unlink()
    click.echo(f"logged out of {name}")


COMMANDS = [login, logout]
ADMIN_COMMANDS = [token, certificate]
