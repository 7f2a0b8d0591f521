"""Fixtures for real fleets. Import those that you need into another conftest.py.

Each fleet's events must replay to its state when its test ends.
"""

import os

import pytest

from benchmarks.workspace import is_running
from tests.etcd import etcd_endpoints, small_etcd, three_etcds
from tests.fleet.homes import Daemons, Home, Local, until
from tests.fleet.probes import Probe

__all__ = ["etcd_endpoints", "small_etcd", "three_etcds"]
ROOMY = ("--cpus", 8, "--memory", "16GiB")


def require(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")


def verify(fleet):
    found = fleet.sdk.verify()
    assert found.events and not found.problems


@pytest.fixture
def home(tmp_path):
    """An empty home, with no fleet."""
    with Home(tmp_path / "home") as home:
        yield home


@pytest.fixture
def local(tmp_path):
    """A local fleet for this test alone. It starts with `local.up(FLAGS)`."""
    with Local(tmp_path / "home") as fleet:
        yield fleet
        verify(fleet)


@pytest.fixture
def daemons(tmp_path):
    """A fleet by hand: `daemons.join(daemons.server())`, then `daemons.agent(NAME).ready()`.

    Ask for an etcd fixture before this one, so that it ends later.
    """
    with Daemons(tmp_path / "home") as fleet:
        yield fleet
        verify(fleet)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A local fleet of three roomy nodes, for all the tests of a file."""
    with Local(tmp_path_factory.mktemp("shared")) as fleet:
        yield fleet.up("--nodes", 3, *ROOMY)
        verify(fleet)


@pytest.fixture
def fleet(shared):
    """The shared fleet. After the test, it gets back its nodes and loses the apps that the test added."""
    before = {app.name for app in shared.sdk.apps()}
    yield shared
    added = [shared.sdk.app(app.name) for app in shared.sdk.apps() if app.name not in before]
    for app in added:
        app.delete(wait=False)
    for node in shared.sdk.nodes(state="draining"):
        shared.sdk.drain(node.name, undo=True)
    if not all(map(is_running, shared.parts)):
        shared.up()
    until(lambda: {app.name for app in shared.sdk.apps()} <= before)
    until(lambda: {node.state for node in shared.sdk.nodes()} == {"ready"})
    verify(shared)


@pytest.fixture
def probe(tmp_path):
    return Probe(tmp_path)
