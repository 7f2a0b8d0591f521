"""Says whose fault an exception is, the app's or the cluster's, and words it for the caller."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

import ray
from ray import exceptions

from astraray.errors import AppError, AstraRayError, ClusterLost, HostCrashed, Infeasible
from astraray.masking import Mask

MAX_MESSAGE = 2**14
MAX_TRACEBACK = 2**16

_MASK = Mask.from_environment()
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FRAME = re.compile(r'^  File "([^"\n]*)", line .*\n(?:    .*\n)*', re.MULTILINE)
_LAST_EXCEPTION = re.compile(r"^([A-Za-z_][\w.<>]*)(?:: (.*))?", re.MULTILINE | re.DOTALL)
_RAY_WRAPPING = re.compile(r"^(?:\S*RayTaskError\S*: )?ray::.*\(pid=\d+.*$", re.MULTILINE)
_RAY_FOLDERS = (f"{Path(ray.__file__).parent}/", "python/ray/", "<frozen importlib")
_OUR_FILES = ("/astraray_agent/inside/", "/importlib/__init__.py", "/futures/_base.py", "/asyncio/base_events.py")
_CARETS = re.compile(r"^ +[~^]+\n", re.MULTILINE)
_LOSSES = (
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
    exceptions.RayActorError,
    exceptions.RpcError,
)


class Verdict(Exception):
    """Carries an error that is already worded. An `AstraRayError` that the app itself raises is just an exception."""

    def __init__(self, error: dict[str, object], stale: bool = False) -> None:
        super().__init__(error, stale)
        self.error = error
        self.stale = stale


def judge(raised: BaseException) -> Verdict:
    cause = root_cause(raised)
    if isinstance(cause, Verdict):
        return cause
    return Verdict(_error(raised, cause).to_dict(), stale=isinstance(cause, exceptions.ActorDiedError))


def explain(raised: BaseException) -> str:
    """Word a failure to load."""
    error = judge(raised).error
    return str(error.get("traceback") or error["message"])


def root_cause(raised: BaseException) -> BaseException:
    while isinstance(raised, exceptions.RayTaskError) and isinstance(raised.cause, BaseException):
        raised = raised.cause
    return raised


def _error(raised: BaseException, cause: BaseException) -> AstraRayError:
    message = _tidy(_text(cause), MAX_MESSAGE)
    if isinstance(cause, Infeasible):
        return Infeasible(message)
    if _lost_its_type(cause):
        # All that is left of the original is the text of its traceback.
        text = _without_plumbing(_COLOUR.sub("", _text(cause)))
        frames = list(_FRAME.finditer(text))
        if found := _LAST_EXCEPTION.search(text, frames[-1].end() if frames else 0):
            message = _tidy(found[2] or "", MAX_MESSAGE).strip()
            if frames:
                text = f"Traceback (most recent call last):\n{text[frames[0].start() :]}"
            return AppError(message, type=found[1].rpartition(".")[2], traceback=_tidy(text, MAX_TRACEBACK))
    if isinstance(cause, (exceptions.WorkerCrashedError, exceptions.OutOfMemoryError)) or (
        isinstance(cause, exceptions.ActorDiedError) and "worker process has died" in message
    ):
        return HostCrashed(f"a Ray worker process died under the app's code: {message}")
    if isinstance(cause, _LOSSES):
        return ClusterLost(f"{type(cause).__name__}: {message}")
    return AppError(message, type=type(cause).__name__, traceback=_tidy(_traceback(raised), MAX_TRACEBACK))


def _lost_its_type(cause: BaseException) -> bool:
    return (
        isinstance(cause, exceptions.UnserializableException)
        or (isinstance(cause, exceptions.RayActorError) and cause.actor_init_failed)
        or (type(cause) is exceptions.RayError and "isn't serializable" in _text(cause))
    )


def _traceback(raised: BaseException) -> str:
    text = _COLOUR.sub("", "".join(traceback.format_exception(raised)))
    # Ray nests each task's traceback in its caller's message. Without the headings they read as one stack.
    return re.sub(r"\n\n(?=  File )", "\n", _RAY_WRAPPING.sub("", _without_plumbing(text)))


def _without_plumbing(text: str) -> str:
    def keep(frame: re.Match[str]) -> str:
        plumbing = frame[1].startswith(_RAY_FOLDERS) or any(part in frame[1] for part in _OUR_FILES)
        return "" if plumbing else frame[0]

    # Where Ray has removed its own frames, it has left their carets behind.
    return _FRAME.sub(keep, _CARETS.sub("", text) if "(pid=" in text else text)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<a {type(error).__name__} that cannot be printed>"


def _tidy(text: str, limit: int) -> str:
    text = _MASK(_COLOUR.sub("", text))
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
