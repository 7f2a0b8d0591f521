"""Which values a version gets, and what setting and deleting a secret change. No I/O."""

import hashlib
from collections.abc import Collection, Iterable

from astraray.errors import InvalidInput, NotFound, PermissionDenied
from astraray.manifest import Manifest, suggest
from astraray_control.model.apps import Version
from astraray_control.model.secrets import Secret, SecretRemoved, SecretSet, secret_id
from astraray_control.model.stores import World
from astraray_control.store.drafts import MAX_STEP
from astraray_control.store.state import Change
from astraray_control.vault.sealing import seal, unseal

MAX_OF_AN_APP = 100
MAX_SHARED = 1000


def newest(world: World, id: str) -> Secret | None:
    return max(world.root.of(Secret, id).values(), key=lambda secret: secret.edition, default=None)


def secret_of(pin: str) -> str:
    """From an edition's id to its secret's."""
    return pin.rpartition("/")[0]


def pinned(world: World, pin: str) -> Secret | None:
    """An edition is gone only if its secret was deleted. If it has been set since, that value stands in."""
    return world.root[Secret].get(pin) or newest(world, secret_of(pin))


def pins_for(world: World, manifest: Manifest, current: Version | None, *, trusted: bool) -> dict[str, str]:
    """Return the newest edition of each secret that a manifest names: the app's own, or else the shared one.

    Only a `trusted` caller, who may deploy every app, can give an app a shared secret that it does not have yet.
    """
    pins, app = {}, manifest.name
    had = set(map(secret_of, current.secrets.values())) if current else set()
    found = {
        name: newest(world, secret_id(app, name)) or newest(world, secret_id("", name)) for name in manifest.secrets
    }
    for name, secret in sorted(found.items()):
        if secret is None:
            missing = sorted(name for name, secret in found.items() if secret is None)
            commands = " and ".join(f"`astraray secret set {name} --app {app}`" for name in missing)
            raise InvalidInput(f"{app} names secrets that are not set; run {commands}")
        if not (secret.app or trusted or secret.group() in had):
            raise PermissionDenied(
                f"a token that is limited to some apps cannot give {app} the shared secret {name}; run "
                f"`astraray secret set {name} --app {app}`, or have someone who may deploy all apps deploy it once"
            )
        pins[name] = secret.id
    return pins


def set_secret(world: World, key: bytes, app: str, name: str, value: str, at: str, by: str) -> list[Change]:
    """The value that it has already changes nothing, which makes the command safe to repeat."""
    id = secret_id(app, name)
    last = newest(world, id)
    if last and unseal(key, last) == value:
        return []
    limit = MAX_OF_AN_APP if app else MAX_SHARED
    if not last and len(_names(world, app)) >= limit:
        raise InvalidInput(f"{app or 'the fleet'} is at its limit of {limit:,} secrets; delete one first")
    edition = last.edition + 1 if last else 1
    sealed = seal(key, f"{id}/{edition}", value)
    secret = Secret(app, name, edition, at, by, hashlib.sha256(sealed).hexdigest(), sealed)
    kept = {pin for version in world.root[Version].values() for pin in version.secrets.values()}
    unused = [pin for pin in world.root.of(Secret, id) if pin not in kept][: MAX_STEP - 1]
    return [
        Change(secret.id, SecretSet(secret), f"the secret {name} was {'changed' if last else 'set'}"),
        *(Change(pin, SecretRemoved(), f"no version has this earlier value of {name}") for pin in unused),
    ]


def delete_secret(world: World, app: str, name: str, users: Collection[str]) -> list[Change]:
    """Return the removal of its oldest editions: as many as one step holds."""
    editions = sorted(world.root.of(Secret, secret_id(app, name)).values(), key=lambda secret: secret.edition)
    if not editions:
        hint = suggest(name, sorted(_names(world, app))) or "; see `astraray secret list`"
        raise NotFound(f"{f'{app} has no' if app else 'there is no shared'} secret {name}{hint}")
    if users:
        raise InvalidInput(
            f"{name} is in use by {', '.join(sorted(users)[:10])}; take it out of `secrets` in the manifest and "
            "deploy, or delete the app, first"
        )
    return [Change(secret.id, SecretRemoved(), f"the secret {name} was deleted") for secret in editions[:MAX_STEP]]


def check_pins(world: World, version: Version) -> None:
    for name, pin in version.secrets.items():
        if not pinned(world, pin):
            flag = "" if secret_of(pin) == secret_id("", name) else f" --app {version.app}"
            raise InvalidInput(
                f"version {version.number} of {version.app} needs a secret that was deleted; "
                f"run `astraray secret set {name}{flag}`"
            )


def values_for(world: World, key: bytes, version: Version) -> dict[str, str]:
    """One that is gone or does not open is left out, and the node then says so."""
    editions = {name: pinned(world, pin) for name, pin in version.secrets.items()}
    return {name: value for name, edition in editions.items() if edition and (value := unseal(key, edition))}


def holders(versions: Iterable[Version]) -> dict[str, dict[str, set[str]]]:
    """For each secret's id: the apps whose versions these are, each with the editions that they have."""
    found: dict[str, dict[str, set[str]]] = {}
    for version in versions:
        for pin in version.secrets.values():
            found.setdefault(secret_of(pin), {}).setdefault(version.app, set()).add(pin)
    return found


def _names(world: World, app: str) -> set[str]:
    return {secret.name for secret in world.root[Secret].values() if secret.app == app}
