"""Which Python and which Ray a runtime gets."""

import re
from collections.abc import Iterable

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from astraray.errors import InvalidInput
from astraray.runtimes import DEFAULT_RAY, FIRST_UNSUPPORTED_RAY, OLDEST_PYTHON, OLDEST_RAY, SUPPORTED_RAY
from astraray.runtimes.requirements import Requirement


def python_spec(python: str) -> str:
    """Conda's name for a version such as "3.12" or "3.12.4"."""
    match = re.fullmatch(r"([0-9]+)\.([0-9]+)(\.[0-9]+)?", python)
    if not match:
        raise InvalidInput(f'python = "{python}" is not a version such as "3.12" or "3.12.4"')
    if (int(match[1]), int(match[2])) < OLDEST_PYTHON:
        raise InvalidInput(f"Python {python} is too old: apps need {OLDEST_PYTHON[0]}.{OLDEST_PYTHON[1]} or later")
    return f"python {python}.*"


def applies(requirement: Requirement, python: str, platform: str) -> bool:
    """Whether a requirement may hold in this runtime. What turns on an unknown patch release is left to uv."""
    if not requirement.marker:
        return True
    if python.count(".") == 1 and re.search("python_full_version|implementation_version", requirement.marker):
        return any(applies(requirement, f"{python}.{patch}", platform) for patch in range(40))
    minor = ".".join(python.split(".")[:2])
    facts = {"python_version": minor, "python_full_version": python, "implementation_version": python}
    try:
        return Marker(requirement.marker).evaluate(facts | _platform_facts(platform))
    except (ValueError, KeyError) as error:
        raise InvalidInput(f"the marker {requirement.marker!r} in the requirements is not valid: {error}") from None


def _platform_facts(platform: str) -> dict[str, str]:
    system, _, machine = platform.partition("-")
    name, machine = {"osx": "darwin"}.get(system, system), {"64": "x86_64"}.get(machine, machine)
    return {"sys_platform": name, "platform_system": name.title(), "platform_machine": machine}


def ray_requirement(requirements: Iterable[Requirement]) -> Requirement:
    """The Ray to install beside the user's requirements. Refuses a pin that no supported version meets."""
    pins = [each for each in requirements if each.name == "ray" and (each.specifier or each.url or each.path)]
    for pin in pins:
        if not _supported(SpecifierSet(pin.specifier)):
            raise InvalidInput(
                f"the requirements ask for ray{pin.specifier}, but AstraRay works with ray{SUPPORTED_RAY}. "
                f"Change the pin, or remove it to get {DEFAULT_RAY}"
            )
    # A ceiling, not a pin: it gives the default, unless one of the user's packages needs an older Ray.
    return Requirement("ray", specifier=SUPPORTED_RAY if pins else f">={OLDEST_RAY},<={DEFAULT_RAY}")


def _supported(wanted: SpecifierSet) -> bool:
    oldest, beyond = Version(OLDEST_RAY), Version(FIRST_UNSUPPORTED_RAY)
    releases = [f"{oldest.major}.{minor}.{patch}" for minor in range(oldest.minor, beyond.minor) for patch in range(9)]
    # A company's own build, such as 2.55.0+acme, is no release.
    named = [clause.version for clause in wanted if clause.operator == "==" and "*" not in clause.version]
    return any((wanted & SUPPORTED_RAY).contains(version, prereleases=True) for version in releases + named)
