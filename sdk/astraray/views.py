"""What the SDK returns. `api.proto` describes each field of the fleet's views."""

from typing import TypeVar

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from msgspec import Struct

V = TypeVar("V")


class Member(Struct, frozen=True):
    claim: str
    group: str
    node: str
    state: str
    detail: str


class Cluster(Struct, frozen=True):
    id: str
    version: int
    state: str
    members: list[Member]
    running: int
    queued: int
    weight: float
    pool: str
    shape: str
    tier: str
    engines: list[str]


class PoolShare(Struct, frozen=True):
    pool: str
    wanted: int
    ready: int
    starting: int
    up: bool


class AppStatus(Struct, frozen=True):
    name: str
    state: str
    version: int
    ready: int
    wanted: int
    min_clusters: int
    max_clusters: int
    workers: dict[str, int]
    waiting: str
    failure: str
    failed_version: int
    settled: bool
    clusters: list[Cluster]
    python: str
    ray: str
    demand: float
    pools: list[PoolShare]
    updated: int
    outdated: int


class Node(Struct, frozen=True):
    name: str
    pool: str
    state: str
    address: str
    platform: str
    cpus: float
    memory: int
    gpus: float
    claimed_cpus: float
    claimed_memory: int
    claimed_gpus: float
    claims: list[str]
    boot: str
    stable: bool
    labels: dict[str, str]
    gpu_type: str
    gpu_speed: float
    gpu_memory: int
    gpu_utilization: float
    builder: bool
    avoided: bool


class NodeTotal(Struct, frozen=True):
    pool: str
    state: str
    nodes: int
    cpus: float
    claimed_cpus: float
    gpus: float
    claimed_gpus: float


class Event(Struct, frozen=True):
    at: str
    kind: str
    id: str
    type: str
    by: str
    why: str
    revision: int
    pool: str
    key: str


class Verification(Struct, frozen=True):
    events: int
    keys: int
    problems: list[str]


def view(message: Message, kind: type[V]) -> V:
    fields = MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    return msgspec.convert(fields, kind, strict=False)
