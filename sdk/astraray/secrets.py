"""A client's side of secrets. No message here quotes a value."""

import asyncio
import os
from collections.abc import Iterable

from msgspec import Struct

from astraray import deploying
from astraray.control import Control
from astraray.errors import AstraRayError, InvalidInput, TooLarge
from astraray.manifest import check_secret_name
from astraray.progress import Progress, Step
from astraray.sizes import format_size
from astraray.views import view
from astraray_proto import secrets_pb2 as pb
from astraray_proto.secrets_pb2_grpc import SecretsStub

MAX_SIZE = 16 * 1024


class Secret(Struct, frozen=True):
    """All about a secret but its value. `secrets.proto` describes the fields."""

    name: str
    app: str
    at: str
    by: str
    used_by: list[str]
    outdated: list[str]


def check_value(name: str, value: str) -> None:
    if not isinstance(value, str):
        raise InvalidInput(f"the value of {name} must be a string, not {type(value).__name__}")
    if not value:
        raise InvalidInput(f"the value of {name} is empty")
    if len(encoded := value.encode(errors="replace")) > MAX_SIZE:
        raise TooLarge(f"the value of {name} is over the limit of {format_size(MAX_SIZE)}")
    if "\0" in value or encoded.decode() != value:
        raise InvalidInput(f"the value of {name} is not text, as a variable's must be; encode it with base64")


def from_environment(names: Iterable[str]) -> dict[str, str]:
    """A throw-away fleet has no secrets of its own, so an app gets those that plain `python` would give it."""
    if missing := [name for name in names if not os.environ.get(name)]:
        raise InvalidInput(f"the app's secrets come from the environment here; export {' and '.join(missing)}")
    return {name: os.environ[name] for name in names}


async def store(control: Control, name: str, value: str, app: str, rollout: bool) -> dict[str, int]:
    check_secret_name(name)
    check_value(name, value)
    request = pb.SetSecretRequest(name=name, app=app, value=value, hold=not rollout)
    return dict(sorted((await control.ask("SetSecret", request, stub=SecretsStub, timeout=300)).versions.items()))


async def settle(control: Control, versions: dict[str, int], timeout: float, progress: Progress) -> None:
    """One app's failure must not hide what became of the others."""

    async def follow(app: str) -> str:
        try:
            await deploying.settle(control, app, versions[app], timeout, lambda it: progress(Step(app, it.message)))
        except AstraRayError as error:
            failures.append(error)
        return app

    failures: list[AstraRayError] = []
    await asyncio.gather(*map(follow, versions))
    if failures:
        raise type(failures[0])("the value is stored, but " + "\n".join(error.message for error in failures))


async def listed(control: Control) -> list[Secret]:
    reply = await control.ask("ListSecrets", pb.ListSecretsRequest(), stub=SecretsStub)
    return [view(secret, Secret) for secret in reply.secrets]


async def delete(control: Control, name: str, app: str) -> None:
    check_secret_name(name)
    await control.ask("DeleteSecret", pb.DeleteSecretRequest(name=name, app=app), stub=SecretsStub)
