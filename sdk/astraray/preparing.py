"""What a deploy does before the fleet changes: it packs an app's code, runtimes and models, and checks the app."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from astraray import folders
from astraray.artifacts.packing import pack_folder, unpack_folder
from astraray.artifacts.shards import ShardStore
from astraray.context import MODELS_VARIABLE
from astraray.errors import InvalidInput
from astraray.manifest import FILE, Manifest, parse_manifest, read_manifest
from astraray.masking import SECRETS_VARIABLE
from astraray.models import PackedModel
from astraray.models.addresses import Address
from astraray.models.fetching import open_source, pack_model
from astraray.models.layout import unpack_model, unpacked_model
from astraray.models.local import local_path, own_paths
from astraray.progress import Progress, Step
from astraray.runtimes import Runtime, this_platform
from astraray.runtimes.activation import activation
from astraray.runtimes.adoption import adopt_runtime
from astraray.runtimes.build import build_recipe, once
from astraray.runtimes.preflight import check_entrypoint
from astraray.runtimes.recipe import Recipe, cache_key, conda_specs, read_recipe
from astraray.runtimes.unpack import unpack_runtime
from astraray.sizes import format_size

_CHECK_TIMEOUT = 30


@dataclass(frozen=True)
class Bundle:
    """An app, packed and checked. All of it is in this machine's cache, except models that the fleet holds."""

    text: str
    manifest: Manifest
    code: str
    runtimes: Mapping[str, Runtime]
    """For each of the manifest's shapes."""
    models: Mapping[str, PackedModel]

    @property
    def runtime(self) -> Runtime:
        """That of the most wanted shape."""
        return next(iter(self.runtimes.values()))


class Destination:
    """The fleet that an app is prepared for. This one is new, and runs on this machine. The methods block."""

    def platform(self, shape: str, offered: str) -> str:
        """The platform that a shape's runtime must be for, which is `offered` if that will do."""
        return this_platform()

    def find_model(self, pin: str) -> PackedModel | None:
        return None

    def build(self, recipe: Recipe, store: ShardStore) -> Runtime:
        """Build for a platform other than this machine's."""
        raise NotImplementedError


def client_shards() -> ShardStore:
    return ShardStore(folders.cache() / "shards")


def read_app(folder: Path) -> tuple[str, Manifest, list[Address]]:
    """Return a manifest, as text and parsed, and its models. One that holds a credential goes no further."""
    text = read_manifest(folder)
    manifest = parse_manifest(text)
    conda_specs(manifest.conda)
    for variant in manifest.variants().values():
        if "://" in variant.runtime + variant.requirements:
            raise InvalidInput(f"{FILE}: runtime and requirements name files on this machine, not addresses")
    return text, manifest, [Address(name, model, os.environ) for name, model in manifest.models.items()]


