"""What users' commands change. Each is a function from the state to changes, or raises what is wrong."""

from collections.abc import Mapping

from msgspec.structs import replace

from astraray.errors import InvalidInput, NotFound
from astraray.manifest import MAX_CLUSTERS, MAX_WORKERS, Manifest, Rollout, Scale, suggest
from astraray_control.model.apps import (
    App,
    Deleted,
    Deployed,
    Model,
    RolledBack,
    Runtime,
    Scaled,
    Sizing,
    Version,
    VersionCreated,
    version_id,
)
from astraray_control.model.nodes import Node, NodeDrained
from astraray_control.model.stores import World
from astraray_control.store.state import Change
from astraray_control.vault import decisions as vault


def find_app(world: World, name: str) -> App:
    if app := world.root[App].get(name):
        return app
    known = sorted(world.root[App])
    hint = suggest(name, known) or (f"; the apps are {', '.join(known[:10])}" if known else "; none is deployed")
    raise NotFound(f"there is no app {name[:60]!r}{hint}")


def aimed_version(world: World, name: str) -> Version | None:
    app = world.root[App].get(name)
    return world.version(name, app.version) if app else None


def deploy(
    world: World,
    manifest: Manifest,
    code: str,
    runtimes: dict[str, Runtime],
    models: dict[str, Model],
    command: str,
    *,
    trusted: bool = False,
) -> list[Change]:
    """A `trusted` caller may deploy every app, and so may give this one shared secrets."""
    name = manifest.name
    app = world.root[App].get(name) or App(name)
    current = world.version(name, app.version)
    blank, pins = (
        replace(manifest, scale=Scale(), rollout=Rollout()),
        vault.pins_for(world, manifest, current, trusted=trusted),
    )
    version = Version(name, app.latest + 1, blank, code, runtimes, models, pins)
    counts, before = _declared_counts(manifest), _declared_counts(current.manifest) if current else {}
    sizing = replace(
        app.sizing,
        declared=manifest.scale,
        scale=app.sizing.scale if current and manifest.scale == app.sizing.declared else manifest.scale,
        workers={
            group: count
            for group, count in app.sizing.workers.items()
            if group in counts and counts[group] == before.get(group)
        },
    )
    if current and _content(current) == _content(version):
        sizing = resize(sizing, sizing.clusters)
        if (sizing, manifest.rollout) == (app.sizing, app.rollout) and not app.failure:
            return []
        again = Deployed(name, app.version, sizing, manifest.rollout, command)
        return [Change(name, again, f"version {app.version} was deployed again, with {sizing.clusters} cluster(s)")]
    # An app that may idle at zero still needs one cluster, to show that the version works.
    deployed = Deployed(name, version.number, resize(sizing, max(sizing.clusters, 1)), manifest.rollout, command)
    return [
        Change(version_id(name, version.number), VersionCreated(version), f"code {code[:12]}, {len(models)} model(s)"),
        Change(name, deployed, f"version {version.number} was deployed"),
    ]


def renew(world: World, name: str, secret: str) -> list[Change]:
    """If an app has an earlier value of this secret, make a version that has the newest values of all its secrets."""
    current, edition = aimed_version(world, name), vault.newest(world, secret)
    if not current or not edition or current.secrets.get(edition.name, edition.id) == edition.id:
        return []
    if not edition.app and vault.secret_of(current.secrets[edition.name]) != secret:
        return []  # it has one of its own by that name
    app, why = world.root[App][name], f"a new value of the secret {edition.name}"
    pins = vault.pins_for(world, current.manifest, current, trusted=False)
    version = replace(current, number=app.latest + 1, secrets=pins, seq=0)
    deployed = Deployed(name, version.number, resize(app.sizing, max(app.sizing.clusters, 1)), app.rollout, "")
    return [
        Change(version_id(name, version.number), VersionCreated(version), f"version {current.number}, with {why}"),
        Change(name, deployed, f"version {version.number} was deployed for {why}"),
    ]


def _content(version: Version) -> tuple[object, ...]:
    return replace(version, number=0, seq=0), list(version.manifest.shapes)


def _declared_counts(manifest: Manifest) -> dict[str, list[int]]:
    """For each worker group, its count in each shape that has it."""
    counts: dict[str, list[int]] = {}
    for variant in manifest.variants().values():
        for name, group in variant.workers.items():
            counts.setdefault(name, []).append(group.count)
    return counts


def resize(sizing: Sizing, clusters: int) -> Sizing:
    low, high = sizing.scale.bounds
    return replace(sizing, clusters=min(max(clusters, low), high))


def rollback(world: World, name: str, command: str) -> list[Change]:
    app = find_app(world, name)
    earlier = [number for number in app.history if number < app.version]
    if not earlier:
        raise InvalidInput(f"{name} has no earlier version that served, so there is nothing to roll back to")
    if version := world.version(name, earlier[-1]):
        vault.check_pins(world, version)
    return [Change(name, RolledBack(earlier[-1], command), f"rolled back from version {app.version} to {earlier[-1]}")]


def scale(
    world: World, name: str, low: int | None, high: int | None, workers: Mapping[str, int], command: str
) -> list[Change]:
    app = find_app(world, name)
    version = world.version(name, app.version)
    if version is None:
        raise InvalidInput(f"{name} has no version to scale; deploy one")
    groups = list(_declared_counts(version.manifest))
    for group, count in workers.items():
        if group not in groups:
            hint = suggest(group, groups) or f"; it has {', '.join(groups) or 'none'}"
            raise InvalidInput(f"{name} has no worker group {group[:60]!r}{hint}")
        if count > MAX_WORKERS:
            raise InvalidInput(f"{count} workers is over the limit of {MAX_WORKERS:,} in a group")
    old_low, old_high = app.sizing.scale.bounds
    new_low = low if low is not None else old_low if high is None else min(old_low, high)
    new_high = high if high is not None else max(old_high, new_low)
    if new_low > new_high:
        raise InvalidInput(f"the minimum ({new_low}) is above the maximum ({new_high})")
    if new_high > MAX_CLUSTERS:
        raise InvalidInput(f"{new_high} clusters is over the limit of {MAX_CLUSTERS:,}")
    bounds = Scale(None, new_low, new_high, app.sizing.scale.down_after)
    sizing = resize(replace(app.sizing, scale=bounds, workers={**app.sizing.workers, **workers}), app.sizing.clusters)
    figures = [f"clusters={new_low}" if new_low == new_high else f"clusters={new_low}..{new_high}"]
    figures += [f"{group}={count}" for group, count in workers.items()]
    return [Change(name, Scaled(sizing, command), f"scaled to {', '.join(figures)}")]


def delete(world: World, name: str, command: str) -> list[Change]:
    return [] if find_app(world, name).deleting else [Change(name, Deleted(command), "the app was deleted")]


def drain(world: World, name: str, draining: bool) -> list[Change]:
    node = world.pool[Node].get(name)
    if node is None:
        raise NotFound(f"there is no node {name[:64]!r}{suggest(name, list(world.pool[Node]))}")
    if node.draining == draining:
        return []
    return [Change(name, NodeDrained(draining), "it was told to drain" if draining else "its drain was undone")]
