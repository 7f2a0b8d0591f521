"""Figures that every kind of daemon has: when its certificates end, and how full its disks are."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from cryptography import x509

from astraray.figures import Figure
from astraray.tls import Identity


def certificates(own: Identity, etcd: Identity | None = None) -> Iterator[Figure]:
    """They are read at each scrape, since they are renewed in place."""
    files = {"own": own.certificate, "ca": own.ca} | ({"etcd": etcd.certificate, "etcd_ca": etcd.ca} if etcd else {})
    starts, ends = {}, {}
    for name, file in files.items():
        with contextlib.suppress(OSError, ValueError):
            # Of several in one file, the last to end is the one that took over.
            found = max(x509.load_pem_x509_certificates(file.read_bytes()), key=lambda it: it.not_valid_after_utc)
            starts[name], ends[name] = found.not_valid_before_utc.timestamp(), found.not_valid_after_utc.timestamp()
    yield Figure("gauge", "certificate_start_timestamp_seconds", "When it became valid", starts, "certificate")
    yield Figure("gauge", "certificate_expiry_timestamp_seconds", "When it ends", ends, "certificate")


def disks(folders: Mapping[str, Path]) -> Iterator[Figure]:
    free, size = {}, {}
    for name, folder in folders.items():
        with contextlib.suppress(OSError):
            size[name], _, free[name] = shutil.disk_usage(folder)
    yield Figure("gauge", "disk_bytes", "The size of the disk that holds a folder", size, "folder")
    yield Figure("gauge", "disk_free_bytes", "What is free on it", free, "folder")
