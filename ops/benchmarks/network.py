"""Network namespaces: one that cuts a benchmark off from the outside, and one for each machine inside it."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HUB = "10.204.0.1"
"""The benchmark's own address among its machines."""

_OUTER = "ASTRARAY_BENCH_OUTER_NAMESPACE"
_BRIDGE = "hub"


def sealed() -> bool:
    return _OUTER in os.environ and os.environ[_OUTER] != _namespace()


def seal() -> bool:
    """Start this program again in a namespace that has only loopback. Return False if the system allows none.

    Whatever has to be downloaded must be there by then.
    """
    if sealed():
        _ip("link set lo up")
        return True
    if all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
            os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], {**os.environ, _OUTER: _namespace()})
    return False


@dataclass(frozen=True)
class Machine:
    name: str
    address: str
    enter: tuple[str, ...] = ()
    """The words that make a command run on this machine."""

    def cut(self) -> None:
        """Drop all its packets. Its link stays up, so neither side is told."""
        _ip(f"link set {self.name} nomaster")

    def mend(self) -> None:
        _ip(f"link set {self.name} master {_BRIDGE}")


class Bridge:
    """Its machines last as long as it does."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._numbers = itertools.count(1)

    def add(self) -> Machine:
        return _add(self._stack, next(self._numbers))


@contextlib.contextmanager
def bridge() -> Iterator[Bridge]:
    """Make a bridge for machines, which leads nowhere else."""
    if not sealed():
        raise SystemExit("this benchmark needs Linux's network namespaces: install iproute2 and run it as root")
    with contextlib.ExitStack() as stack:
        # Left to itself, a bridge borrows a port's hardware address, and so changes it when that port is cut.
        _ip(f"link add {_BRIDGE} address 02:00:00:00:00:01 type bridge", f"addr add {HUB}/24 dev {_BRIDGE}")
        stack.callback(_ip, f"link delete {_BRIDGE}")
        _ip(f"link set {_BRIDGE} up")
        yield Bridge(stack)


@contextlib.contextmanager
def machines(count: int) -> Iterator[list[Machine]]:
    with bridge() as made:
        yield [made.add() for _ in range(count)]


def _add(stack: contextlib.ExitStack, number: int) -> Machine:
    # The namespace has no name, and lasts for as long as this process has its input open.
    holder = stack.enter_context(
        subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
    )
    assert holder.stdout
    holder.stdout.readline()
    address = f"{HUB.rpartition('.')[0]}.{10 + number}"
    machine = Machine(f"node-{number}", address, ("nsenter", f"--net=/proc/{holder.pid}/ns/net"))
    _ip(f"link add {machine.name} type veth peer name eth0 netns {holder.pid}")
    stack.callback(_ip, f"link delete {machine.name}")
    _ip(f"link set {machine.name} master {_BRIDGE} up")
    _ip("link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up", enter=machine.enter)
    return machine


def _ip(*commands: str, enter: tuple[str, ...] = ()) -> None:
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _namespace() -> str:
    return str(Path("/proc/self/ns/net").readlink())
