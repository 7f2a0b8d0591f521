"""One request's story: for the caller, for the app, and as spans."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from astraray.errors import AppError, InvalidInput
from astraray.tracing import headers
from astraray.tracing.exporter import Exporter
from astraray.tracing.settings import read_settings
from astraray.tracing.spans import Tracer
from tests.fleet.homes import until
from tests.fleet.probes import serving

TRACE, PARENT = "ab" * 16, "cd" * 8


def spans_in(request):
    return [span for group in request.resource_spans for scope in group.scope_spans for span in scope.spans]


def facts(span):
    return {it.key.removeprefix("astraray."): getattr(it.value, it.value.WhichOneof("value")) for it in span.attributes}


@contextlib.contextmanager
def collector(spans):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            spans.extend(spans_in(otlp.ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_request_that_loses_its_node_tells_its_whole_story(daemons, probe):
    daemons.join(daemons.server())
    agents = {name: daemons.agent(name, "--cpus", 1).ready() for name in ("one", "two")}
    app, spans = probe.deploy(daemons, scale={"clusters": 2}), []
    serving(app, 2)
    with collector(spans) as url, ThreadPoolExecutor() as pool:
        daemons.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = url
        daemons.start_gateway().ready()
        until(lambda: daemons.gateway.post("probe").status == 200)
        sent = {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "story"}
        asking = pool.submit(daemons.gateway.post, "probe", {"hold": "gate", "attempts": 1, "sleep": 0.2}, sent)
        agents[(first := probe.entered("gate")).node].kill()
        answer = asking.result()
        ours = until(lambda: len(found := [it for it in spans if it.trace_id.hex() == TRACE]) == 3 and found)

    cluster = answer.json["cluster"]
    told = [answer.headers[name] for name in ("X-Request-Id", "X-AstraRay-Cluster", "X-AstraRay-Attempts")]
    assert told == ["story", cluster, "2"] and float(answer.headers["Server-Timing"].rpartition("=")[2]) >= 200
    lost, answered, whole = ours
    assert (whole.name, whole.parent_span_id.hex(), facts(whole)["request_id"]) == ("call probe", PARENT, "story")
    assert lost.parent_span_id == answered.parent_span_id == whole.span_id
    assert (facts(lost)["cluster"], lost.status.message) == (first.cluster, "cluster_lost")
    assert answer.json["traceparent"] == f"00-{TRACE}-{answered.span_id.hex()}-01"

    with pytest.raises(AppError) as failure:
        app.call({"raise": "no", "sleep": 0.1}, request_id="failed")
    assert (failure.value.request_id, failure.value.cluster, failure.value.attempts) == ("failed", cluster, 1)
    assert f"{cluster}, 1 attempt, queued" in daemons.cli("call", "probe", "--data", "null", "-v").stderr


def test_spans_go_by_grpc_too():
    spans = []

    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(spans_in(request))
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), server)
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    settings = read_settings({"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
    tracer = Tracer(settings, (exporter := Exporter(settings)).add)
    assert tracer.begin("app", headers.parse(f"00-{TRACE}-{PARENT}-00")) is None
    tracer.begin("app", None).end("id", None)
    exporter.flush(60)
    server.stop(None)
    assert [facts(span) for span in spans] == [{"app": "app", "request_id": "id", "cancelled": True}]


def test_there_is_no_default_endpoint_and_a_wrong_one_is_named():
    assert read_settings({}) is None
    with pytest.raises(InvalidInput, match="is a URL"):
        read_settings({"OTEL_EXPORTER_OTLP_ENDPOINT": "collector"})


@pytest.mark.parametrize(
    "text", ["", f"ff-{TRACE}-{PARENT}-01", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE}-{PARENT}-01-more"]
)
def test_a_broken_trace_header_is_ignored(text):
    assert headers.parse(text) is None
