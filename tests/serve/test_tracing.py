"""Traces reach a collector, and follow a request from its client through other models."""

import http.server
import threading

import numpy as np
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from serving import negation, serving, write_model

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
CALLER = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            inputs, trace = request.inputs(), request.trace()
            assert "traceparent" in trace.get_context()
            return [pb.InferenceRequest(model_name="m", inputs=inputs, trace=trace).exec()]
"""
PORTS = """
    input { name: "x" data_type: TYPE_FP32 dims: [1, 3] }
    output { name: "y" data_type: TYPE_FP32 dims: [1, 3] }
"""


def test_spans_continue_the_clients_trace(tmp_path):
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(group.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    write_model(tmp_path, "m", negation())
    write_model(tmp_path, "caller", CALLER, PORTS)
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
        with serving(tmp_path, trace_endpoint=endpoint) as served:
            for protocol in ("http", "grpc"):
                headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
                served.client(protocol).run("caller", {"x": np.ones((1, 3), "f")}, headers=headers)
        collector.shutdown()
    names = {span.span_id.hex(): span.name for span in spans} | {PARENT: "client"}
    links = [(names[span.parent_span_id.hex()], span.name) for span in spans]
    stages = [(f"infer {x}", stage) for x in ("caller", "m") for stage in ("queue", "compute")]
    expected = [("client", "infer caller"), ("infer caller", "infer m"), *stages]
    assert sorted(links) == sorted(2 * expected)
    assert {span.trace_id.hex() for span in spans} == {TRACE}
