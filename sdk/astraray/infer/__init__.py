"""One way to run a model, on whichever engine and device a machine has. It works with or without a fleet.

Apps import this under their own Python, 3.10 or later. It may use the standard library, NumPy, the engine at work,
and `astraray.errors` and `astraray.folders`.
"""

from astraray.infer.engine import CannotRun, Engine, Session, Setup
from astraray.infer.loading import load
from astraray.infer.model import Model
from astraray.infer.tensors import Arrays, Tensor
from astraray.infer.trials import Trial

__all__ = ["Arrays", "CannotRun", "Engine", "Model", "Session", "Setup", "Tensor", "Trial", "load"]
