"""Names for the shell to complete. A fleet that does not answer at once offers none."""

from typing import Any

import click

from astraray import folders
from astraray.errors import AstraRayError

_SECONDS, _MOST = 1.5, 200


def apps(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return _listed(context, "ListApps", "apps", start)


def nodes(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return _listed(context, "ListNodes", "nodes", start)


def fleets(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return sorted(path.stem for path in folders.home().glob("fleets/*.json") if path.stem.startswith(start))


def _listed(context: click.Context, method: str, field: str, start: str) -> list[str]:
    import asyncio

    from astraray.control import Control
    from astraray_proto.api_pb2 import ListRequest

    just_before = start and f"{start[:-1]}{chr(ord(start[-1]) - 1)}~"

    async def ask() -> Any:
        control = Control(context.params.get("fleet") or context.find_root().params.get("fleet"))
        try:
            return await asyncio.wait_for(control.ask(method, ListRequest(after=just_before, limit=_MOST)), _SECONDS)
        finally:
            await control.channels.close()

    try:
        return [it.name for it in getattr(asyncio.run(ask()), field) if it.name.startswith(start)]
    except (AstraRayError, TimeoutError, UnicodeError):
        return []
