"""How much of the machine this code was given, and what kind of machine it is."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from astraray.errors import InvalidInput


@dataclass(frozen=True)
class Share:
    threads: int
    gpus: float | None
    """None where nobody hands them out, so that any may be used."""
    no_gpu: str = ""
    """Why there is none, and how to get one."""


def share() -> Share:
    return share_of(os.environ, _held_in_ray(), _usable_cpus())


def share_of(environment: Mapping[str, str], held: Mapping[str, float] | None, machine: float) -> Share:
    """The narrowest grant counts: that of the Ray task or actor, of the claim, or of the machine or container."""
    cpus, gpus = _number(environment, "ASTRARAY_CPUS"), _number(environment, "ASTRARAY_GPUS")
    no_gpu = "this head or worker has claimed no GPU; set `gpus` for it in astraray.toml" if gpus == 0 else ""
    limits = [machine] if cpus is None else [machine, cpus]
    if held is not None:
        limits.append(held.get("CPU", 0))
        gpus = held.get("GPU", 0)
        if not (gpus or no_gpu):
            no_gpu = "this Ray task or actor holds no GPU; give it `num_gpus`"
    return Share(max(1, math.floor(min(limits))), gpus, no_gpu)


def _number(environment: Mapping[str, str], name: str) -> float | None:
    if not (text := environment.get(name)):
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise InvalidInput(f"{name} must be a number, not {text!r}")


def _held_in_ray() -> Mapping[str, float] | None:
    """Return nothing in a driver, such as the host, which has the whole claim."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return None
    held: dict[str, float] = {}
    # In a placement group, a resource is listed under names such as CPU_group_0_ID.
    for name, amount in context.get_assigned_resources().items():
        held[name.partition("_group_")[0]] = amount
    return held


def _usable_cpus() -> float:
    limits: list[float] = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    # A container sees its own control group at the root: in version 2, or else in version 1.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        words = " ".join(_read(Path("/sys/fs/cgroup", name)) for name in names).split()
        if len(words) == 2 and all(word.isdigit() for word in words):
            limits.append(int(words[0]) / int(words[1]))
    return min(limits)


def fingerprint(gpus: bool) -> list[str]:
    """Tell apart the hardware for which a timing or a compiled form holds, without starting any driver."""
    first_cpu = _read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    facts = [platform.machine(), *re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first_cpu, re.M)]
    if gpus:
        driver = Path("/proc/driver/nvidia")
        models = {_read(file).partition("\n")[0] for file in driver.glob("gpus/*/information")}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
        facts += [*sorted(models), _read(driver / "version"), "any" if len(models) == 1 and visible else visible]
    return facts


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
