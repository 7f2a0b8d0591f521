"""Installing a recipe's packages into an environment with uv, made to choose as pip would."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from uv import find_uv_bin

from astraray.errors import AstraRayError, InvalidInput, Unavailable
from astraray.runtimes import SUPPORTED_RAY
from astraray.runtimes.children import run_child
from astraray.runtimes.local_packages import copy_package
from astraray.runtimes.recipe import Recipe
from astraray.runtimes.redaction import without_credentials
from astraray.runtimes.requirements import Options, Requirement, locate

_PIP_TO_UV = {
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "proxy": ("HTTP_PROXY", "HTTPS_PROXY"),
    "retries": ("UV_HTTP_RETRIES",),
}
_NETWORK = re.compile(r"error sending request|dns error|connect error|timed out|server error \(5\d\d", re.IGNORECASE)
_MOST_LINES = 40


def install(recipe: Recipe, prefix: Path, scratch: Path, cache: Path) -> None:
    copies: dict[Path, Path] = {}

    def copied(requirement: Requirement) -> Requirement:
        if not (path := requirement.path) or not path.is_dir():
            return requirement
        if path not in copies:
            copies[path] = copy_package(path, scratch / f"package-{len(copies)}", recipe.skip)
        return replace(requirement, path=copies[path])

    def uv(packages: Sequence[Requirement], constraints: Sequence[Requirement], options: Options) -> None:
        _run_uv(recipe, packages, constraints, options, prefix, cache)

    app, machine = recipe.app, recipe.machine
    packages = [*map(copied, app.packages)]
    # conda-pack takes a conda package's files from its download, so one that uv had replaced would be half of each.
    from_conda = [Requirement(name, specifier=f"=={version}") for name, version in installed(prefix).items()]
    constraints = [*map(copied, app.constraints), *machine.constraints, *from_conda]
    options = merge_options(machine.options, app.options)
    try:
        # Ray goes last, so that the resolver gives up its newest version before it gives up the user's.
        uv([*packages, recipe.ray], constraints, options)
    except InvalidInput:
        if not (app.options.index or app.options.no_index or app.options.formats):
            raise
        # The user's sources need not hold the Ray that we add. Then it comes from the usual ones, changing nothing.
        uv(packages, [*constraints, recipe.ray], options)
        chosen = [Requirement(name, specifier=f"=={version}") for name, version in installed(prefix).items()]
        uv([recipe.ray], [*constraints, *chosen], machine.options)


def installed(prefix: Path) -> dict[str, str]:
    folders = {str(path.resolve()) for path in prefix.glob("lib/python*/site-packages")}
    return {each.name.lower(): each.version for each in metadata.distributions(path=sorted(folders))}


def merge_options(machine: Options, app: Options) -> Options:
    return Options(
        index=app.index or machine.index,
        # As in pip, a file's own index replaces all the configured ones.
        extra_indexes=([] if app.index else machine.extra_indexes) + app.extra_indexes,
        find_links=machine.find_links + app.find_links,
        trusted_hosts=machine.trusted_hosts + app.trusted_hosts,
        formats=machine.formats + app.formats,
        no_index=machine.no_index or app.no_index,
        prereleases=machine.prereleases or app.prereleases,
    )


def uv_arguments(options: Options, packages: Sequence[Requirement]) -> list[str]:
    # pip takes the best version that any index has, and knows nothing of `[tool.uv.sources]`.
    arguments = ["--index-strategy=unsafe-best-match", "--no-sources"]
    arguments += ["--no-index"] * options.no_index + ["--prerelease=allow"] * options.prereleases
    arguments += [f"--allow-insecure-host={host}" for host in options.trusted_hosts]
    arguments += [f"{flag}={name}" for flag, name in options.formats]
    for package in packages:
        flag = f"--config-settings-package={package.name}:" if package.name else "--config-setting="
        arguments += [flag + setting for setting in package.settings]
    return arguments


def uv_environment(
    options: Options, pip_settings: Mapping[str, str], environ: Mapping[str, str], cache: Path
) -> dict[str, str]:
    """Addresses go in variables, because anyone on the machine can read a command line."""
    env = {
        "UV_CACHE_DIR": str(cache / "uv"),
        "UV_SYSTEM_CERTS": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        "GIT_TERMINAL_PROMPT": "0",
    }
    env |= {name: pip_settings[key] for key, names in _PIP_TO_UV.items() if key in pip_settings for name in names}
    if seconds := re.match(r"[1-9]\d*", pip_settings.get("timeout", "")):
        env["UV_HTTP_TIMEOUT"] = seconds[0]
    if pip_settings.get("keyring-provider") in ("subprocess", "import"):
        env["UV_KEYRING_PROVIDER"] = "subprocess"
    # These would make uv or a build look at the caller's environment instead of the runtime.
    foreign = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_REQUIRE_HASHES", "UV_COMPILE_BYTECODE")
    env |= {name: value for name, value in environ.items() if name not in foreign}
    # Files that stay in uv's cache would not be in the pack.
    if env.get("UV_LINK_MODE") == "symlink":
        del env["UV_LINK_MODE"]
    if options.index:
        env.pop("UV_INDEX_URL", None)
        env["UV_DEFAULT_INDEX"] = options.index
    for name, separator, places in (
        ("UV_INDEX", " ", options.extra_indexes),
        ("UV_FIND_LINKS", ",", options.find_links),
    ):
        if addresses := _addresses(places):
            env[name] = separator.join(filter(None, [env.get(name), *addresses]))
    return env


def explain(output: str, recipe: Recipe, options: Options) -> AstraRayError:
    """Turn what uv printed as it failed into one message."""
    lines = [line for line in output.splitlines() if line.strip()]
    if len(lines) > _MOST_LINES:
        lines = [*lines[:8], "  ...", *lines[8 - _MOST_LINES :]]
    variables = recipe.machine.variables | recipe.app.variables
    cause = without_credentials("\n".join(lines), variables)
    if _NETWORK.search(cause) and not re.search("No solution found|build backend|Failed to build", cause):
        return Unavailable(f"could not reach a package index:\n{cause}")
    notes = [f"${{{name}}} is used in the requirements, but is not set." for name in sorted(recipe.app.unset)]
    # uv doesn't say whose build failed when it has yet to learn the package's name.
    if cause.startswith("error: The build backend"):
        unnamed = [str(each.path or each.url) for each in recipe.app.packages if not each.name]
        places = " or ".join(place for place in unnamed if not place.endswith(".whl"))
        notes += [without_credentials(f"That was the build of {places}.", variables)] if places else []
    remote = [index for index in (options.index, *options.extra_indexes) if index.startswith("http")]
    # When it consults every index, uv takes a refusal for a missing package, as pip does.
    if remote and re.search("not found in the package registry|there is no version of", cause):
        indexes = without_credentials(", ".join(remote), variables)
        notes.append(f"If the package should be on {indexes}, check the credentials: a refusal looks the same.")
    if recipe.conda and "No solution found" in cause:
        notes.append("A package that came from conda keeps its version. To change that, pin it in the key conda.")
    if re.search(r"(?<![\w-])ray(?![\w-])", cause):
        notes.append(f"AstraRay adds Ray to the requirements, and works with ray{SUPPORTED_RAY}.")
    return InvalidInput("\n".join([f"the requirements cannot be installed for Python {recipe.python}:", cause, *notes]))


def _addresses(places: Sequence[str | Path]) -> list[str]:
    """pip passes over a folder that is not there, where uv would stop."""
    located = [locate(str(place), Path.cwd()) for place in places]
    return [
        each if isinstance(each, str) else each.as_uri() for each in located if isinstance(each, str) or each.exists()
    ]


def _run_uv(
    recipe: Recipe,
    packages: Sequence[Requirement],
    constraints: Sequence[Requirement],
    options: Options,
    prefix: Path,
    cache: Path,
) -> None:
    # Files without a name, so that no password stays on the disk after a kill.
    with tempfile.TemporaryFile("w") as wanted, tempfile.TemporaryFile("w") as limits:
        for file, requirements in ((wanted, packages), (limits, constraints)):
            file.writelines(f"{requirement.line()}\n" for requirement in requirements)
            file.seek(0)
        command = [find_uv_bin(), "pip", "install", "--quiet", "--color=never", f"--python={prefix / 'bin/python'}"]
        command += [f"--requirements=/dev/fd/{wanted.fileno()}", f"--constraints=/dev/fd/{limits.fileno()}"]
        outcome = run_child(
            command + uv_arguments(options, packages),
            # uv takes settings from the project that it runs in, and the cache may lie inside one.
            cwd=Path("/"),
            env=uv_environment(options, recipe.pip_settings, os.environ, cache),
            pass_fds=(wanted.fileno(), limits.fileno()),
        )
    if outcome.status:
        raise explain(outcome.output, recipe, options)
