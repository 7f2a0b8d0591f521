"""A recipe on its way to a builder, and the builder's child process that follows it: `orders FOLDER CACHE`.

An order may hold the passwords of indexes, so it is never written to a disk. Local packages travel beside it, as a tar.
"""

import json
import os
import sys
import tarfile
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from astraray.artifacts.shards import ShardStore
from astraray.errors import AstraRayError, InvalidInput, Unavailable
from astraray.runtimes import this_platform
from astraray.runtimes.build import build_recipe
from astraray.runtimes.extraction import extract
from astraray.runtimes.installer import merge_options
from astraray.runtimes.local_packages import offered_files, package_files
from astraray.runtimes.pip_settings import pip_defaults, read_pip_settings
from astraray.runtimes.recipe import Recipe
from astraray.runtimes.requirements import Options, Requirement, Requirements
from astraray.runtimes.versions import ray_requirement

PACKAGES = "packages.tar"


def write_order(recipe: Recipe, packages: IO[bytes]) -> bytes:
    """Return the order, and write all that it names on this machine to `packages`."""
    places: dict[Path, str] = {}

    def enclose(path: Path, files: dict[str, Path]) -> str:
        if path not in places:
            places[path] = f"{len(places)}/{path.name}"
            for name, file in files.items():
                tar.add(file, f"{places[path]}/{name}" if path.is_dir() else places[path])
        return places[path]

    def package(each: Requirement) -> dict[str, Any]:
        return asdict(each) | {"path": each.path and enclose(each.path, package_files(each.path, recipe.skip))}

    def part(requirements: Requirements, with_folders: bool) -> dict[str, Any]:
        links = requirements.options.find_links
        folders = [link for link in links if isinstance(link, Path) and with_folders]
        return {
            "packages": [*map(package, requirements.packages)],
            "constraints": [*map(package, requirements.constraints)],
            "options": asdict(requirements.options) | {"find_links": [each for each in links if isinstance(each, str)]},
            "folders": [enclose(link, {file.name: file for file in offered_files(link)}) for link in folders],
            "variables": requirements.variables,
            "unset": sorted(requirements.unset),
        }

    # The client's indexes matter only for the app's own packages, and its folders of wheels are for its own platform.
    machine = recipe.machine if recipe.app.packages else replace(recipe.machine, options=Options())
    try:
        with tarfile.open(fileobj=packages, mode="w", dereference=True) as tar:
            order = {"app": part(recipe.app, True), "machine": part(machine, False)}
    except OSError as error:
        raise InvalidInput(f"cannot pack the local packages: {error}") from None
    return json.dumps(order | {"python": recipe.python, "conda": recipe.conda, "platform": recipe.platform}).encode()


def read_order(text: bytes, folder: Path) -> Recipe:
    """The recipe as it stands on this machine, with the local packages in `folder`."""

    def package(fields: dict[str, Any]) -> Requirement:
        tuples: dict[str, Any] = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return Requirement(**fields | tuples | {"path": fields["path"] and folder / fields["path"]})

    def part(fields: dict[str, Any]) -> Requirements:
        options = Options(**fields["options"])
        options.find_links += [folder / name for name in fields["folders"] if (folder / name).exists()]
        packages, constraints = ([*map(package, fields[kind])] for kind in ("packages", "constraints"))
        return Requirements(packages, constraints, options, fields["variables"], set(fields["unset"]))

    order, settings = json.loads(text), read_pip_settings(os.environ)
    if order["platform"] != this_platform():
        raise InvalidInput(f"this builder is {this_platform()}, not {order['platform']}")
    app, client, machine = part(order["app"]), part(order["machine"]), pip_defaults(settings, os.environ)
    machine.options = merge_options(machine.options, client.options)
    machine.constraints += client.constraints
    machine.variables |= client.variables
    ray = ray_requirement(app.packages + app.constraints + machine.constraints)
    return Recipe(order["python"], ray, app, machine, settings, (), tuple(order["conda"]), order["platform"])


def main(folder: Path, cache: Path) -> None:
    """Take one order from standard input, and answer in lines of JSON. The end of the input ends the build."""

    def tell(**news: object) -> None:
        print(json.dumps(news), flush=True)

    def follow_the_agent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    order = sys.stdin.buffer.readline()
    threading.Thread(target=follow_the_agent, daemon=True).start()
    os.nice(10)  # the node's claims come first
    try:
        with (folder / PACKAGES).open("rb") as packages:
            extract(packages, folder / "packages", links=False)
        recipe, store = read_order(order, folder / "packages"), ShardStore(cache / "shards")
        tell(runtime=asdict(build_recipe(recipe, store, cache, lambda step: tell(news=step.message))))
    except AstraRayError as error:
        tell(error=error.to_dict())
    except OSError as error:
        tell(error=Unavailable(str(error)).to_dict())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
