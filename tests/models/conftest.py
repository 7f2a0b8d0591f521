import os
import ssl
from pathlib import Path

import pytest
from huggingface_hub import constants

from astraray import tls
from astraray.artifacts.shards import ShardStore
from astraray.certificates import Authority, new_key
from astraray.manifest import Model
from astraray.models.addresses import Address
from astraray.models.fetching import open_source, pack_model
from astraray.models.layout import unpack_model
from astraray.progress import silent
from tests.fleet.conftest import daemons, home
from tests.models.origins import SECRET, Hub, Site, serving

__all__ = ["daemons", "home"]


class Client:
    """A machine that fetches models, with a cache of its own."""

    def __init__(self, root):
        self.folder, self.cache = root / "app", root / "cache"
        self.folder.mkdir(parents=True)
        self.store = ShardStore(self.cache / "shards")

    def pack(self, source, progress=silent, **keys):
        address = Address("net", Model(source, **keys), os.environ)
        return pack_model(
            address, open_source(address, self.folder, self.cache, progress), self.store, self.cache, progress
        )

    def path(self, source, **keys):
        return unpack_model(self.pack(source, **keys).artifact, self.store, self.cache)


@pytest.fixture
def client(tmp_path):
    return Client(tmp_path)


@pytest.fixture
def other_client(tmp_path):
    return Client(tmp_path / "other")


@pytest.fixture(scope="session")
def downloads_cache():
    """Variables by which a new cache still shares the packages that were downloaded before."""
    shared = Path(os.environ["ASTRARAY_CACHE"])
    return {"RATTLER_CACHE_DIR": str(shared / "conda"), "UV_CACHE_DIR": str(shared / "uv")}


@pytest.fixture
def site(tmp_path, monkeypatch):
    identity = Authority.create("test", new_key()).issue(tls.Identity.at(tmp_path / "site"), ["127.0.0.1"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(identity.certificate, identity.key)
    monkeypatch.setenv("SSL_CERT_FILE", str(identity.ca))
    monkeypatch.setenv("TOKEN", SECRET)
    with serving(Site, context) as server:
        yield server


@pytest.fixture
def hub(monkeypatch):
    with serving(Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("TOKEN", SECRET)
        # The library read its variables as it loaded.
        for name in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setattr(constants, name, True)
        yield server
