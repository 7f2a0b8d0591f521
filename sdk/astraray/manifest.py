"""`astraray.toml`: its keys, their defaults, and the errors that a wrong one gets."""

import difflib
import math
import re
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field, inspect

from astraray.errors import InvalidInput
from astraray.sizes import format_size, parse_size

FILE = "astraray.toml"
HEAD = "head"
MAX_SIZE = 64 * 1024
MAX_CLUSTERS = 1_000_000
MAX_WORKERS = 1_000
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,47}")
_ENTRYPOINT = re.compile(r"[^\W\d][\w-]*(\.[^\W\d]\w*)*:[^\W\d]\w*")
_RAY_RESOURCES = {"cpu": "cpus", "gpu": "gpus", "memory": "memory"}
MAX_SHAPES = 8
MAX_SECRETS = 32
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SET_BY_AGENT = re.compile(r"(ASTRA)?RAY_.*|PATH|PYTHONPATH|CUDA_VISIBLE_DEVICES")

Seconds = Annotated[float, Meta(gt=0, le=7 * 86400)]
Clusters = Annotated[int, Meta(ge=0, le=MAX_CLUSTERS)]
Speed = Annotated[float, Meta(gt=0, le=1e6)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]


class Resources(Struct, frozen=True, gc=False):
    """A share of a node."""

    cpus: float = 0
    memory: int = 0
    gpus: float = 0

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(round(self.cpus + other.cpus, 4), self.memory + other.memory, round(self.gpus + other.gpus, 4))

    def __sub__(self, other: "Resources") -> "Resources":
        return self + Resources(-other.cpus, -other.memory, -other.gpus)

    def covers(self, other: "Resources") -> bool:
        return self.cpus >= other.cpus and self.memory >= other.memory and self.gpus >= other.gpus

    def __str__(self) -> str:
        gpus = f", {self.gpus:g} GPU{'s' * (self.gpus != 1)}" if self.gpus else ""
        return f"{self.cpus:g} CPU{'s' * (self.cpus != 1)}, {format_size(self.memory)}{gpus}"


class Shape(Struct, frozen=True):
    cpus: Amount = 1
    memory: str = "1GiB"
    gpus: Amount = 0
    gpu_types: dict[str, Speed] | list[str] = []
    """The acceptable GPUs, each with its relative speed. In a list, each has the speed that its node gives it."""
    labels: dict[str, str] = {}
    resources: dict[str, Amount] = {}

    def __post_init__(self) -> None:
        if parse_size(self.memory) < 256 * 2**20:
            raise ValueError(f"memory is {self.memory}, and Ray needs at least 256MiB")
        if self.gpus % 1 and not 0.01 <= self.gpus < 1:
            raise ValueError("gpus must be a whole number, or a share of one GPU such as 0.25")
        if self.gpu_types and not self.gpus:
            raise ValueError("gpu_types is given, so set gpus too")
        for name in self.resources:
            if name.lower() in _RAY_RESOURCES:
                raise ValueError(f"{name!r} is not a custom resource; use the key {_RAY_RESOURCES[name.lower()]!r}")

    @property
    def needs(self) -> Resources:
        return Resources(round(self.cpus, 4), parse_size(self.memory), round(self.gpus, 4))

    def speed_on(self, gpu_type: str, own_speed: float) -> float:
        """Return how fast this runs on a node's GPUs, or 0 if it may not. "A10" fits "NVIDIA A10", not an A100."""
        if not self.gpu_types:
            return own_speed if self.gpus else 1
        for wanted in self.gpu_types:
            if _words(wanted) in _words(gpu_type):
                return self.gpu_types[wanted] if isinstance(self.gpu_types, dict) else own_speed
        return 0


def _words(text: str) -> str:
    return f" {' '.join(re.findall('[a-z0-9]+', text.lower()))} "


class Group(Shape, frozen=True):
    count: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] = 1


class Scale(Struct, frozen=True):
    clusters: Clusters | None = None
    min_clusters: Clusters | None = None
    max_clusters: Clusters | None = None
    down_after: Seconds = 60

    def __post_init__(self) -> None:
        if self.clusters is not None and (self.min_clusters, self.max_clusters) != (None, None):
            raise ValueError("give either clusters, or min_clusters and max_clusters")
        low, high = self.bounds
        if low > high:
            raise ValueError(f"min_clusters ({low}) is above max_clusters ({high})")

    @property
    def bounds(self) -> tuple[int, int]:
        if self.clusters is not None:
            return self.clusters, self.clusters
        low = 1 if self.min_clusters is None else self.min_clusters
        return low, max(low, 1) if self.max_clusters is None else self.max_clusters


class Rollout(Struct, frozen=True):
    max_surge: Clusters | str = "10%"
    max_unavailable: Clusters | str = 0

    def __post_init__(self) -> None:
        for share in (self.max_surge, self.max_unavailable):
            if isinstance(share, str) and not re.fullmatch(r"\d{1,3}(\.\d+)? ?%", share):
                raise ValueError(f'{share!r} is neither a number of clusters nor a share such as "10%"')

    def surge(self, clusters: int) -> int:
        """At least one, unless the rollout can go on by taking clusters away first."""
        return max(math.ceil(_count(self.max_surge, clusters)), 0 if self.unavailable(clusters) else 1)

    def unavailable(self, clusters: int) -> int:
        return math.floor(_count(self.max_unavailable, clusters))


