"""From a folder to a version that serves."""

import asyncio
import tempfile
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from astraray import folders, tls
from astraray.artifacts.packing import pack_folder, unpack_folder
from astraray.artifacts.shards import ShardStore
from astraray.artifacts.transfer import Sources
from astraray.control import Control
from astraray.errors import DeadlineExceeded, DeployFailed, Unavailable
from astraray.manifest import FILE, Manifest, parse_manifest, read_manifest
from astraray.progress import Progress, Step
from astraray.runtimes import Runtime, this_platform
from astraray.runtimes.build import build_runtime
from astraray.runtimes.preflight import check_entrypoint
from astraray.runtimes.unpack import unpack_runtime
from astraray.sizes import format_size
from astraray.views import AppStatus, view
from astraray_proto import api_pb2 as pb

_CHECK_TIMEOUT = 30


@dataclass(frozen=True)
class Bundle:
    """An app, packed and checked, in this machine's cache."""

    text: str
    manifest: Manifest
    code: str
    runtime: Runtime


def _shards() -> ShardStore:
    return ShardStore(folders.cache() / "shards")


def prepare(folder: Path, check: bool, progress: Progress) -> Bundle:
    """Do all that needs no fleet. This blocks."""
    text = read_manifest(folder)
    manifest, store, cache = parse_manifest(text), _shards(), folders.cache()
    # The manifest travels by itself. Inside the code, a change of its scale would make a new version.
    manifests = [path for path in folder.iterdir() if path.name.lower() == FILE]
    code = pack_folder(folder, store, skip=[*manifests, folders.home(), cache])
    progress(Step("code", f"packed {code.files} file{'s' * (code.files != 1)}, {format_size(code.size)}"))
    runtime = build_runtime(folder, manifest.python_version, store, cache, progress)
    made = "built" if runtime.built else "cached"
    progress(Step("runtime", f"Python {runtime.python}, Ray {runtime.ray}, {format_size(runtime.size)} ({made})"))
    if check:
        progress(Step("check", f"importing {manifest.entrypoint}"))
        python = unpack_runtime(runtime.artifact, store, cache) / "bin" / "python"
        names = {"APP": manifest.name, "VERSION": "0", "CLUSTER": "check", "NODE": "check"}
        env = manifest.env | {f"ASTRARAY_{name}": value for name, value in names.items()}
        with tempfile.TemporaryDirectory(prefix="astraray-check-") as copy:
            unpack_folder(code.artifact, store, Path(copy))
            timeout = min(manifest.startup_timeout, _CHECK_TIMEOUT)
            check_entrypoint(python, Path(copy), manifest.entrypoint, manifest.warmup, env, timeout)
        progress(Step("check", f"{manifest.entrypoint} imports"))
    return Bundle(text, manifest, code.artifact, runtime)


async def check_manifest(control: Control, folder: Path) -> None:
    """Hear the fleet's objections before spending minutes on a runtime."""
    text = read_manifest(folder)
    parse_manifest(text)
    await control.ask("CheckManifest", pb.CheckManifestRequest(manifest=text, platform=this_platform()))


async def submit(control: Control, bundle: Bundle, progress: Progress) -> tuple[int, dict[str, int]]:
    """Store the version. Return its number, and the bytes sent of its code and its runtime."""
    runtime = bundle.runtime
    request = pb.DeployRequest(
        command_id=uuid.uuid4().hex,
        manifest=bundle.text,
        code=bundle.code,
        runtimes={
            "": pb.Runtime(artifact=runtime.artifact, python=runtime.python, ray=runtime.ray, platform=runtime.platform)
        },
    )
    sent: Counter[str] = Counter()
    for tries_left in reversed(range(3)):
        try:
            await _upload(control, {"code": bundle.code, "runtime": runtime.artifact}, sent, progress)
            accepted = await control.ask("Deploy", request, patient=True, timeout=3600)
            break
        except Unavailable:  # the server that took the upload may have died with it
            if not tries_left:
                raise
    return accepted.version, dict(sent)


async def _upload(control: Control, artifacts: dict[str, str], sent: Counter[str], progress: Progress) -> None:
    server = (await control.ask("Describe", pb.DescribeRequest(), patient=True)).servers[0]
    sources = Sources(_shards(), tls.client_context(control.credentials.ca), control.credentials.token)
    for what, artifact in artifacts.items():

        def count(done: int, total: int, what: str = what) -> None:
            progress(Step("upload", f"sending the {what}", done, total))

        try:
            sent[what] += await sources.send(artifact, server.shards, count)
        except ConnectionError as error:
            raise Unavailable(f"cannot send the {what} to {server.shards}: {error}") from None
    amounts = [f"{format_size(size)} of {what}" if size else f"no {what}" for what, size in sent.items()]
    progress(Step("upload", "sent " + " and ".join(amounts)))


async def settle(control: Control, app: str, version: int, timeout: float, progress: Progress) -> AppStatus:
    """Wait until a version serves in place of all others, or raise why it will not."""
    loop = asyncio.get_running_loop()
    start = loop.time()
    while True:
        status = view(await control.ask("GetApp", pb.GetAppRequest(app=app), patient=True), AppStatus)
        if status.version != version or status.state == "deleting":
            raise DeployFailed(_why_replaced(status, version))
        if status.state == "crashing" and status.waiting:
            raise DeployFailed(f"version {version} of {app} keeps crashing:\n{status.failure}")
        progress(_step(status))
        if status.settled:
            return status
        if loop.time() - start > timeout:
            raise DeadlineExceeded(
                f"{app} is not ready after {timeout:g} s, and goes on trying: {_step(status).message}"
            )
        await asyncio.sleep(min(0.03 + (loop.time() - start) / 100, 0.5))


def _why_replaced(status: AppStatus, version: int) -> str:
    if status.failed_version == version:
        fallback = f", so version {status.version} stays" if status.version else ""
        return f"version {version} of {status.name} never became ready{fallback}:\n{status.failure}"
    if status.state == "deleting":
        return f"{status.name} was deleted meanwhile"
    return f"version {status.version} of {status.name} took the place of version {version} meanwhile"


def _step(status: AppStatus) -> Step:
    ours = [cluster for cluster in status.clusters if cluster.version == status.version and cluster.state != "draining"]
    ready = status.ready if status.settled else sum(cluster.state == "ready" for cluster in ours)
    doing = [member.detail for cluster in ours for member in cluster.members if member.state == "starting"]
    news = f"waiting: {status.waiting}" if status.waiting else next(filter(None, doing), "")
    message = f"version {status.version}: {ready} of {status.wanted} clusters ready" + (f"; {news}" if news else "")
    return Step("start", message)
