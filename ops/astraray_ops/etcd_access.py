"""How a server reaches etcd. It is noted in the server's state folder, for `astraray admin etcdctl`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from astraray import folders
from astraray.certificates import Authority
from astraray.errors import InvalidInput, Unavailable
from astraray.progress import Progress
from astraray.runtimes.conda import fetch_program
from astraray.tls import Identity
from astraray_agent.processes import ProcessTree, describe_exit, log_tail, sweep

_NOTE = "etcd.json"


def client_identity(
    state: Path, endpoints: Sequence[str], files: Sequence[Path | None], authority: Authority
) -> Identity | None:
    """Use the operator's files, or else for HTTPS a certificate from the fleet's own etcd CA."""
    given = [file.absolute() for file in files if file]
    if given and len(given) < len(files):
        raise InvalidInput("give all of --etcd-ca, --etcd-cert and --etcd-key, or none")
    identity = Identity(*given) if given else None
    if not given and any(endpoint.startswith("https://") for endpoint in endpoints):
        identity = authority.issue(Identity.at(state / "etcd-tls"), ["astraray-server"])
    note = {"ENDPOINTS": ",".join(endpoints)}
    if identity:
        note |= {"CACERT": str(identity.ca), "CERT": str(identity.certificate), "KEY": str(identity.key)}
    folders.write_private(state / _NOTE, msgspec.json.encode(note))
    return identity


def exec_etcdctl(states: Sequence[Path], arguments: Sequence[str], progress: Progress) -> NoReturn:
    notes = [state / _NOTE for state in states if (state / _NOTE).exists()]
    if not notes:
        raise InvalidInput(
            f"no server has run in {' or '.join(map(str, states))}; start a fleet with `astraray up`, "
            "or run this on a server's machine with its --state"
        )
    settings = {f"ETCDCTL_{name}": value for name, value in msgspec.json.decode(notes[0].read_bytes()).items()}
    program = fetch_program("etcd", "etcdctl", folders.cache(), progress)
    os.execve(program, [str(program), *arguments], {**os.environ, **settings})


@contextlib.asynccontextmanager
async def child_etcd(command: Sequence[str], folder: Path) -> AsyncIterator[None]:
    """Run an etcd that cannot outlive this process. If it ends, so does the body."""
    log = folder / "log"

    async def watch() -> None:
        status = await tree.wait()
        raise Unavailable(f"etcd {describe_exit(status)}:\n{log_tail(log)}")

    await asyncio.to_thread(sweep, folder / "ledger")
    tree = await ProcessTree.start(command, env={}, cwd=folder, log=log, ledger=folder / "ledger")
    try:
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(watch())
            yield
            watching.cancel()
    finally:
        await tree.stop(grace=3)
