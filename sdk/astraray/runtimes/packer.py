"""The child process that packs an environment into a tar file: `packer PREFIX OUTPUT`."""

import sys
from pathlib import Path

from conda_pack import CondaEnv, File


def pack(prefix: Path, output: Path) -> None:
    # These say where a package came from, and a private address may hold a token in any of its parts.
    origins = ("direct_url.json", "uv_cache.json", "uv_build.json")
    files = [
        file
        for file in CondaEnv.from_prefix(str(prefix), ignore_missing_files=True).files
        if not (Path(file.target).parent.suffix == ".dist-info" and file.target.endswith(origins))
        and not file.target.startswith("conda-meta/")
        and "__pycache__" not in Path(file.target).parts
    ]
    # For conda's own packages, conda-pack would take the bytecode that they shipped, which is stale or absent.
    files += [File(str(path), str(path.relative_to(prefix)), is_conda=False) for path in _bytecode(prefix)]
    files.sort(key=lambda file: file.target)
    CondaEnv(str(prefix), files).pack(output=str(output), format="tar")


def _bytecode(prefix: Path) -> list[Path]:
    return [path for path in prefix.rglob("__pycache__/*.pyc") if ".opt-" not in path.name]


if __name__ == "__main__":
    pack(*map(Path, sys.argv[1:]))