def _count(share: int | str, clusters: int) -> float:
    return share if isinstance(share, int) else float(share[:-1]) * clusters / 100


class Batch(Struct, frozen=True):
    size: Annotated[int, Meta(ge=1, le=4096)]
    wait_ms: Annotated[float, Meta(ge=0, le=60_000)] = 10


class Routing(Struct, frozen=True):
    weights: Literal["measured", "utilization", "static"] = "measured"
    tries: Annotated[int, Meta(ge=1, le=16)] = 4


class Placement(Struct, frozen=True):
    pools: list[str] = []
    """None means all."""
    labels: dict[str, str] = {}
    min_stable: Clusters = 0


class Model(Struct, frozen=True):
    source: str
    revision: str = ""
    token_env: str = ""
    """The variable, on the machine that deploys, that holds the source's token."""
    include: list[str] = []
    sha256: str = ""


class Variant(Struct, frozen=True):
    """One of `[shapes]`: another way to make a cluster. What it leaves out is as in the rest of the manifest."""

    head: Shape | None = None
    workers: dict[str, Group] | None = None
    requirements: str = ""
    runtime: str = ""
    env: dict[str, str] = {}


class Manifest(Struct, frozen=True):
    name: str
    entrypoint: str
    python: str = ""
    requirements: str = ""
    """By default requirements.txt, if there is one."""
    conda: list[str] = []
    runtime: str = ""
    warmup: str = ""
    concurrency: Annotated[int, Meta(ge=1, le=1024)] = 1
    timeout: Seconds = 60
    deadline: Seconds = 600
    retries: Annotated[int, Meta(ge=0, le=100)] = 2
    startup_timeout: Seconds = 900
    max_queue: Annotated[int, Meta(ge=0, le=10_000)] = 100
    scale: Scale = field(default_factory=Scale)
    rollout: Rollout = field(default_factory=Rollout)
    routing: Routing = field(default_factory=Routing)
    batch: Batch | None = None
    head: Shape = field(default_factory=Shape)
    workers: dict[str, Group] = {}
    env: dict[str, str] = {}
    secrets: list[str] = []
    models: dict[str, Model] = {}
    placement: Placement = field(default_factory=Placement)
    shapes: dict[str, Variant] = {}

    def __post_init__(self) -> None:
        check_name("name", self.name)
        if self.runtime and (self.requirements or self.conda):
            raise ValueError("runtime is a whole environment, so it cannot be given with requirements or conda")
        for what, names in (("model", self.models), ("shape", self.shapes), ("pool", self.placement.pools)):
            for name in names:
                check_name(what, name)
        if len(self.shapes) > MAX_SHAPES:
            raise ValueError(f"{len(self.shapes)} shapes is over the limit of {MAX_SHAPES}")
        self.variants()
        if not _ENTRYPOINT.fullmatch(self.entrypoint) or self.entrypoint.partition(":")[0].endswith(".py"):
            raise ValueError(f'entrypoint {self.entrypoint!r} must be "module:name", such as "app:main" for app.py')
        if self.python and not re.fullmatch(r"3\.\d+(\.\d+)?", self.python):
            raise ValueError(f'python {self.python!r} must be a version such as "3.12"')
        for group in self.workers:
            check_name("worker group", group)
        if HEAD in self.workers:
            raise ValueError("a worker group cannot be called 'head'")
        for name, value in self.env.items():
            if not _VARIABLE.fullmatch(name) or "\0" in value:
                raise ValueError(f"env.{name} is not a valid environment variable")
        if len(self.secrets) > MAX_SECRETS:
            raise ValueError(f"{len(self.secrets)} secrets is over the limit of {MAX_SECRETS}")
        for name in self.secrets:
            check_secret_name(name)
            if name in self.env:
                raise ValueError(f"{name} is in both secrets and [env]; keep one")

    @property
    def slots(self) -> int:
        """How many requests one cluster works on at once."""
        return self.concurrency * (self.batch.size if self.batch else 1)

    @property
    def python_version(self) -> str:
        return self.python or f"{sys.version_info.major}.{sys.version_info.minor}"

    def variants(self) -> "dict[str, Manifest]":
        """Return a whole manifest for each of `[shapes]`, the most wanted first. Without any, the one is named ""."""
        return {name: self._with(variant) for name, variant in self.shapes.items()} or {"": self}

    def _with(self, variant: Variant) -> "Manifest":
        fields: dict[str, Any] = msgspec.structs.asdict(self)
        fields |= {"shapes": {}, "env": self.env | variant.env}
        fields |= {key: given for key in ("head", "workers") if (given := getattr(variant, key)) is not None}
        if variant.runtime or variant.requirements:
            conda = [] if variant.runtime else self.conda
            fields |= {"runtime": variant.runtime, "requirements": variant.requirements, "conda": conda}
        return Manifest(**fields)

    def shape(self, group: str) -> Shape:
        return self.head if group == HEAD else self.workers[group]


