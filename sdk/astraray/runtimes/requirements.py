"""Reading requirements.txt as pip does.

uv reads most of the format, but not pip's own options, and the cache key must be known without running anything.
"""

import argparse
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn
from urllib.parse import parse_qs, unquote, urljoin, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement as Pep508
from packaging.utils import canonicalize_name

from astraray.errors import InvalidInput, Unavailable
from astraray.runtimes.redaction import without_credentials, without_users
from astraray.runtimes.sources import decode

ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz", ".tar.xz", ".txz")

_COMMENT = re.compile(r"(^|\s)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_URL = re.compile(r"[a-z][a-z0-9+]*://|file:", re.IGNORECASE)
_NAMED = re.compile(r"([\w.-]+)\s*(?:\[([^\]]*)\])?\s*@\s*(.+)")
_EXTRAS = re.compile(r"(.*?)(?:\[([^\]]*)\])?")


@dataclass(frozen=True)
class Requirement:
    """One package: by name and version, by address, or by a path on this machine."""

    name: str = ""
    extras: tuple[str, ...] = ()
    specifier: str = ""
    url: str = ""
    path: Path | None = None
    marker: str = ""
    hashes: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()

    def line(self) -> str:
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        place = self.path.as_uri() if self.path else self.url
        if not place:
            text = f"{self.name}{extras}{self.specifier}"
        else:
            text = f"{self.name}{extras} @ {place}" if self.name else f"{place}{extras}"
        marker = f" ; {self.marker}" if self.marker else ""
        return text + marker + "".join(f" --hash={digest}" for digest in self.hashes)


@dataclass
class Options:
    """Where and how to look for packages. Addresses may hold credentials."""

    index: str = ""
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str | Path] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    formats: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of "--no-binary" or "--only-binary" and a name, in order, since a later one overrides."""
    no_index: bool = False
    prereleases: bool = False


@dataclass
class Requirements:
    packages: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    options: Options = field(default_factory=Options)
    variables: dict[str, str] = field(default_factory=dict)
    """The `${NAME}`s that the files use, with their values, so that messages can hide them."""
    unset: set[str] = field(default_factory=set)


def find_requirements(folder: Path) -> Path | None:
    """The folder's requirements.txt in any letter case, as on Windows and macOS. The usual spelling wins."""
    try:
        return max((path for path in folder.iterdir() if path.name.lower() == "requirements.txt"), default=None)
    except OSError as error:
        raise InvalidInput(f"cannot read {folder}: {error.strerror}") from None


def read_requirements(folder: Path, environ: Mapping[str, str], file: Path | None = None) -> Requirements:
    found = Requirements()
    if file := file or find_requirements(folder):
        read_file(file.absolute(), folder.absolute(), environ, found)
    return found


def read_file(
    file: Path | str,
    folder: Path,
    environ: Mapping[str, str],
    found: Requirements,
    *,
    constraints: bool = False,
    parents: tuple[Path | str, ...] = (),
) -> None:
    """Add a file and those it includes to `found`. Paths of packages start at `folder`, where pip would run."""
    shown = file.relative_to(folder) if isinstance(file, Path) and file.is_relative_to(folder) else file
    identity = file.resolve() if isinstance(file, Path) else file
    if identity in parents:
        raise InvalidInput(without_credentials(f"{shown} includes itself", found.variables))
    for number, written in logical_lines(_load(file, found.variables)):
        names = _VARIABLE.findall(written)
        found.variables.update({name: environ[name] for name in names if environ.get(name)})
        found.unset.update(name for name in names if not environ.get(name))
        try:
            text, flags = _split(_expand(written, environ))
            if text or flags.editable:
                requirement = parse_requirement(text or " ".join([flags.editable, *flags.rest]), folder, flags)
                (found.constraints if constraints else found.packages).append(requirement)
            else:
                _apply(flags, found.options, lambda place: _find_links(place, file, folder))
        except ValueError as error:
            cause = str(error).splitlines()[0]
            message = f"{shown}, line {number}: cannot use {written!r}: {cause}"
            raise InvalidInput(without_credentials(message, found.variables)) from None
        for places, kind in ((flags.requirement, False), (flags.constraint, True)):
            for place in places:
                read_file(_beside(file, place), folder, environ, found, constraints=kind, parents=(*parents, identity))