class Preparation:
    def __init__(self, folder: Path, destination: Destination, progress: Progress) -> None:
        self._folder, self._destination, self._progress = folder, destination, progress
        self._store, self._cache = client_shards(), folders.cache()
        self._text, self._manifest, self._addresses = read_app(folder)
        self._variants = self._manifest.variants()
        local = [path for address in self._addresses if not address.scheme for path in own_paths(address, folder)]
        archives = [self._path(each.runtime) for each in (self._manifest, *self._variants.values()) if each.runtime]
        self._not_code = [*local, *archives, folders.home(), self._cache, self._store.folder]

    def run(self, check: bool) -> Bundle:
        code = self._code()
        # Every source is asked first, so that a wrong address does not wait for a build or a download.
        sources = [open_source(address, self._folder, self._cache, self._progress) for address in self._addresses]
        runtimes = {shape: self._runtime(shape, variant) for shape, variant in self._variants.items()}
        models = {}
        for address, source in zip(self._addresses, sources, strict=True):
            held = self._destination.find_model(source.pin) if source.pin else None
            model = models[address.name] = held or pack_model(address, source, self._store, self._cache, self._progress)
            note = " (the fleet has it)" if held else ""
            self._progress(Step("models", f"{address.name}: {format_size(model.size)}{note}"))
        bundle = Bundle(self._text, self._manifest, code, runtimes, models)
        if check:
            distinct: dict[object, str] = {}
            for shape, variant in self._variants.items():
                distinct.setdefault((runtimes[shape].artifact, frozenset(variant.env.items())), shape)
            for shape in distinct.values():
                self._check(bundle, shape)
        return bundle

    def _path(self, written: str) -> Path:
        return self._folder / os.path.expanduser(written)  # noqa: PTH111 (this never raises)

    def _code(self) -> str:
        # The manifest travels by itself. Inside the code, a change of its scale would make a new version.
        manifests = [path for path in self._folder.iterdir() if path.name.lower() == FILE]
        named = [self._path(each.requirements) for each in (self._manifest, *self._variants.values())]
        code = pack_folder(self._folder, self._store, skip=[*manifests, *self._not_code], requirements=named)
        self._progress(Step("code", f"packed {code.files} file{'s' * (code.files != 1)}, {format_size(code.size)}"))
        return code.artifact

    def _runtime(self, shape: str, variant: Manifest) -> Runtime:
        runtime = self._adopt(shape, variant) if variant.runtime else self._build(shape, variant)
        made = variant.runtime or ("built" if runtime.built else "cached")
        facts = f"Python {runtime.python}, Ray {runtime.ray}, {format_size(runtime.size)} ({made})"
        self._progress(Step("runtime", f"{shape}: {facts}" if shape else facts))
        return runtime

    def _adopt(self, shape: str, variant: Manifest) -> Runtime:
        runtime = adopt_runtime(self._path(variant.runtime), self._store, self._cache, self._progress)
        if runtime.platform != (wanted := self._destination.platform(shape, runtime.platform)):
            raise InvalidInput(
                f"the runtime {variant.runtime} is for the platform {runtime.platform}, but the nodes are {wanted}: "
                "pack it on a machine like theirs"
            )
        if variant.python and not f"{runtime.python}.".startswith(f"{variant.python}."):
            raise InvalidInput(f"the runtime {variant.runtime} has Python {runtime.python}, not {variant.python}")
        return runtime

    def _build(self, shape: str, variant: Manifest) -> Runtime:
        store, cache, platform = self._store, self._cache, self._destination.platform(shape, this_platform())
        file = self._path(variant.requirements) if variant.requirements else None
        python, conda = variant.python_version, variant.conda
        recipe = read_recipe(
            self._folder, python, os.environ, self._not_code, file=file, conda=conda, platform=platform
        )
        if platform == this_platform():
            return build_recipe(recipe, store, cache, self._progress)
        # A key of its own, so that a builder which shares this cache does not wait for us.
        key = f"{cache_key(recipe)}-{platform}"
        return once(key, store, cache, self._progress, lambda _: self._destination.build(recipe, store))

    def _check(self, bundle: Bundle, shape: str) -> None:
        variant, runtime = self._variants[shape], bundle.runtimes[shape]
        entry = variant.entrypoint + (shape and f" for {shape}")
        if runtime.platform != this_platform():
            self._progress(Step("check", f"skipped {entry}: this machine cannot run a {runtime.platform} runtime"))
            return
        self._progress(Step("check", f"importing {entry}"))
        prefix = unpack_runtime(runtime.artifact, self._store, self._cache)
        names = {"APP": variant.name, "VERSION": "0", "CLUSTER": "check", "NODE": "check"}
        env = activation(prefix) | variant.env | {f"ASTRARAY_{name}": value for name, value in names.items()}
        env[SECRETS_VARIABLE] = ",".join(variant.secrets)
        # A model is unpacked here only if the import asks for it.
        while wanted := self._import(bundle, variant, prefix, env):
            if not self._store.holds(bundle.models[wanted].artifact):
                self._progress(Step("check", f"{entry} imports as far as the model {wanted}, which only the fleet has"))
                return
            unpack_model(bundle.models[wanted].artifact, self._store, self._cache)
        self._progress(Step("check", f"{entry} imports"))

    def _import(self, bundle: Bundle, variant: Manifest, prefix: Path, env: dict[str, str]) -> str | None:
        def place(address: Address) -> Path | None:
            if address.scheme:
                return unpacked_model(bundle.models[address.name].artifact, self._cache)
            return local_path(address, self._folder)

        models = {MODELS_VARIABLE: json.dumps({each.name: str(place(each) or "") for each in self._addresses})}
        with tempfile.TemporaryDirectory(prefix="astraray-check-") as copy:
            unpack_folder(bundle.code, self._store, Path(copy))
            python, timeout = prefix / "bin" / "python", min(variant.startup_timeout, _CHECK_TIMEOUT)
            return check_entrypoint(python, Path(copy), variant.entrypoint, variant.warmup, env | models, timeout)
