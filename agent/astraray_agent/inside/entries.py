"""Loads an entry point of any kind, and warms it up."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from astraray.errors import DeployFailed
from astraray_agent.inside import feasibility, ray_internals, remote_entries
from astraray_agent.inside.failures import Verdict
from astraray_agent.inside.plan import Plan


@dataclass(frozen=True)
class Entry:
    function: Callable[[Any], Any]
    is_async: bool


def load(plan: Plan, entrypoint: str, warmup: str, concurrency: int, loop: asyncio.AbstractEventLoop) -> Entry:
    """Import, build and warm up on this thread. Whatever is async runs on `loop`, where it will later serve."""
    target = _find(plan, entrypoint)
    is_actor = isinstance(target, ray.actor.ActorClass)
    plain = ray_internals.undecorate(target)[0] if is_actor else target
    if inspect.isclass(plain) and "__call__" not in dir(plain):
        raise _refusal(f"the entry point {entrypoint} is a class with no __call__ method")
    if not callable(plain):
        raise _refusal(f"the entry point {entrypoint} is a {type(plain).__name__}, not a function or a class")
    is_method = bool(warmup) and hasattr(plain, warmup)
    warm: Any = None
    if warmup and not is_method:
        warm = _find(plan, warmup if ":" in warmup else f"{entrypoint.partition(':')[0]}:{warmup}")

    function: Any
    if is_actor:
        function = remote_entries.Actor(target, concurrency, warmup if is_method else None)
    elif isinstance(target, ray_internals.RemoteFunction):
        function = remote_entries.Task(target)
        feasibility.check_task(entrypoint, function.options, plan.shapes)
    elif inspect.isclass(target):
        function = loop.run_until_complete(_build(target)) if _is_async(target.__call__) else target()
    else:
        function = target
    if is_method and not is_actor:
        warm = getattr(function, warmup)

    if warm is not None:
        result = warm.remote() if isinstance(warm, ray_internals.RemoteFunction) else warm()
        remote_entries.settle(loop.run_until_complete(result) if inspect.iscoroutine(result) else result)
    return Entry(function, _is_async(function))


async def _build(cls: Callable[[], Any]) -> Any:
    """Sessions and pools that a constructor opens need a running loop."""
    return cls()


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _find(plan: Plan, name: str) -> Any:
    module_name, _, path = name.partition(":")
    module = importlib.import_module(module_name)
    try:
        return functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        own_file = Path(plan.code, f"{module_name}.py")
        if own_file.exists() and getattr(module, "__file__", None) != str(own_file):
            raise _refusal(f"{own_file.name} has the name of a module that Python or Ray needs: rename it") from None
        public = ", ".join(key for key, value in vars(module).items() if callable(value) and not key.startswith("_"))
        raise _refusal(f"the module {module_name} has no {path!r}; it has: {public[:1000] or 'no function'}") from None


def _refusal(message: str) -> Verdict:
    return Verdict(DeployFailed(message).to_dict())
