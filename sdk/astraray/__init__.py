"""Deploy and call Ray apps on an AstraRay fleet.

Apps import this package too, under their own Python and without our dependencies. So whatever needs more than the
standard library loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from astraray.context import Request, Response, model_path, request
from astraray.errors import (
    AppError,
    AstraRayError,
    ClusterLost,
    DeadlineExceeded,
    DeployFailed,
    HostCrashed,
    Infeasible,
    InvalidInput,
    NotFound,
    Overloaded,
    PermissionDenied,
    Timeout,
    TooLarge,
    Unauthenticated,
    Unavailable,
)

if TYPE_CHECKING:
    from astraray import aio, infer
    from astraray.blocking import App, Fleet, connect
    from astraray.logs import LogLine
    from astraray.progress import Step
    from astraray.replies import Reply, Result
    from astraray.views import AppStatus, Event, Node

__all__ = [
    "App",
    "AppError",
    "AppStatus",
    "AstraRayError",
    "ClusterLost",
    "DeadlineExceeded",
    "DeployFailed",
    "Event",
    "Fleet",
    "HostCrashed",
    "Infeasible",
    "InvalidInput",
    "LogLine",
    "Node",
    "NotFound",
    "Overloaded",
    "PermissionDenied",
    "Reply",
    "Request",
    "Response",
    "Result",
    "Step",
    "Timeout",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "aio",
    "connect",
    "infer",
    "model_path",
    "request",
]

_LAZY = {
    **dict.fromkeys(("App", "Fleet", "connect"), "blocking"),
    **dict.fromkeys(("AppStatus", "Event", "Node"), "views"),
    **dict.fromkeys(("Reply", "Result"), "replies"),
    "LogLine": "logs",
    "Step": "progress",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("aio", "infer"):
            return import_module(f"astraray.{name}")
        if name in _LAZY:
            return getattr(import_module(f"astraray.{_LAZY[name]}"), name)
        raise AttributeError(f"module 'astraray' has no attribute {name!r}")
