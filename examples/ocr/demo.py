"""Reads pages on a local fleet, and kills a node in the middle. `make demo` runs this."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import astraray

APP = Path(__file__).parent
PAGES = sorted(APP.glob("pages/*.png")) * 3


def command(*words: str) -> bytes:
    return subprocess.run([sys.executable, "-m", "astraray_ops", *words], check=True, stdout=subprocess.PIPE).stdout


def kill(agent: int) -> None:
    """As a power cut would: the agent, Ray and the app go at once, and none of them says goodbye."""
    processes = [psutil.Process(agent), *psutil.Process(agent).children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in filter(psutil.Process.is_running, processes):
            act(process)


def read_pages(ocr: astraray.App, agents: dict[str, int]) -> bool:
    def read(page: Path) -> bool:
        reply = ocr.request(page.read_bytes())
        right = reply.value.split() == page.with_suffix(".txt").read_text().split()
        again = f", on attempt {reply.attempts}" * (reply.attempts > 1)
        print(f"{page.name:<12} {'read' if right else 'MISREAD'} by {reply.cluster}{again}: {reply.value[:30]!r}...")
        return right

    with ThreadPoolExecutor(4) as pool:
        reading = [pool.submit(read, page) for page in PAGES]
        reading[2].result()
        while not (busy := [cluster for cluster in ocr.status().clusters if cluster.running]):
            time.sleep(0.05)
        node = busy[0].members[0].node
        kill(agents[node])
        print(f"\n*** killed {node}, where {busy[0].id} was reading ***\n")
        right = sum(page.result() for page in reading)
    print(f"\n{right} of {len(PAGES)} pages were read, and 1 node was lost")
    return right == len(PAGES)


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="astraray-demo-") as home:
        os.environ |= {"ASTRARAY_HOME": home, "ASTRARAY_FLEET": "local"}
        try:
            parts = json.loads(command("up", "--nodes=3", "--cpus=1", "--memory=2GiB", "--json"))["processes"]
            command("deploy", str(APP))
            with astraray.connect() as fleet:
                return 0 if read_pages(fleet.app("ocr"), {part["name"]: part["pid"] for part in parts}) else 1
        finally:
            command("down")


if __name__ == "__main__":
    sys.exit(main())
