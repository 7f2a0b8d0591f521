"""Debian's Chromium, for Playwright, with nothing that would contact an outside host."""

import shutil
from typing import Any

_FLAGS = """--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update
    --disable-sync --no-proxy-server"""
_NO_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def launch_options() -> dict[str, Any] | None:
    """None if there is no Chromium on PATH."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    return {"executable_path": path, "args": [*_FLAGS.split(), _NO_NAMES]} if path else None
