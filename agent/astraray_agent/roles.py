"""What heads and workers have in common: a claim's life, from fetching its artifacts to its last process."""

import asyncio
import json
import logging
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from astraray import folders
from astraray.context import MODELS_VARIABLE
from astraray.errors import AstraRayError, DeployFailed, Unavailable
from astraray.links import TICK
from astraray.manifest import HEAD, Manifest, Shape
from astraray.masking import SECRETS_VARIABLE, Mask
from astraray.models.layout import unpack_model, unpacked_model
from astraray.runtimes.activation import activation
from astraray_agent.gpus import Gpus
from astraray_agent.hardware import Allowance
from astraray_agent.logs.journal import Journal
from astraray_agent.ray_node import RayNode, RaySpec, run_ray
from astraray_agent.supplies import Supplies
from astraray_proto.internal_pb2 import Assignment, ClaimReport

log = logging.getLogger(__name__)


class Workshop:
    """A builder does one build at a time, while a few more wait."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.places = asyncio.Semaphore(8)


@dataclass(frozen=True)
class Site:
    """What the node lends to its claims."""

    node: str
    address: str
    state: Path
    supplies: Supplies
    gpus: Gpus
    builder: bool
    tls: ssl.SSLContext
    changed: Callable[[], None]
    """Have a report sent now."""
    workshop: Workshop = field(default_factory=Workshop, kw_only=True)
    ship: Callable[[Journal], None] = field(default=lambda _: None, kw_only=True)
    """Have a claim's new lines sent to a server."""
    allowance: Allowance = field(default_factory=Allowance, kw_only=True)


class Role:
    def __init__(self, assignment: Assignment, site: Site) -> None:
        self.assignment = assignment
        self.site = site
        self.manifest = msgspec.json.decode(assignment.manifest, type=Manifest)
        self._secrets = {name: assignment.secrets.get(name, "") for name in self.manifest.secrets}
        self.mask = Mask(self._secrets)
        self._journal = Journal(assignment.claim, self.mask, site.ship)
        self.folder = site.state / "claims" / assignment.claim
        self.stopping = asyncio.Event()
        self._report = ClaimReport(claim=assignment.claim)

    @property
    def ended(self) -> bool:
        return self._report.phase == ClaimReport.ENDED

    def report(self) -> ClaimReport:
        # `astraray.infer` leaves an empty file for each engine and device that it uses, in whichever process.
        self._report.engines[:] = sorted(note.name for note in self.folder.glob("engines/*"))[:8]
        self._report.restart_cause = self.mask(self._report.restart_cause)
        return self._report

    def stop(self) -> None:
        """Finish what is running, then end."""
        self.stopping.set()

    async def run(self) -> None:
        """Return when all its processes are gone. Cancelling it kills them."""
        failure, app_fault = "", False
        try:
            if not self.stopping.is_set():
                await self._live()
        except* DeployFailed as errors:
            failure, app_fault = str(first_error(errors)), True
        except* (AstraRayError, OSError) as errors:
            failure = str(first_error(errors))
        except* Exception as errors:  # one claim's trouble must not take the node's others with it
            log.exception("%s failed", self.assignment.claim)
            failure = f"the agent failed: {first_error(errors)!r}"
        finally:
            failure = "" if self.stopping.is_set() else self.mask(failure)
            log.info("%s has ended%s", self.assignment.claim, failure and f": {failure}")
            if failure:  # an app's own last words are in its output already
                self._journal.note(
                    f"{self.assignment.claim} failed: {failure.splitlines()[-1] if app_fault else failure}"
                )
            self._report.phase, self._report.app_fault = ClaimReport.ENDED, app_fault
            self.say(failure)

    async def _live(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            duties = [tasks.create_task(self.attend()), tasks.create_task(self._work())]
            await self.stopping.wait()
            if self._report.phase == ClaimReport.READY:
                await self.finish()
            for duty in duties:
                duty.cancel()

    async def _work(self) -> None:
        told, shape = self.assignment, self.manifest.shape(self.assignment.group)
        if missing := [name for name, value in self._secrets.items() if not value]:
            raise DeployFailed(
                f"the secret {missing[0]} was deleted, or the server cannot decrypt it; set it again with "
                f"`astraray secret set {missing[0]} --app {told.app}`"
            )
        prefix = await self.site.supplies.runtime(told.runtime, self.say)
        await self.site.supplies.code(told.code, self.folder / "code", self.say)
        models = {name: str(await self._model(name, artifact)) for name, artifact in sorted(told.models.items())}
        activated = await asyncio.to_thread(activation, prefix)
        head = await self.find_head()
        facts = {"APP": told.app, "VERSION": told.version, "CLUSTER": told.cluster, "NODE": self.site.node}
        facts |= {"CPUS": f"{shape.cpus:g}", "GPUS": f"{shape.gpus:g}", "ENGINES": self.folder / "engines"}
        facts |= {"CACHE": folders.cache()}
        ours = {f"ASTRARAY_{name}": str(value) for name, value in facts.items()}
        ours |= {MODELS_VARIABLE: json.dumps(models), SECRETS_VARIABLE: ",".join(self._secrets)}
        spec = RaySpec(
            prefix=prefix,
            code=self.folder / "code",
            folder=self.folder,
            ledger=self.site.state / "ledger",
            claim=told.claim,
            address=self.site.address,
            cpus=shape.cpus,
            memory=shape.needs.memory,
            gpu_ids=tuple(self.site.gpus.ids[number] for number in told.gpus),
            resources=shape.resources,
            secret=told.secret,
            alone=not self.manifest.workers,
            head=head,
            shapes=[_ray_resources(self.manifest.shape(group)) for group in (HEAD, *self.manifest.workers)],
            env=activated | self.manifest.env | self._secrets | ours | self.site.allowance.variables,
        )
        self.say("starting Ray")
        async with run_ray(spec, self._journal) as node, asyncio.TaskGroup() as tasks:
            tasks.create_task(self.serve(node))
            raise Unavailable(await node.ended())

    async def _model(self, name: str, artifact: str) -> Path:
        cache = folders.cache()

        def unpack() -> Path:
            return unpack_model(artifact, self.site.supplies.store, cache)

        return unpacked_model(artifact, cache) or await self.site.supplies.obtain(
            f"model {name}", artifact, unpack, self.say
        )

    def say(self, detail: str) -> None:
        if detail != self._report.detail or self.ended:
            self._report.detail = detail
            self.site.changed()

    def ready(self) -> None:
        if self._report.phase == ClaimReport.STARTING:
            log.info("%s is ready", self.assignment.claim)
        self._report.phase, self._report.detail = ClaimReport.READY, ""
        self.site.changed()

    async def attend(self) -> None:
        """Keep in touch with the rest of the cluster, from before Ray starts."""
        raise NotImplementedError

    async def find_head(self) -> str | None:
        """Return the Ray address to join, if any."""
        raise NotImplementedError

    async def serve(self, node: RayNode) -> None:
        raise NotImplementedError

    async def finish(self) -> None:
        """Return when no request needs this claim any more."""
        raise NotImplementedError


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(TICK / 10)


def first_error(errors: BaseException) -> BaseException:
    return first_error(errors.exceptions[0]) if isinstance(errors, BaseExceptionGroup) else errors


def _ray_resources(shape: Shape) -> dict[str, float]:
    return {**shape.resources, "CPU": shape.cpus, "GPU": shape.gpus, "memory": shape.needs.memory}
