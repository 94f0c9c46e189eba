"""A Python model in the real server."""

import os
import signal

import numpy as np
import pytest
from serving import eventually, negation, serving, write_model
from tritonclient.utils import InferenceServerException

CALLER = """
    import os
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 3]})
            config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [-1, 3]})
            config.add_output({"name": "pid", "data_type": "TYPE_INT64", "dims": [1]})
            return config

        def initialize(self, args):
            self.counters = [
                pb.MetricFamily(name, "Calls", pb.MetricFamily.COUNTER).Metric({"to": "negate"})
                for name in ("calls", "tries_total")
            ]

        def execute(self, requests):
            for counter in self.counters:
                counter.increment(1)
            inputs = requests[0].inputs()
            call = pb.InferenceRequest(model_name="negate", inputs=inputs)
            y = pb.get_output_tensor_by_name(call.exec(), "y")
            return [pb.InferenceResponse([y, pb.Tensor("pid", np.array([os.getpid()]))])]
"""


def test_it_calls_a_compiled_model_counts_and_recovers(tmp_path):
    write_model(tmp_path, "negate", negation())
    file = write_model(tmp_path, "caller", CALLER) / "model.py"
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    with serving(tmp_path) as served:
        client = served.client("grpc")
        result = client.run("caller", {"x": x})
        assert result.as_numpy("y").tolist() == (-x).tolist()

        hidden = file.rename(file.with_name("hidden"))  # so that it stays down for now
        os.kill(result.as_numpy("pid")[0], signal.SIGKILL)
        eventually(lambda: not client.is_model_ready("caller"))
        assert not client.is_server_ready()
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*restarting"):
            client.run("caller", {"x": x})
        hidden.rename(file)
        eventually(client.is_server_ready)
        assert client.run("caller", {"x": x}).as_numpy("y").tolist() == (-x).tolist()

        _, metrics = served.fetch("/metrics", port=served.endpoints.metrics_port)
    for name in ("calls", "tries_total"):
        assert f'# TYPE {name} counter\n{name}{{to="negate"}} 2.0\n' in metrics.decode()
