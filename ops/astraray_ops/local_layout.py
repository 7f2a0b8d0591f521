"""What a fleet on one machine consists of: its ports, folders and command lines."""

import contextlib
import random
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from astraray.credentials import LOCAL, Credentials, saved_fleet
from astraray.errors import InvalidInput, Unavailable
from astraray.manifest import Resources
from astraray.progress import Progress
from astraray_control.keys import Keys
from astraray_control.store import own_etcd

HOST = "127.0.0.1"
_PORTS = 7
_PORT_RANGE = (20_000, 32_000)  # below the ports that outgoing connections take


@dataclass(frozen=True)
class Part:
    role: str
    name: str
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "log"


class Layout(msgspec.Struct, frozen=True):
    port: int
    """The first of the server's three. Then come etcd's two, and the gateway's two."""
    nodes: int
    size: Resources
    """Of each node."""

    @property
    def http(self) -> str:
        return f"http://{HOST}:{self.port + 5}"

    def parts(self, home: Path) -> list[Part]:
        names = [(role, role) for role in ("etcd", "server", "gateway")]
        names += [("agent", f"node-{number + 1}") for number in range(self.nodes)]
        return [Part(role, name, home / LOCAL / name) for role, name in names]

    def write_credentials(self, home: Path) -> Keys:
        """Doing this ahead of the server lets all the parts start at once."""
        state = home / LOCAL / "server"
        keys = Keys(state / "keys")
        for role, token in keys.tokens.items():
            path = saved_fleet(home, LOCAL) if role == "admin" else state / f"{role}.json"
            ours = Credentials([f"{HOST}:{self.port}"], keys.fleet.pem.decode(), token)
            with contextlib.suppress(InvalidInput):
                if role == "admin" and (saved := Credentials.load(path)).ca == ours.ca:  # `login` may have changed it
                    ours = msgspec.structs.replace(ours, token=saved.token)
            ours.save(path)
        return keys

    def command(self, part: Part, keys: Keys, progress: Progress) -> list[str]:
        if part.role == "etcd":
            return own_etcd.command(part.folder, keys.etcd, self.port + 3, self.port + 4, progress)
        server = part.folder.with_name("server")
        flags: dict[str, dict[str, object]] = {
            "server": {"name": "server", "port": self.port, "etcd": own_etcd.endpoint(self.port + 3)},
            "gateway": {"credentials": server / "gateway.json", "port": self.port + 5},
            "agent": {"credentials": server / "node.json", "name": part.name, "address": HOST}
            | {"cpus": self.size.cpus, "memory": f"{self.size.memory}B", "gpus": int(self.size.gpus)},
        }
        if part.role != "gateway":
            flags[part.role]["metrics"] = f"{HOST}:0"
        if part.role == "agent":  # whoever starts a local fleet is waiting for its answers
            flags["agent"]["priority"] = "normal"
        words = [f"--{name}={value}" for name, value in {"state": part.folder, **flags[part.role]}.items()]
        return [sys.executable, "-P", "-m", "astraray_ops", part.role, *words]

    def environment(self, part: Part, inherited: dict[str, str]) -> dict[str, str]:
        """Nodes share the machine's CPUs and memory, but each has GPUs of its own."""
        if part.role == "etcd":
            return {}
        if part.role != "agent" or not self.size.gpus:
            return inherited
        count, number = int(self.size.gpus), int(part.name.removeprefix("node-"))
        visible = inherited.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count * self.nodes)))
        own = visible.split(",")[count * (number - 1) : count * number]
        return inherited | {"CUDA_VISIBLE_DEVICES": ",".join(own) or "none"}


def are_free(first: int) -> bool:
    try:
        for port in range(first, first + _PORTS):
            socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def free_ports() -> int:
    for first in random.sample(range(*_PORT_RANGE, 10), 100):
        if are_free(first):
            return first
    raise Unavailable(f"cannot find {_PORTS} free ports on {HOST}")
