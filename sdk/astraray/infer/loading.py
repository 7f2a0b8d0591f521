"""The way in: `load`."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from astraray.errors import InvalidInput
from astraray.infer import files, hardware, registry
from astraray.infer.candidates import Wish
from astraray.infer.choosing import Choice, choose
from astraray.infer.engine import log
from astraray.infer.model import Model
from astraray.infer.tensors import Arrays, Ranges


def load(
    path: str | os.PathLike[str],
    *,
    engine: str = "auto",
    device: str = "auto",
    example: Arrays | None = None,
    ranges: Mapping[str, tuple[Sequence[int], Sequence[int]]] | None = None,
    precision: Literal["full", "reduced"] = "full",
    tolerance: float | None = None,
    threads: int | None = None,
) -> Model:
    """Load a model's file, or the model in a folder.

    Args:
        engine: "onnxruntime", "openvino", "torch", "tensorrt" or another vendor's. "auto" takes the fastest.
        device: "cpu", "cuda", "cuda:1" or another kind; "gpu" for any but the CPU. "auto" takes the fastest.
        example: Typical inputs, on which "auto" compares and times. Without them it makes some up.
        ranges: The smallest and the largest shape of inputs that vary. TensorRT needs them.
        precision: "reduced" lets an engine compute in fewer bits than the model's file has.
        tolerance: How far results may be from the reference's, as a share of an output's largest magnitude.
        threads: Default: one for each CPU that this Ray task or actor, or else this claim, holds.
    """
    engines = registry.engines()
    if engine != "auto" and engine not in engines:
        raise InvalidInput(f"{engine!r} is no engine; use auto or one of {', '.join(engines)}")
    if precision not in ("full", "reduced"):
        raise InvalidInput(f'precision must be "full" or "reduced", not {precision!r}')
    if threads is not None and not (isinstance(threads, int) and threads > 0):
        raise InvalidInput(f"threads must be a whole number from 1, not {threads!r}")
    if tolerance is not None and not (isinstance(tolerance, (int, float)) and tolerance >= 0):
        raise InvalidInput(f"tolerance must be a number from 0, not {tolerance!r}")
    if example is not None and not isinstance(example, Mapping):
        raise InvalidInput(f"example must be a dict of NumPy arrays by name, not a {type(example).__name__}")
    share, where = hardware.share(), Path(path).expanduser().absolute()
    wish = Wish(
        path=where,
        engines=engines if engine == "auto" else {engine: engines[engine]},
        forms=files.find(where, {suffix for one in engines.values() for suffix in one.suffixes}),
        device=device,
        share=dataclasses.replace(share, threads=threads or share.threads),
        reduced=precision == "reduced",
        example=example,
        ranges=_checked(ranges or {}),
        tolerance=tolerance,
    )
    choice = choose(wish)
    _announce(wish, choice)
    return Model(choice.session, choice.winner.engine, choice.winner.device, wish.share.threads, choice.trials)


def _checked(ranges: Mapping[str, tuple[Sequence[int], Sequence[int]]]) -> Ranges:
    try:
        shapes = {
            name: (tuple(map(operator.index, least)), tuple(map(operator.index, most)))
            for name, (least, most) in ranges.items()
        }
        if all(0 <= low <= high for pair in shapes.values() for low, high in zip(*pair, strict=True)):
            return shapes
    except (AttributeError, TypeError, ValueError):
        pass
    raise InvalidInput(
        f'ranges must give smallest and largest shapes, such as {{"ids": ((1, 1), (32, 512))}}, not {ranges!r}'
    )


def _announce(wish: Wish, choice: Choice) -> None:
    """Tell the log, and through the agent `astraray status`, what runs the model."""
    log.info("%s runs with %s%s", wish.path, choice.winner, "".join(f"\n  {trial}" for trial in choice.trials))
    on_gpus = [trial for trial in choice.trials if trial.device != "cpu"]
    outrun = any(trial.seconds is not None for trial in on_gpus)
    if wish.device == "auto" and not (choice.winner.on_gpu or outrun) and (on_gpus or wish.share.gpus):
        candidates, obstacles = wish.candidates("gpu")
        reasons = [str(trial) for trial in on_gpus] or [
            *(f"{one}: {wish.lacks(one)}" for one in candidates),
            *obstacles,
        ]
        log.warning("%s runs on the CPU, since no engine can use the GPU:%s", wish.path, "\n  ".join(["", *reasons]))
    if folder := os.environ.get("ASTRARAY_ENGINES"):
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, str(choice.winner)).touch()
        except OSError as error:
            log.warning("`astraray status` will not show %s: %s", choice.winner, error)
