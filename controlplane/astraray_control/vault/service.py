"""The gRPC service `Secrets`. No reply holds a value."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from astraray.errors import PermissionDenied
from astraray.manifest import Manifest, check_name, check_secret_name
from astraray.secrets import check_value
from astraray_control import commands
from astraray_control.access import DEPLOYERS, Context, caller, filtered
from astraray_control.keys import Keys
from astraray_control.ledger import Ledger
from astraray_control.model.apps import App, Version
from astraray_control.model.secrets import Secret, secret_id
from astraray_control.news import Newsroom
from astraray_control.store.drafts import now
from astraray_control.store.state import Entity
from astraray_control.vault import decisions
from astraray_proto import secrets_pb2 as pb
from astraray_proto import secrets_pb2_grpc

RULES = dict.fromkeys(["SetSecret", "ListSecrets", "DeleteSecret"], filtered(DEPLOYERS))


async def check_secrets(ledger: Ledger, manifest: Manifest) -> None:
    """Raise what a deploy of this manifest would about its secrets, even if another server has only just set them."""
    if manifest.secrets:
        await _catch_up(ledger, Secret)
        current = commands.aimed_version(ledger.world, manifest.name)
        decisions.pins_for(ledger.world, manifest, current, trusted=not caller.get().apps)


async def _catch_up(ledger: Ledger, *kinds: type[Entity]) -> None:
    for kind in kinds:
        for record in await ledger.etcd.latest(ledger.world.root.key(kind, ""), 1):
            await ledger.mirror.reach(record.mod_revision)


@dataclass
class Vault(secrets_pb2_grpc.SecretsServicer):
    _ledger: Ledger
    _news: Newsroom
    _keys: Keys

    def __post_init__(self) -> None:
        self._world = self._ledger.world

    async def SetSecret(self, request: pb.SetSecretRequest, context: Context) -> pb.SetSecretReply:
        app, name, by, world = request.app, request.name, caller.get().name, self._world
        _check_target(app, name)
        check_value(name, request.value)
        await _catch_up(self._ledger, Secret, App)
        await self._ledger.root.execute(
            lambda: decisions.set_secret(world, self._keys.secrets, app, name, request.value, now(), by), by
        )
        reply = pb.SetSecretReply()
        for user in [] if request.hold else [app] if app else sorted(world.root[App]):
            await self._ledger.root.execute(functools.partial(commands.renew, world, user, secret_id(app, name)), by)
            version = commands.aimed_version(world, user)
            if version and secret_id(app, name) in decisions.holders([version]):
                reply.versions[user] = version.number
        return reply

    async def ListSecrets(self, request: pb.ListSecretsRequest, context: Context) -> pb.SecretList:
        await _catch_up(self._ledger, Secret, App)
        scope, reply = caller.get().apps, pb.SecretList()
        holders = decisions.holders(version for version in self._in_use() if not scope or version.app in scope)
        for id in sorted({secret.group() for secret in self._world.root[Secret].values()}):
            secret, users = decisions.newest(self._world, id), holders.get(id, {})
            if secret and (not scope or secret.app in scope or users):
                outdated = [app for app, pins in users.items() if pins != {secret.id}]
                listed = reply.secrets.add(name=secret.name, app=secret.app, at=secret.at, by=secret.by)
                listed.used_by[:], listed.outdated[:] = sorted(users), sorted(outdated)
        return reply

    async def DeleteSecret(self, request: pb.DeleteSecretRequest, context: Context) -> pb.DeleteSecretReply:
        _check_target(request.app, request.name)
        await _catch_up(self._ledger, Secret, App)
        id = secret_id(request.app, request.name)
        while True:
            users = decisions.holders(self._in_use()).get(id, {})
            step = decisions.delete_secret(self._world, request.app, request.name, users)
            await self._ledger.root.commit([step], caller.get().name)
            if not decisions.newest(self._world, id):
                return pb.DeleteSecretReply()

    def _in_use(self) -> Iterator[Version]:
        """The versions that apps aim at, would fall back to, or still serve with."""
        for app in self._world.root[App].values():
            summaries = [view.summary for view in self._news.pools(app).values() if view.summary and view.summary.old]
            numbers = {app.version, *app.history[-1:], *(number for it in summaries for number in it.versions)}
            yield from filter(None, (self._world.version(app.name, number) for number in numbers))


def _check_target(app: str, name: str) -> None:
    check_secret_name(name)
    if app:
        check_name("app name", app)
    if (scope := caller.get().apps) and app not in scope:
        raise PermissionDenied(f"this token may change only the secrets of {', '.join(scope)}; give --app")
