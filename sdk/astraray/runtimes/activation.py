"""The variables that a runtime's conda packages set when it is activated, such as where their data lies."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from astraray.errors import DeployFailed
from astraray.runtimes.children import run_child

_SCRIPT = """
dump() { "$CONDA_PREFIX/bin/python" -I -S -c 'import json, os; print(json.dumps(dict(os.environ)))' 2>/dev/null; }
dump
for script; do . "$script" >/dev/null 2>&1; done
dump
"""
_TIMEOUT = 60


def activation(prefix: Path) -> dict[str, str]:
    scripts = sorted(prefix.glob("etc/conda/activate.d/*.sh"))
    if not scripts:
        return {}
    # Scripts add to the search paths. The rest of our environment is not theirs to see.
    env = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    env |= {"CONDA_PREFIX": str(prefix), "PATH": f"{prefix / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}"}
    shell = shutil.which("bash") or "/bin/sh"
    try:
        output = run_child([shell, "-c", _SCRIPT, "activate", *scripts], env=env, timeout=_TIMEOUT).output
        before, after = map(json.loads, output.splitlines())
    except (subprocess.TimeoutExpired, ValueError):
        raise DeployFailed("a script in the runtime's etc/conda/activate.d exits or hangs") from None
    changed = {name: value for name, value in after.items() if before.get(name) != value}
    return {"CONDA_PREFIX": str(prefix)} | changed