def included_files(file: Path, environ: Mapping[str, str]) -> set[Path]:
    """A requirements file and every local one that it includes, however wrong the rest of their lines are."""
    seen: set[Path] = set()
    waiting: list[Path | str] = [file]
    while waiting:
        current = waiting.pop()
        if isinstance(current, Path) and current.is_file() and current.resolve() not in seen:
            seen.add(current.resolve())
            for _, line in logical_lines(_load(current, {})):
                with suppress(ValueError):
                    _, flags = _split(_expand(line, environ))
                    waiting += [_beside(current, place) for place in flags.requirement + flags.constraint]
    return seen


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Join continued lines and drop comments. Each comes with the number of its first line."""
    pending: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], start=1):
        comment = line.lstrip().startswith("#")
        if line.endswith("\\") and not comment:
            pending.append(line[:-1])
            continue
        if joined := _COMMENT.sub("", "".join(pending) + ("" if comment else line)).strip():
            yield number - len(pending), joined
        pending = []


def parse_requirement(text: str, folder: Path, flags: argparse.Namespace) -> Requirement:
    hashes, settings = tuple(sorted(flags.hash)), tuple(flags.config_settings)
    # An address may hold a semicolon of its own, so a marker after one needs a space.
    body, *markers = re.split(r";\s+|\s+;" if "://" in text else ";", text, maxsplit=1)
    body, marker = body.strip(), str(Marker(markers[0].strip())) if markers and markers[0].strip() else ""
    name, extras, place = "", "", body
    if named := _NAMED.fullmatch(body):
        name, extras, place = named.groups("")
    elif _URL.match(body) and (egg := parse_qs(urlsplit(body).fragment).get("egg")):
        name, extras = _split_extras(egg[0])
        place = re.sub(r"(?<=#)egg=[^&]*&?|&egg=[^&]*", "", body).rstrip("#")
        # Old versions of `pip freeze` wrote "name-1.0".
        name = re.sub(r"(==|-)\d+\.[\w.]*$|-dev$", "", name)
    elif flags.editable or "/" in body or body.startswith(".") or _split_extras(body)[0].lower().endswith(ARCHIVES):
        place, extras = _split_extras(body)
    else:
        parsed = Pep508(body)
        name, extras, specifier = canonicalize_name(parsed.name), ",".join(parsed.extras), str(parsed.specifier)
        return Requirement(name, _names(extras), specifier, marker=marker, hashes=hashes, settings=settings)
    located = locate(place, folder)
    if isinstance(located, Path):
        subdirectory = parse_qs(urlsplit(place).fragment).get("subdirectory", [""])[0]
        url, path = "", (located / subdirectory if located.is_dir() else located).resolve()
    else:
        url, path = located, None
    return Requirement(canonicalize_name(name), _names(extras), "", url, path, marker, hashes, settings)


def locate(place: str, base: Path) -> Path | str:
    """A path, for a path or a `file:` address; any other address as it is."""
    if place.lower().startswith("file:"):
        return base / unquote(urlsplit(place).path)
    return place if _URL.match(place) else base / Path(place).expanduser()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _make_parser() -> _Parser:
    parser = _Parser(add_help=False)
    parser.add_argument("rest", nargs="*")
    parser.add_argument("-e", "--editable")
    parser.add_argument("-i", "--index-url", "--pypi-url")
    for switch in ("--no-index", "--pre", "--prefer-binary", "--require-hashes"):
        parser.add_argument(switch, action="store_true")
    for spellings in (
        *("-r --requirement", "-c --constraint", "-f --find-links", "--extra-index-url", "--trusted-host"),
        *("--hash", "-C --config-settings", "--all-releases"),
        *("--only-final", "--use-feature", "--global-option", "--install-option"),
    ):
        parser.add_argument(*spellings.split(), action="append", default=[])
    parser.add_argument("--no-binary", dest="formats", action="append", type=lambda names: ("--no-binary", names))
    parser.add_argument("--only-binary", dest="formats", action="append", type=lambda names: ("--only-binary", names))
    parser.set_defaults(formats=[])
    return parser


_PARSER = _make_parser()


def _split(line: str) -> tuple[str, argparse.Namespace]:
    """Cut a line into its requirement, if it has one, and its options."""
    start = re.search(r"(?:^|\s)-", line)
    text, options = (line[: start.start()], line[start.start() :]) if start else (line, "")
    # shlex would take the quotes off an editable package's marker.
    options, *marker = re.split(r";\s|\s;", options, maxsplit=1)
    flags = _PARSER.parse_args(shlex.split(options))
    flags.rest += [";", *marker] if marker else []
    return text.strip(), flags


def _apply(flags: argparse.Namespace, options: Options, find_links: Callable[[str], Path | str]) -> None:
    options.index = flags.index_url or options.index
    options.extra_indexes += flags.extra_index_url
    options.find_links += map(find_links, flags.find_links)
    options.trusted_hosts += flags.trusted_host
    options.formats += [(flag, name) for flag, names in flags.formats for name in names.split(",") if name]
    options.no_index |= flags.no_index
    options.prereleases |= flags.pre or ":all:" in flags.all_releases


def _expand(line: str, environ: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: environ.get(match[1]) or match[0], line)


def _split_extras(text: str) -> tuple[str, str]:
    match = _EXTRAS.fullmatch(text)
    return (match[1], match[2] or "") if match else (text, "")


def _names(extras: str) -> tuple[str, ...]:
    return tuple(sorted({canonicalize_name(extra.strip()) for extra in extras.split(",") if extra.strip()}))


def _beside(file: Path | str, place: str) -> Path | str:
    return locate(place, file.parent) if isinstance(file, Path) else urljoin(file, place)


def _find_links(place: str, file: Path | str, folder: Path) -> Path | str:
    beside = _beside(file, place)
    return beside if isinstance(beside, Path) and beside.exists() else locate(place, folder)


def _load(file: Path | str, variables: Mapping[str, str]) -> str:
    try:
        return decode(file.read_bytes() if isinstance(file, Path) else _download(file))
    except (OSError, ValueError) as error:
        refused = isinstance(file, Path) or isinstance(error, ValueError) or 400 <= getattr(error, "code", 0) < 500
        message = f"cannot read the requirements file {file}: {getattr(error, 'strerror', None) or error}"
        raise (InvalidInput if refused else Unavailable)(without_credentials(message, variables)) from None


def _download(url: str) -> bytes:
    # Rarely needed, and as slow to import as all the rest.
    from urllib import request

    address, parts = without_users(url), urlsplit(url)
    passwords = request.HTTPPasswordMgrWithPriorAuth()
    if parts.username:
        passwords.add_password(None, address, unquote(parts.username), unquote(parts.password or ""), True)
    with request.build_opener(request.HTTPBasicAuthHandler(passwords)).open(address, timeout=30) as reply:
        return bytes(reply.read())
