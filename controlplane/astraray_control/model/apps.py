"""Apps and their versions, in the root store."""

from msgspec import Struct, field
from msgspec.structs import replace

from astraray.manifest import Manifest, Rollout, Scale
from astraray_control.store.state import Entity, Event

_KEPT_HISTORY = 10
_KEPT_COMMANDS = 16


def app_topic(app: str) -> str:
    return f"app:{app}"


def version_id(app: str, number: int) -> str:
    return f"{app}/{number}"


class Runtime(Struct, frozen=True):
    artifact: str
    python: str
    ray: str
    platform: str


class Model(Struct, frozen=True):
    artifact: str
    pin: str
    size: int


class Version(Entity, frozen=True):
    kind, reborn = "versions", True

    app: str
    number: int
    manifest: Manifest
    """Its `scale` and `rollout` are blank: they belong to the app, and changing them restarts nothing."""
    code: str
    runtimes: dict[str, Runtime]
    """For each of the manifest's shapes."""
    models: dict[str, Model] = {}
    secrets: dict[str, str] = {}
    """For each of the manifest's secrets, the id of the edition that this version gets."""

    def artifacts(self) -> list[str]:
        others: list[Runtime | Model] = [*self.runtimes.values(), *self.models.values()]
        return list(dict.fromkeys([self.code, *(other.artifact for other in others)]))

    def group(self) -> str:
        return self.app

    def topics(self) -> list[str]:
        return [app_topic(self.app)]


class VersionCreated(Event, frozen=True):
    entity, creates = Version, True

    version: Version

    def apply(self, old: None) -> Version:
        return self.version


class VersionRemoved(Event, frozen=True):
    entity = Version

    def apply(self, version: Version) -> None:
        return None


class Sizing(Struct, frozen=True):
    declared: Scale = field(default_factory=Scale)
    """What the manifest last said."""
    scale: Scale = field(default_factory=Scale)
    """What holds: the manifest's figures, or those of a later `astraray scale`."""
    workers: dict[str, int] = {}
    """Counts from `astraray scale`, which win over the version's."""
    clusters: int = 0
    """How many it should run now, in all."""


class Allotment(Struct, frozen=True):
    """One pool's part of an app."""

    clusters: int = 0
    """Of the version that the app aims at."""
    stable: int = 0
    """How many of those belong on stable nodes."""
    most: int = 0
    """Of all versions, not counting those that drain."""
    fewest: int = 0
    """An old cluster is retired only if this many stay ready."""


class App(Entity, frozen=True):
    kind, reborn, kept = "apps", True, 256

    name: str
    version: int = 0
    """The version that it aims at. Zero if none is left to run."""
    aim: int = 0
    """Counts the changes of `version`, so that an old failure is not held against a new try."""
    latest: int = 0
    history: tuple[int, ...] = ()
    """The versions that came to serve, the last one last."""
    sizing: Sizing = field(default_factory=Sizing)
    fallback: Sizing | None = None
    """The sizing to go back to if `version` fails."""
    rollout: Rollout = field(default_factory=Rollout)
    allotments: dict[str, Allotment] = {}
    """For each pool that has ever had a part."""
    allotted: bool = False
    """The allotments follow from the present version, sizing and rollout."""
    deleting: bool = False
    failed_version: int = 0
    failure: str = ""
    commands: tuple[tuple[str, int], ...] = ()
    """The ids of the last commands, each with the version that it answered with."""

    @property
    def proven(self) -> bool:
        return self.history[-1:] == (self.version,)

    def counts(self, manifest: Manifest) -> dict[str, int]:
        return {name: self.sizing.workers.get(name, group.count) for name, group in manifest.workers.items()}

    def topics(self) -> list[str]:
        return [app_topic(self.name)]


class AppEvent(Event, frozen=True):
    entity = App


def _aimed(app: App, version: int) -> App:
    if version == app.version:
        return app
    return replace(app, version=version, aim=app.aim + 1, fallback=app.sizing if app.proven else app.fallback)


def _answered(app: App, command: str) -> App:
    commands = (*app.commands, (command, app.version))[-_KEPT_COMMANDS:] if command else app.commands
    return replace(app, commands=commands, allotted=False)


class Deployed(AppEvent, frozen=True):
    creates = True

    name: str
    version: int
    sizing: Sizing
    rollout: Rollout
    command: str

    def apply(self, old: App | None) -> App:
        app = _aimed(old or App(self.name), self.version)
        app = replace(app, latest=max(app.latest, self.version), sizing=self.sizing, rollout=self.rollout)
        return _answered(replace(app, deleting=False, failed_version=0, failure=""), self.command)


class RolledBack(AppEvent, frozen=True):
    version: int
    command: str

    def apply(self, app: App) -> App:
        return _answered(replace(_aimed(app, self.version), failed_version=0, failure=""), self.command)


class Scaled(AppEvent, frozen=True):
    sizing: Sizing
    command: str = ""

    def apply(self, app: App) -> App:
        return _answered(replace(app, sizing=self.sizing), self.command)


class Allotted(AppEvent, frozen=True):
    allotments: dict[str, Allotment]

    def apply(self, app: App) -> App:
        return replace(app, allotments=self.allotments, allotted=True)


class VersionServed(AppEvent, frozen=True):
    version: int

    def apply(self, app: App) -> App:
        # Coming back to a version forgets those after it, so that rolling back twice goes back two.
        earlier = tuple(number for number in app.history if number < self.version)
        return replace(app, history=(*earlier, self.version)[-_KEPT_HISTORY:], fallback=None)


class VersionFailed(AppEvent, frozen=True):
    version: int
    cause: str

    def apply(self, app: App) -> App:
        back = replace(_aimed(app, app.history[-1] if app.history else 0), sizing=app.fallback or app.sizing)
        return replace(back, fallback=None, allotted=False, failed_version=self.version, failure=self.cause)


class Deleted(AppEvent, frozen=True):
    command: str

    def apply(self, app: App) -> App:
        bare = App(app.name, aim=app.aim + 1, latest=app.latest, deleting=True, commands=app.commands)
        return _answered(replace(bare, allotments=app.allotments), self.command)


class AppRemoved(AppEvent, frozen=True):
    def apply(self, app: App) -> None:
        return None
