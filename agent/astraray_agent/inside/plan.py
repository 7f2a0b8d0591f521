"""What the agent tells the processes of one Ray node. It is in their environment, and holds no secret."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

PLAN_VARIABLE = "ASTRARAY_RAY_PLAN"


@dataclass(frozen=True)
class Plan:
    claim: str
    ip: str
    head: str | None
    resources: dict[str, int]
    object_store: int
    shapes: list[dict[str, int]]
    code: str
    folder: str
    scratch: str

    @staticmethod
    def read() -> Plan:
        return Plan(**json.loads(os.environ[PLAN_VARIABLE]))

    @property
    def ray_folder(self) -> Path:
        return Path(self.folder, "ray")

    @property
    def started_file(self) -> Path:
        """From the launcher, once the node is up: its address and the ids of its essential processes, as JSON."""
        return Path(self.scratch, "started")

    @property
    def ended_file(self) -> Path:
        """From the launcher, before it exits: why."""
        return Path(self.scratch, "ended")

    @property
    def output_pipe(self) -> Path:
        """To the agent: all that the app prints."""
        return Path(self.scratch, "output")

    @property
    def grace_file(self) -> Path:
        """From the agent, before SIGTERM: for how many seconds running tasks may go on."""
        return Path(self.scratch, "grace")
