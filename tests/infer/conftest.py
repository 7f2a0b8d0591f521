import os
import sys
import textwrap

import pytest

from tests.infer.samples import Samples


def require(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    return Samples(tmp_path_factory.mktemp("models"))


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """An empty cache, and no fleet."""
    monkeypatch.setenv("ASTRARAY_CACHE", str(tmp_path / "cache"))
    for name in ("ASTRARAY_CPUS", "ASTRARAY_GPUS", "ASTRARAY_ENGINES"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache" / "infer"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install another vendor's package, `acme`, as pip would. Child processes see it too."""
    site = tmp_path / "site"

    def install(group, entries, code="", version="1.0"):
        for old in site.glob("acme-*"):
            old.rename(site / f"acme-{version}.dist-info")
        record = site / f"acme-{version}.dist-info"
        record.mkdir(parents=True, exist_ok=True)
        (record / "METADATA").write_text(f"Name: acme\nVersion: {version}\n")
        lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
        (record / "entry_points.txt").write_text("\n".join(lines))
        (site / "acme.py").write_text(textwrap.dedent(code))
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    yield install
    sys.modules.pop("acme", None)