def check_name(what: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{what} {name[:60]!r} must be 1 to 48 letters, digits, '-' or '_', and start with a letter or digit"
        )


def check_secret_name(name: str) -> None:
    """A bad name is not quoted, since it may well be a value."""
    if len(name) > 64 or not _VARIABLE.fullmatch(name):
        raise InvalidInput("a secret's name must be 1 to 64 letters, digits or '_', and not start with a digit")
    if _SET_BY_AGENT.fullmatch(name):
        raise InvalidInput(f"a secret cannot be called {name}: that variable belongs to AstraRay or Ray")


def suggest(name: str, known: list[str]) -> str:
    """Return a question to end an error with, if a known name is close to the given one."""
    close = difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def read_manifest(folder: Path) -> str:
    """Return the text of the manifest in an app's folder."""
    if not folder.is_dir():
        raise InvalidInput(f"{folder} is not a folder; give the folder that holds {FILE}")
    found = [path for path in folder.iterdir() if path.name.lower() == FILE]
    if not found:
        raise InvalidInput(f'{folder} has no {FILE}. It needs two lines: name = "myapp" and entrypoint = "app:main"')
    if len(found) > 1:
        raise InvalidInput(f"{folder} has both {found[0].name} and {found[1].name}; keep one")
    try:
        with found[0].open(encoding="utf-8-sig") as file:
            return file.read(MAX_SIZE + 1)
    except UnicodeDecodeError:
        raise InvalidInput(f"{found[0]} is not UTF-8 text; save it as UTF-8") from None


def parse_manifest(text: str) -> Manifest:
    try:
        if len(text) > MAX_SIZE:
            raise InvalidInput(f"it is over the limit of {format_size(MAX_SIZE)}")
        return msgspec.convert(_tidy(tomllib.loads(text), inspect.type_info(Manifest), ""), Manifest)
    except RecursionError:
        raise InvalidInput(f"{FILE}: it is nested too deeply") from None
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, InvalidInput) as error:
        raise InvalidInput(f"{FILE}: {_reworded(str(error))}") from None


def _reworded(problem: str) -> str:
    """Put msgspec's "Expected `int` - at `$.a.b`" the way that a manifest's author thinks of it."""
    what, _, where = problem.partition(" - at `$.")
    what = what.replace("Object missing required field", "missing key").replace("`object`", "a table")
    what = what.replace(" | null", "").replace("`str`", "a string").replace("Invalid enum value", "unknown choice")
    return f"{where.rstrip('`')}: {what}" if where else what


def _tidy(value: Any, kind: inspect.Type, path: str) -> Any:
    """Lower the case of our own keys, refuse unknown ones, and accept what people plainly mean."""
    if isinstance(kind, inspect.UnionType):
        kind = kind.types[0]
    if path == "python" and isinstance(value, float):
        raise InvalidInput('python must be in quotes, such as "3.12": as a number, 3.10 would be 3.1')
    if path == "secrets" and isinstance(value, dict):
        raise InvalidInput('secrets is a list of names, such as ["HF_TOKEN"]; `astraray secret set` takes the values')
    if path.endswith(".memory") and not isinstance(value, str):
        raise InvalidInput(f'{path} needs quotes and a unit, such as "2GiB"')
    if re.search(r"(^|\.)(env|labels)\.", path) and isinstance(kind, inspect.StrType) and isinstance(value, int):
        return str(value).lower()
    if isinstance(kind, inspect.StructType) and kind.cls is Model and isinstance(value, str):
        return {"source": value}
    if (isinstance(kind, inspect.ListType) or path.endswith(".gpu_types")) and isinstance(value, str):
        return [value]
    if isinstance(kind, inspect.LiteralType) and isinstance(value, str):
        return value.lower().replace("isation", "ization")
    if not isinstance(value, dict):
        return value
    prefix = f"{path}." if path else ""
    if isinstance(kind, inspect.DictType):
        return {key: _tidy(item, kind.value_type, prefix + key) for key, item in value.items()}
    if not isinstance(kind, inspect.StructType):
        return value
    known = {member.name: member.type for member in kind.fields}
    tidied = {}
    for written, item in value.items():
        key = written.lower()
        if key not in known:
            raise InvalidInput(_unknown(prefix, written, list(known)))
        if key in tidied:
            raise InvalidInput(f"{prefix}{key} is given twice")
        tidied[key] = _tidy(item, known[key], prefix + key)
    return tidied


def _unknown(prefix: str, written: str, known: list[str]) -> str:
    key = written.lower()
    problem = f"unknown key {prefix + written!r}"
    if key in Manifest.__struct_fields__:
        return f"{problem}; {key!r} belongs at the top of the file, above every [table]"
    tables = {"scale": Scale, "rollout": Rollout, "head": Shape, "batch": Batch, "placement": Placement}
    for table, owner in tables.items():
        if key in owner.__struct_fields__:
            return f"{problem}; {key!r} belongs under [{table}]"
    return problem + (suggest(key, known) or f"; the keys here are {', '.join(known)}")
