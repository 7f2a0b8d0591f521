"""Everything that goes into a runtime, and the cache key that stands for it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blake3 import blake3

from astraray.errors import InvalidInput
from astraray.runtimes import this_platform
from astraray.runtimes.local_packages import check_package, links_digest, package_digest
from astraray.runtimes.pip_settings import pip_defaults, read_pip_settings
from astraray.runtimes.redaction import without_users
from astraray.runtimes.requirements import Options, Requirement, Requirements, read_requirements
from astraray.runtimes.versions import applies, python_spec, ray_requirement

# Raise this when the same recipe should give a different pack.
_FORMAT = 1


@dataclass(frozen=True)
class Recipe:
    python: str
    ray: Requirement
    app: Requirements
    machine: Requirements
    """The options and constraints in pip's configuration."""
    pip_settings: Mapping[str, str]
    skip: Sequence[Path]
    """Our own folders, models and archives, in case they lie inside a local package."""
    conda: tuple[str, ...]
    platform: str


def read_recipe(
    folder: Path,
    python: str,
    environ: Mapping[str, str],
    skip: Sequence[Path] = (),
    *,
    file: Path | None = None,
    conda: Sequence[str] = (),
    platform: str = "",
) -> Recipe:
    """`file` takes the place of requirements.txt. The platform is by default this machine's."""
    python_spec(python)
    platform = platform or this_platform()
    settings = read_pip_settings(environ)
    app, machine = read_requirements(folder, environ, file), pip_defaults(settings, environ)
    for each in (app.packages, app.constraints, machine.constraints):
        each[:] = [requirement for requirement in each if applies(requirement, python, platform)]
    for requirement in app.packages + app.constraints:
        if requirement.path:
            check_package(requirement.path)
    ray = ray_requirement(app.packages + app.constraints + machine.constraints)
    return Recipe(python, ray, app, machine, settings, skip, conda_specs(conda), platform)


def conda_specs(written: Sequence[str]) -> tuple[str, ...]:
    """The manifest's conda packages, checked and in order."""
    specs = sorted({" ".join(spec.split()).removeprefix("conda-forge::") for spec in written})
    for spec in specs:
        if re.search(r"::|/|\[.*(channel|url)", spec):
            # The spec is not quoted, because a channel's address may hold a token.
            raise InvalidInput("conda: packages come from conda-forge only; for another channel, pack a runtime")
        if not (match := re.match(r"\w[\w.+-]*", spec)):
            raise InvalidInput(f'conda: {spec!r} is not a package such as "ffmpeg" or "ffmpeg>=6"')
        if match[0].lower() == "python":
            raise InvalidInput('conda: choose Python with the key python, such as python = "3.12"')
    return tuple(specs)


def cache_key(recipe: Recipe) -> str:
    """Equal for recipes that differ only in spelling, in order, in passwords or in where the app's folder lies."""

    def packages(requirements: Sequence[Requirement]) -> list[str]:
        return sorted({_describe(requirement, recipe.skip) for requirement in requirements})

    app, machine = recipe.app, recipe.machine
    links = [links_digest(link) if isinstance(link, Path) else link for link in app.options.find_links]
    inputs: list[object] = [_FORMAT, recipe.platform, recipe.python, recipe.ray.line(), *recipe.conda]
    inputs += [packages(app.packages), packages(app.constraints), _options(replace(app.options, find_links=[*links]))]
    # Ray is the same from any mirror, but a private package need not be.
    if app.packages:
        inputs += [packages(machine.constraints), _options(machine.options)]
    else:
        inputs += [packages([each for each in machine.constraints if each.name == "ray"])]
    return blake3(json.dumps(inputs).encode()).hexdigest()[:32]


def _describe(requirement: Requirement, skip: Sequence[Path]) -> str:
    if requirement.path:
        requirement = replace(requirement, path=None, url=package_digest(requirement.path, skip))
    return without_users(" ".join([requirement.line(), *requirement.settings]))


def _options(options: Options) -> list[object]:
    places = ([options.index], options.extra_indexes, options.find_links)
    addresses = [[without_users(str(place)).rstrip("/") for place in group] for group in places]
    return [addresses, options.formats, options.no_index, options.prereleases]
