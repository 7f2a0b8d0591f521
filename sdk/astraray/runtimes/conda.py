"""Environments and programs from conda-forge."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from astraray.errors import InvalidInput, Unavailable
from astraray.progress import Progress, Step, silent
from astraray.runtimes import this_platform
from astraray.runtimes.children import run_child
from astraray.runtimes.locks import locked
from astraray.runtimes.redaction import without_credentials

UNSOLVABLE = 3
"""The exit status by which `solver` tells a wrong request from a failed download."""


def create_environment(prefix: Path, specs: Sequence[str], cache: Path) -> None:
    """Install packages, named as conda does ("python 3.12.*"), into a new folder."""
    downloads = Path(os.environ.get("RATTLER_CACHE_DIR") or cache / "conda")
    solver = [sys.executable, "-P", "-m", "astraray.runtimes.solver"]
    outcome = run_child([*solver, prefix.absolute(), downloads.absolute(), *specs])
    wanted, cause = ", ".join(specs), without_credentials(outcome.output)
    if outcome.status == UNSOLVABLE:
        raise InvalidInput(f"conda-forge has no {wanted} for {this_platform()}: {cause}")
    if outcome.status:
        raise Unavailable(f"could not fetch {wanted} from conda-forge: {cause}")


def fetch_program(package: str, program: str, cache: Path, progress: Progress = silent) -> Path:
    """Return the program on PATH, or else the one in conda-forge's package, which is fetched once."""
    if found := shutil.which(program):
        return Path(found).absolute()
    prefix = cache.absolute() / "programs" / package
    complete = prefix / ".complete"
    if not complete.exists():
        with locked(prefix):
            if not complete.exists():
                progress(Step("runtime", f"fetching {package} from conda-forge"))
                shutil.rmtree(prefix, ignore_errors=True)
                create_environment(prefix, [package], cache)
                complete.touch()
    path = prefix / "bin" / program
    if not path.exists():
        raise InvalidInput(f"conda-forge's {package} has no program {program}: install it and put it on PATH")
    return path
