"""What earlier releases offered still stands, and what they stored still opens."""

import json
import re
import shutil
import tomllib

import pytest

from astraray_control.store.state import FORMAT
from tests.fleet.homes import REPOSITORY, until
from tests.fleet.probes import HELPERS, Traffic, serving, write_app
from tests.upgrades.record import RELEASED, SECRET, holdings
from tests.upgrades.surface import broken, facts


def test_no_proto_frame_command_function_or_manifest_key_has_changed_in_a_breaking_way():
    released = set((RELEASED / "surface.txt").read_text().splitlines())
    assert {fact.split()[0] for fact in released} == {
        "rpc",
        "message",
        "enum",
        "frame",
        "command",
        "python",
        "manifest",
    }
    assert broken(released, facts()) == []


def test_removals_and_new_demands_are_breaks_and_additions_are_not():
    released = {"message A: 1 name 9", "frame B: exists", "frame B: has x", "frame B: needs x"}
    assert broken(released, released - {"frame B: needs x"} | {"frame B: has y", "frame C: needs y"}) == []
    changed = released - {"message A: 1 name 9"} | {"message A: 2 name 9", "frame B: needs y"}
    assert broken(released, changed) == ["frame B: needs y", "message A: 1 name 9"]


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_stored_fleet_opens_whole(local, format, tmp_path):
    local.cli("admin", "restore", RELEASED / f"format-{format}.backup")
    found = holdings(local.up("--nodes", 0))
    for kind, records in json.loads((RELEASED / f"format-{format}.json").read_text()).items():
        assert records and all(any(record.items() <= it.items() for it in found[kind]) for record in records), kind

    local.sdk.app("stored").delete(wait=False)
    for node in local.sdk.nodes():
        local.cli("admin", "certificate", "revoke", node.name)
    until(lambda: not local.sdk.apps())
    local.up("--nodes", 1)
    code = "import os\ndef main(_):\n    return os.environ['KEY']\n"
    assert local.sdk.deploy(write_app(tmp_path / "stored", code, secrets=["KEY"])).call() == SECRET


@pytest.fixture
def next_release(tmp_path):
    """This code, but each frame has a field that we don't know, and so has each gRPC message of a node or a server."""
    packages = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for package in packages["packages"]:
        shutil.copytree(REPOSITORY / package, tmp_path / "next" / package.partition("/")[2])
    with (tmp_path / "next/astraray/links.py").open("a") as file:
        file.write(
            "_encode = lambda it: msgspec.msgpack.encode(msgspec.to_builtins(it, builtin_types=[bytes]) | {'z': 1})"
        )
    stubs = tmp_path / "next/astraray_proto/internal_pb2_grpc.py"
    later = "lambda it: it.SerializeToString() + bytes([0xF8, 0x07, 1])"  # field 127
    stubs.write_text(re.sub(r"[\w.]+\.SerializeToString", later, stubs.read_text()))
    return {"PYTHONPATH": str(tmp_path / "next")}


def test_agents_and_servers_one_release_apart_work_together(etcd_endpoints, daemons, probe, next_release):
    old = daemons.server("old", etcd_endpoints).ready()
    daemons.join(daemons.server("new", etcd_endpoints, env=next_release))
    daemons.agent("behind", "--cpus", 1).ready()
    daemons.agent("ahead", "--cpus", 1, env=next_release).ready()
    app = probe.deploy(daemons, workers=HELPERS)
    assert {member.node for member in serving(app, 1)[0].members} == {"behind", "ahead"}
    with Traffic(app.call, worker=None):
        old.kill()
    assert app.scale(0).ready == 0 and app.scale(1).ready == 1
