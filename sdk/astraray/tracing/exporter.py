"""Sends spans by OTLP from a thread of its own. If the endpoint is slow, spans are dropped and no request waits."""

import atexit
import gzip
import http.client
import logging
import ssl
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from astraray.tracing.settings import Settings
from astraray.tracing.spans import Span

log = logging.getLogger(__name__)
MAX_WAITING = 8192
_BATCH = 512
_GATHER_SECONDS = 1
_WARN_EVERY = 60
_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
Send = Callable[[bytes], object]


class Exporter:
    def __init__(self, settings: Settings) -> None:
        self._resource = settings.resource
        self._send = _by_grpc(settings) if settings.grpc else _by_http(settings)
        self._waiting: deque[Span | threading.Event] = deque()
        self._due = threading.Event()
        self._warned = -float(_WARN_EVERY)
        self.dropped = 0
        threading.Thread(target=self._run, name="astraray-spans", daemon=True).start()
        atexit.register(self.flush, 1)

    def add(self, span: Span) -> None:
        if len(self._waiting) >= MAX_WAITING:
            self.dropped += 1
            return
        self._waiting.append(span)
        if len(self._waiting) == _BATCH:
            self._due.set()

    def flush(self, seconds: float) -> None:
        self._waiting.append(done := threading.Event())
        self._due.set()
        done.wait(seconds)

    def _run(self) -> None:
        told = 0
        while True:
            self._due.wait(_GATHER_SECONDS)
            self._due.clear()
            while self._waiting:
                batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]
                problem = self._export([it for it in batch if isinstance(it, Span)])
                if self.dropped > told and time.monotonic() > self._warned + _WARN_EVERY:
                    log.warning("dropped %d spans: %s", self.dropped - told, problem or "the endpoint is too slow")
                    told, self._warned = self.dropped, time.monotonic()
                for flushed in (it for it in batch if isinstance(it, threading.Event)):
                    flushed.set()
                if len(self._waiting) < _BATCH and not self._due.is_set() and len(batch) < _BATCH:
                    break

    def _export(self, spans: Sequence[Span]) -> str:
        try:
            if spans:
                self._send(encode(spans, self._resource))
        except (OSError, ValueError, http.client.HTTPException, grpc.RpcError) as error:
            self.dropped += len(spans)
            return (
                f"the OpenTelemetry endpoint failed: {error.code().name if isinstance(error, grpc.RpcError) else error}"
            )
        return ""


def encode(spans: Sequence[Span], resource: Mapping[str, str]) -> bytes:
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add()
    _fill(group.resource.attributes, resource)
    scope = group.scope_spans.add()
    scope.scope.name = "astraray"
    for span in spans:
        message = scope.spans.add(
            name=span.name,
            kind=f"SPAN_KIND_{span.kind}",
            trace_id=bytes.fromhex(span.context.trace),
            span_id=bytes.fromhex(span.context.span),
            parent_span_id=bytes.fromhex(span.parent),
            trace_state=span.context.state,
            start_time_unix_nano=int(span.start * 1e9),
            end_time_unix_nano=int(span.end * 1e9),
        )
        _fill(message.attributes, {f"astraray.{name}": value for name, value in span.attributes.items()})
        if span.error:
            message.status.code, message.status.message = message.status.STATUS_CODE_ERROR, span.error
            _fill(message.attributes, {"error.type": span.error})
    return request.SerializeToString()


_FIELDS = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}


def _fill(attributes: Any, values: Mapping[str, str | int | float]) -> None:
    for name, value in values.items():
        setattr(attributes.add(key=name).value, _FIELDS[type(value)], value)


def _by_http(settings: Settings) -> Send:
    context = ssl.create_default_context(cafile=settings.ca_file)
    if settings.certificate_file:
        context.load_cert_chain(settings.certificate_file, settings.key_file)
    headers = {**settings.headers, "content-type": "application/x-protobuf"}
    headers |= {"content-encoding": "gzip"} if settings.gzip else {}

    def send(body: bytes) -> None:
        request = urllib.request.Request(settings.url, gzip.compress(body, 1) if settings.gzip else body, headers)
        urllib.request.urlopen(request, timeout=settings.timeout, context=context).close()

    return send


def _by_grpc(settings: Settings) -> Send:
    url, compression = urlsplit(settings.url), grpc.Compression.Gzip if settings.gzip else None
    files = settings.ca_file, settings.key_file, settings.certificate_file
    if url.scheme == "http":
        channel = grpc.insecure_channel(url.netloc, compression=compression)
    else:
        credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
        channel = grpc.secure_channel(url.netloc, credentials, compression=compression)
    export: Any = channel.unary_unary(_EXPORT)
    return lambda body: export(body, timeout=settings.timeout, metadata=tuple(settings.headers.items()))
