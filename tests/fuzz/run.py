"""`make fuzz ARGS="SECONDS [TARGET...]"`: coverage-guided fuzzing with Atheris.

An input that breaks a target is saved in build/fuzz. Mend the fault, and add the input to test_findings.py.
"""

import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["astraray", "astraray_agent", "astraray_ops", "tarfile"]):
    sys.modules.pop("tarfile", None)
    from tests.fuzz.targets import TARGETS

FOLDER = Path(__file__).parents[2] / "build/fuzz"


def fuzz(seconds, name):
    check, samples = TARGETS[name]
    (corpus := FOLDER / name).mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        (corpus / f"sample-{number}").write_bytes(sample)
    flags = f"-max_total_time={seconds}", "-max_len=8192", "-timeout=10", f"-artifact_prefix={corpus}-", "-verbosity=0"
    atheris.Setup([name, str(corpus), *flags, "-print_final_stats=1"], check)
    atheris.Fuzz()


if __name__ == "__main__":
    seconds, *names = sys.argv[1:] or ["180"]
    if len(names) == 1:
        fuzz(seconds, *names)
    runs = [subprocess.run([sys.executable, "-m", "tests.fuzz.run", seconds, name]) for name in names or TARGETS]
    sys.exit(any(run.returncode for run in runs))
