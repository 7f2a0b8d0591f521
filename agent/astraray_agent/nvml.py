"""NVIDIA's GPUs, as the driver's management library lists them."""

import contextlib
import functools
import importlib
import logging
from collections.abc import Iterator
from typing import Any

from astraray_agent.gpu_types import Gpu, speed_of

log = logging.getLogger(__name__)


def detect() -> list[Gpu]:
    """Return them in the order of `nvidia-smi`. One that is split with MIG counts as its parts."""
    nvml = importlib.import_module("pynvml")
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return []
        raise
    found: list[Gpu] = []
    for number in range(nvml.nvmlDeviceGetCount()):
        try:
            found += _describe(nvml, number)
        except nvml.NVMLError as error:
            log.warning("NVIDIA GPU %d is left out: %s", number, error)
    return found


def _describe(nvml: Any, number: int) -> Iterator[Gpu]:
    whole = nvml.nvmlDeviceGetHandleByIndex(number)
    model, memory = nvml.nvmlDeviceGetName(whole), _memory(nvml, whole)
    for handle in _parts(nvml, whole):
        own = _memory(nvml, handle)
        yield Gpu(
            # CUDA numbers GPUs in another order than NVML does, so only this names the same one to both.
            id=nvml.nvmlDeviceGetUUID(handle),
            number=number,
            vendor="NVIDIA",
            model=nvml.nvmlDeviceGetName(handle),
            memory=own,
            speed=round(speed_of(model) * (own / memory if memory else 1), 2),
            utilization=functools.partial(_utilization, nvml, handle),
        )


def _parts(nvml: Any, whole: Any) -> list[Any]:
    try:
        if nvml.nvmlDeviceGetMigMode(whole)[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return [whole]
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return [whole]
    parts = []
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(whole)):
        with contextlib.suppress(nvml.NVMLError_NotFound):
            parts.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(whole, slot))
    return parts


def _memory(nvml: Any, handle: Any) -> int:
    """A GPU that shares the machine's memory reports none, and a container that has only a part may not ask."""
    try:
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
        return 0


def _utilization(nvml: Any, handle: Any) -> float:
    try:
        return int(nvml.nvmlDeviceGetUtilizationRates(handle).gpu) / 100
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_InvalidArgument):  # as under MIG
        return 0
