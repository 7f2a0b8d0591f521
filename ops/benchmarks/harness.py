"""What comes before and after each benchmark of real processes: downloads, the namespace, and the verdict."""

import argparse
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop

from astraray import deploying, folders
from astraray.artifacts.shards import ShardStore
from astraray.errors import AstraRayError
from astraray.progress import silent
from astraray.runtimes.conda import fetch_program
from astraray.runtimes.unpack import unpack_runtime
from benchmarks import network, serve
from benchmarks.report import ROOT, note, print_table, write_json
from benchmarks.workspace import BenchmarkError, Workspace, workspace

HELLO = ROOT / "examples" / "hello"
Results = dict[str, Any]


@dataclass(frozen=True)
class Target:
    limit: float
    at_least: bool = False

    def met_by(self, figure: float) -> bool:
        return figure >= self.limit if self.at_least else figure <= self.limit

    def __str__(self) -> str:
        return f"{'>=' if self.at_least else '<='} {self.limit:,g}"


def arguments(description: str | None, *, peer: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", action="store_true", help="keep the logs and the state, in build/bench/runs")
    if peer:
        parser.add_argument("--no-peer", dest="peer", action="store_false", help="measure AstraRay alone")
    return parser


def runtime_python() -> Path:
    """Return the Python of the runtime that apps without requirements share. It has plain Ray and nothing else."""
    runtime = deploying.prepare(HELLO, False, silent).runtime
    return unpack_runtime(runtime.artifact, ShardStore(folders.cache() / "shards"), folders.cache()) / "bin" / "python"


def run(
    name: str,
    measure: Callable[[Workspace, argparse.Namespace], Awaitable[Results]],
    options: argparse.Namespace,
    targets: Mapping[str, Target],
    *,
    needs_serve: bool = False,
) -> Results:
    async def main() -> Results:
        async with workspace(name, options.keep) as space:
            return await measure(space, options)

    try:
        if not network.sealed():
            note("making sure that etcd and the runtime are cached")
            fetch_program("etcd", "etcd", folders.cache())
            runtime_python()
            if needs_serve:
                serve.install()
        network.seal()
        results = uvloop.run(main())
    except (BenchmarkError, AstraRayError) as error:
        raise SystemExit(f"bench-{name} stopped: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    print_table("Targets", ["key", "measured", "target", "met"], (_verdict(results, *each) for each in targets.items()))
    write_json(name, {**results, "options": vars(options)})
    return results


def _verdict(results: Results, key: str, target: Target) -> list[object]:
    figure = results[key]
    return [key, figure, target, None if figure is None else "yes" if target.met_by(figure) else "NO"]
