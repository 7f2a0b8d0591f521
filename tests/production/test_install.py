import os
import shutil
import subprocess
import sys

from astraray import deploying
from astraray.progress import silent
from tests.fleet.conftest import require
from tests.fleet.homes import REPOSITORY
from tests.production.hosts import ISOLATED


def test_the_runbook_leads_from_one_server_to_three_while_an_app_keeps_running(tmp_path):
    require(os.geteuid() == 0 and shutil.which("systemd-sysusers") and shutil.which("ip"), "root, systemd and iproute2")
    deploying.prepare(REPOSITORY / "examples/hello", False, silent)  # the namespaces reach no package index
    command = [*ISOLATED, sys.executable, "-m", "tests.production.follow_install", tmp_path]
    done = subprocess.run(command, cwd=REPOSITORY, env=os.environ | {"PYTHONPATH": "ops"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
