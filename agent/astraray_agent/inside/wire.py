"""The host's end of its socket to the agent, in the frames of `astraray.links`."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
from typing import Any

import msgpack

_LENGTHS = struct.Struct(">II")
_WORTH_A_COPY = 2**16


class Wire:
    """One thread may receive, and any may send."""

    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._incoming = self._socket.makefile("rb", buffering=_WORTH_A_COPY)
        self._sending = threading.Lock()
        self._packer = msgpack.Packer()

    def receive(self) -> tuple[dict[str, Any], bytes]:
        header_size, body_size = _LENGTHS.unpack(self._read(_LENGTHS.size))
        return msgpack.unpackb(self._read(header_size)), self._read(body_size)

    def send(self, message: dict[str, Any], body: bytes = b"") -> None:
        """On a broken socket the frame is dropped, and `receive` tells of the break."""
        with self._sending, contextlib.suppress(OSError):
            header = self._packer.pack(message)
            start = _LENGTHS.pack(len(header), len(body)) + header
            if len(body) <= _WORTH_A_COPY:
                self._socket.sendall(start + body)
            else:
                self._socket.sendall(start)
                self._socket.sendall(body)

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise ConnectionResetError("the agent hung up")
        return data
