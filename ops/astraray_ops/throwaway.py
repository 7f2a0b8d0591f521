"""`astraray run`: a fleet that lasts for one command, and cannot outlive it."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from astraray import aio, deploying, folders, secrets
from astraray.credentials import LOCAL, saved_fleet
from astraray.errors import Unavailable
from astraray.manifest import HEAD, Manifest, Resources, parse_manifest, read_manifest
from astraray.progress import Progress, Step
from astraray.runtimes import this_platform
from astraray_agent.processes import ProcessTree, describe_exit, log_tail, sweep
from astraray_control.scheduling.capacity import check_fit
from astraray_control.scheduling.placement import roles_of
from astraray_ops.daemon import ready_file
from astraray_ops.local_layout import Layout, Part, free_ports

MAX_NODES = 8


def nodes_for(manifest: Manifest, size: Resources) -> int:
    """Enough for the app's clusters, and two if it has more than one."""
    clusters = min(max(manifest.scale.bounds[0], 1), MAX_NODES)
    shapes = list(manifest.variants().values())
    shape = next(
        (it for it in shapes if all(size.covers(it.shape(role).needs) for role in (HEAD, *it.workers))), manifest
    )
    members = [shape.shape(role).needs for role in roles_of({name: it.count for name, it in shape.workers.items()})]
    free: list[Resources] = []
    for share in sorted(members * clusters, key=lambda share: (-share.gpus, -share.cpus)):
        at = next((at for at, room in enumerate(free) if room.covers(share)), len(free))
        free[at : at + 1] = [(free[at] if at < len(free) else size) - share]
        if len(free) == MAX_NODES:
            break
    return max(len(free), min(clusters, 2))


@contextlib.asynccontextmanager
async def running_app(folder: Path, nodes: int | None, size: Resources, progress: Progress) -> AsyncIterator[aio.App]:
    manifest = parse_manifest(read_manifest(folder))
    values = secrets.from_environment(manifest.secrets)
    layout = Layout(free_ports(), nodes or (1 if size.gpus else nodes_for(manifest, size)), size)
    check_fit(layout.nodes, size, this_platform(), manifest)
    async with contextlib.AsyncExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="astraray-run-")))
        # The host reports a failed import just as well, and nothing here could be harmed by it.
        preparing = asyncio.ensure_future(asyncio.to_thread(deploying.prepare, folder, False, progress))
        stack.callback(preparing.cancel)
        await _start(stack, layout, home, progress)
        bundle = await preparing
        fleet = await stack.enter_async_context(aio.Fleet(saved_fleet(home, LOCAL)))
        fleet._saved_routes = home
        for name, value in values.items():
            await fleet.set_secret(name, value, app=manifest.name)
        yield await fleet._launch(bundle, True, aio.WAIT, progress)


async def _start(stack: contextlib.AsyncExitStack, layout: Layout, home: Path, progress: Progress) -> None:
    keys = layout.write_credentials(home)
    # The server needs no second copy of what is in the cache.
    (folders.cache() / "shards").mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / LOCAL / "server" / "shards").symlink_to(folders.cache() / "shards")
    inherited = {**os.environ, "ASTRARAY_CACHE": str(folders.cache())}
    exits: dict[Part, asyncio.Task[int]] = {}
    for part in layout.parts(home):
        if part.role != "gateway":
            part.folder.mkdir(exist_ok=True)
            command, env = layout.command(part, keys, progress), layout.environment(part, inherited)
            tree = await ProcessTree.start(command, env=env, cwd=part.folder, log=part.log, ledger=home / "ledger")
            stack.callback(sweep, part.folder / "ledger")
            stack.push_async_callback(tree.stop)
            exits[part] = asyncio.create_task(tree.wait())
    while not all(part.role == "etcd" or ready_file(part.folder).exists() for part in exits):
        for part, exit in exits.items():
            if exit.done():
                raise Unavailable(f"{part.name} {describe_exit(exit.result())}:\n{log_tail(part.log)}")
        await asyncio.sleep(0.02)
    progress(Step("fleet", f"a throw-away fleet is up: etcd, a server and {layout.nodes} node(s)"))
