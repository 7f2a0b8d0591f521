"""A call of `load`, checked, and the engines and devices that could answer it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from astraray.errors import InvalidInput
from astraray.infer import cache, files, hardware, registry
from astraray.infer.engine import CannotRun, Engine, Session, Setup, reason
from astraray.infer.tensors import Arrays, Ranges, bounded, check, describe


@dataclass(frozen=True)
class Candidate:
    engine: str
    kind: str
    index: int = 0

    @property
    def device(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    @property
    def on_gpu(self) -> bool:
        return self.kind != "cpu"

    def __str__(self) -> str:
        return f"{self.engine} on {self.device}"


@dataclass(frozen=True)
class Wish:
    path: Path
    engines: Mapping[str, Engine]
    """Those that the caller allows."""
    forms: Mapping[str, Path]
    device: str
    share: hardware.Share
    reduced: bool
    example: Arrays | None
    ranges: Ranges
    tolerance: float | None

    def candidates(self, device: str) -> tuple[list[Candidate], list[str]]:
        """Return who might run the model on a device, and why the others cannot. This imports no engine."""
        kinds = sorted({kind for engine in self.engines.values() for kind in engine.devices})
        named = re.fullmatch(r"([^:]+)(?::([0-9]+))?", str(device))
        if not named or named[1] not in ("auto", "gpu", *kinds) or (named[2] and named[1] in ("auto", "cpu")):
            of = f" of {next(iter(self.engines))}" if len(self.engines) == 1 else ""
            raise InvalidInput(f"{device!r} is no device{of}; use auto, gpu or one of {', '.join(kinds)}")
        found, obstacles = [], []
        for name, engine in self.engines.items():
            asked = [kind for kind in engine.devices if named[1] in ("auto", kind, "cpu" if kind == "cpu" else "gpu")]
            if not asked:
                continue
            if self._file(engine) is None:
                obstacles += [f"{name} reads only {', '.join(engine.suffixes)} files"] * (len(self.engines) == 1)
            elif not registry.release(engine):
                obstacles.append(f"{name} is not installed")
            else:
                # A fleet hands out CUDA's devices, but it may know nothing of another kind that is asked for by name.
                barred = self.share.no_gpu and named[1] in ("auto", "gpu", "cuda")
                allowed = [kind for kind in asked if kind == "cpu" or not barred]
                found += [Candidate(name, kind, int(named[2] or 0)) for kind in allowed]
                obstacles += [self.share.no_gpu] * (allowed != asked and named[1] != "auto")
        return found, list(dict.fromkeys(obstacles))

    def lacks(self, candidate: Candidate) -> str:
        try:
            return self.engines[candidate.engine].lacks(candidate.kind)
        except Exception as error:
            return f"it is installed but does not start: {reason(error)}"

    def open(self, candidate: Candidate, *, reduced: bool) -> Session:
        """Raise `CannotRun` with the engine's reason, or `InvalidInput` if the caller's arguments do not fit."""
        engine = self.engines[candidate.engine]
        file = self._file(engine)
        assert file

        def compiled_file() -> Path:
            facts = [str(candidate), registry.release(engine), hardware.fingerprint(candidate.on_gpu), reduced]
            return cache.file_for("compiled", *facts, *self._facts)

        setup = Setup(
            file, candidate.kind, candidate.index, self.share.threads, reduced, self.ranges, self.example, compiled_file
        )
        try:
            session = engine.open(setup)
        except (CannotRun, InvalidInput):
            raise
        except Exception as error:
            raise CannotRun(reason(error)) from error
        session = dataclasses.replace(session, inputs=bounded(session.inputs, self.ranges))
        if self.example is not None:
            check(session.inputs, self.example)
        return session

    def choice_file(self, candidates: list[Candidate]) -> Path:
        builds = [f"{one} {registry.release(self.engines[one.engine])}" for one in candidates]
        machine = hardware.fingerprint(any(one.on_gpu for one in candidates))
        return cache.file_for("choices", builds, machine, self.reduced, self.tolerance, *self._facts)

    def failure(self, reasons: list[str]) -> CannotRun:
        where = "" if self.device == "auto" else f" on {self.device}"
        reasons = reasons or [f"no engine for that device reads {', '.join(self.forms)} files"]
        return CannotRun(f"cannot run {self.path}{where}:" + "".join(f"\n  {line}" for line in reasons))

    def _file(self, engine: Engine) -> Path | None:
        return next((self.forms[suffix] for suffix in engine.suffixes if suffix in self.forms), None)

    @functools.cached_property
    def _facts(self) -> list[object]:
        return [files.digest(self.forms.values()), self.share.threads, self.ranges, describe(self.example or {})]
