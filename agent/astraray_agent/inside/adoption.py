"""Makes a process that has joined Ray fit for a script that was written to run on its own."""

from __future__ import annotations

import os
import sys
from typing import Any

import ray

from astraray_agent.inside import feasibility, heritage, ray_internals, work
from astraray_agent.inside.plan import Plan


def adopt(plan: Plan) -> None:
    ray.init = _init
    ray.shutdown = lambda *_, **__: None
    # A program that the app starts then joins this cluster too.
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    ray_internals.intercept(
        before_task=lambda name, options: feasibility.check_task(name, options, plan.shapes),
        before_actor=lambda name, options: feasibility.check_actor(name, options, plan.shapes),
        before_group=lambda bundles, strategy: feasibility.check_group(bundles, strategy, plan.shapes),
        submitted=work.note_submission,
    )
    ray_internals.carry(heritage.bequeath, heritage.inherit)
    sys.path.insert(0, plan.code)


def _init(*_: Any, **options: Any) -> Any:
    if options.get("runtime_env"):
        print(
            "ray.init's runtime_env is ignored here: use requirements.txt, and [env] in astraray.toml", file=sys.stderr
        )
    return ray_internals.context()
