"""An agent's share of its machine, and how its apps give way."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from astraray.manifest import Resources
from astraray_agent import hardware
from astraray_agent.processes import ProcessTree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all these controls")


def standing(pid):
    process = psutil.Process(pid)
    oom = int(Path(f"/proc/{pid}/oom_score_adj").read_text())
    return process.nice(), tuple(process.ionice()), oom, tuple(process.cpu_affinity())


@pytest.mark.parametrize("low", [True, False])
async def test_a_command_is_held_back_and_its_keeper_is_not(tmp_path, low):
    ours = standing(os.getpid())
    allowance = hardware.Allowance(low, ours[3][-1:] if low else ())
    places = {"cwd": tmp_path, "log": tmp_path / "log", "ledger": tmp_path / "ledger"}
    tree = await ProcessTree.start(["sleep", "600"], env=allowance.variables, **places)
    try:
        held = min(ours[0] + 10, 19), (psutil.IOPRIO_CLASS_BE, 7), 1000, allowance.cores
        assert standing(tree.pid) == (held if low else ours)
        assert standing(psutil.Process(tree.pid).ppid()) == ours
        if (group := Path(f"/proc/{tree.pid}/autogroup")).exists():
            assert group.read_text().endswith(f"nice {10 * low}\n")
    finally:
        await tree.stop()


def test_a_share_takes_whole_cores_from_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(10)))
    for cpu in range(10):
        (topology := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text("0\n")
        (topology / "core_id").write_text(f"{cpu % 5}\n")
    cores = {share: hardware.cores_for(share, tmp_path) for share in (0.01, 0.3, 0.4, 1)}
    assert cores == {0.01: (9,), 0.3: (4, 8, 9), 0.4: (3, 4, 8, 9), 1: ()}
    assert hardware.share_of(Resources(10, 8 * 2**30), 0.25) == Resources(2.5, 2 * 2**30)


@pytest.mark.parametrize("share", ["50", "0%", "half", "101%"])
def test_a_share_that_is_none_is_refused(home, share):
    assert "not from 1% to 100%" in home.cli("agent", "--share", share, status=2).stderr
