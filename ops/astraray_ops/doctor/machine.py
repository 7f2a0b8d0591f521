"""What the daemons' folders on this machine show. None of it needs a running server."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509

from astraray.credentials import LOCAL
from astraray.tls import Identity
from astraray_control.checkup import examine_disk, examine_etcd
from astraray_ops.doctor import findings
from astraray_ops.doctor.findings import Finding
from astraray_ops.pidfile import PidFile, pid_file

_ROTATE = "see ops/runbooks/credentials.md"


def state_folders(parent: Path) -> list[Path]:
    """The folders under this one in which a daemon has run."""
    marks = ("pid", "started", "data/member")
    return sorted(folder for folder in parent.glob("*/") if any((folder / mark).exists() for mark in marks))


def start_it(folder: Path) -> str:
    if folder.parent.name == LOCAL:
        return "Run `astraray up`"
    return f"Start it; under systemd, `journalctl -u astraray-{folder.name}` says why it stopped"


def check_process(folder: Path) -> Iterator[Finding]:
    """`astraray etcd` becomes etcd, and keeps no file of its id."""
    if files := [file for file in (pid_file(folder), PidFile(folder / "started")) if file.path.exists()]:
        if pid := files[0].holder():
            yield Finding("ok", "process", str(folder), f"it runs as process {pid}")
        else:
            yield Finding("failure", "process", str(folder), "its daemon is not running", start_it(folder))


def check_disks(paths: list[Path]) -> Iterator[Finding]:
    by_device = {path.stat().st_dev: path for path in reversed(paths) if path.exists()}
    return (findings.judge_disk(examine_disk(path)) for path in sorted(by_device.values()))


def membership_of(folder: Path) -> Path | None:
    """A daemon keeps a folder for each fleet or name under which it has joined."""
    return max(folder.glob("tls/**/membership"), key=lambda file: file.stat().st_mtime, default=None)


def check_certificates(folder: Path) -> Iterator[Finding]:
    remedies = dict.fromkeys(folder.glob("keys/*.pem"), f"The fleet needs new keys; {_ROTATE}")
    remedies |= dict.fromkeys(folder.glob("*tls/certificate.pem"), f"Restart it, or else {_ROTATE}")
    if joined := membership_of(folder):
        remedy = "It renews itself while it reaches a server. Once it has expired, start it with a new join token"
        remedies[Identity.at(joined.parent).certificate] = remedy
    for identity in (identity for _, identity in _etcds(folder) if identity):
        remedies.setdefault(identity.certificate, "Renew the file of --etcd-cert, and restart the server")
    for file, remedy in sorted(remedies.items()):
        try:
            certificate = x509.load_pem_x509_certificate(file.read_bytes())
        except (FileNotFoundError, ValueError):
            yield Finding("failure", "certificate", str(file), "it is missing or damaged", remedy)
        else:
            start, end = certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.timestamp()
            yield findings.judge_certificate(str(file), start, end, time.time(), remedy)


def check_keys(folder: Path) -> Iterator[Finding]:
    """A copy by hand often loses the modes."""
    keys = folder / "keys"
    if keys.is_dir() and keys.stat().st_mode & 0o011 and any(key.stat().st_mode & 0o044 for key in keys.glob("*.key")):
        yield Finding("warning", "keys", str(keys), "their modes let others read them", f"Run `chmod -R go= {keys}`")


async def check_etcd(folder: Path) -> list[Finding]:
    """Ask it as the server that has this folder does."""
    return [it for urls, identity in _etcds(folder) for it in findings.judge_etcd(await examine_etcd(urls, identity))]


def _etcds(folder: Path) -> list[tuple[list[str], Identity | None]]:
    found: dict[str, Identity | None] = {}
    for note in (json.loads(file.read_bytes()) for file in (*folder.glob("etcd.json"), *folder.glob("pool/etcd.json"))):
        files = [Path(note[name]) for name in ("CACERT", "CERT", "KEY") if name in note]
        found.setdefault(note["ENDPOINTS"], Identity(*files) if files else None)
    return [(urls.split(","), identity) for urls, identity in found.items()]
