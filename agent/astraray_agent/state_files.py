"""Files in an agent's state folder that other programs read."""

from pathlib import Path


def drained_file(state: Path) -> Path:
    """It appears when a drain by signal is complete."""
    return state / "drained"
