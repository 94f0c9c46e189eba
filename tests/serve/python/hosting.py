"""Runs Python models without a network. The event loop turns only while a test waits."""

import asyncio
import textwrap
import time

import numpy as np
from google.protobuf import text_format
from prometheus_client import CollectorRegistry

from tensorkiln.serve.backend import Source, Statistics
from tensorkiln.serve.model_config import ModelConfig, complete_instances
from tensorkiln.serve.protocol import Request, Response, ServeError, Status
from tensorkiln.serve.python.python_backend import PythonBackend
from tensorkiln.serve.settings import Settings

PATIENCE = 60  # seconds

PORTS = """
    input { name: "x" data_type: TYPE_INT64 dims: -1 }
    output { name: "y" data_type: TYPE_INT64 dims: -1 }
"""
DECOUPLED = PORTS + "model_transaction_policy { decoupled: true }"

PRELUDE = """\
import asyncio, json, os, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def x_of(request): return pb.get_input_tensor_by_name(request, "x").as_numpy()
def y_of(response): return pb.get_output_tensor_by_name(response, "y").as_numpy()
def answer(y): return pb.InferenceResponse([pb.Tensor("y", np.atleast_1d(y))])
def call(model, x, **options):
    inputs = [pb.Tensor("x", np.atleast_1d(x))]
    return pb.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=["y"], **options
    )
def await_file(name):
    while not os.path.exists(os.path.join(pb.get_model_dir(), name)):
        time.sleep(0.005)
def touch(name): open(os.path.join(pb.get_model_dir(), name), "w").close()

class TritonPythonModel:
"""

ADD_ONE = """
    def execute(self, requests):
        return [answer(x_of(request) + 1) for request in requests]
"""


class Pending:
    def __init__(self, host, request):
        self.host, self.request, self.responses = host, request, []

    @property
    def is_done(self):
        return bool(self.responses) and self.responses[-1].is_final

    def result(self):
        self.host.wait_until(lambda: self.is_done)
        assert [response.is_final for response in self.responses].count(True) == 1
        return self.responses[-1]

    def values(self):
        """`y` from each response that has it."""
        assert self.result().error is None
        return [response.outputs["y"].tolist() for response in self.responses if response.outputs]

    def y(self):
        (y,) = self.values()
        return y

    def error(self):
        return self.result().error


class Host:
    def __init__(self, folder):
        self.folder, self.settings, self.metrics = folder, Settings(), CollectorRegistry()
        self.models, self.controlled = {}, []
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    def add(self, methods, config=PORTS, name="model"):
        file = self.file("model.py", name)
        file.write_text(PRELUDE + textwrap.indent(textwrap.dedent(methods), "    "))
        config = text_format.Parse(config, ModelConfig(name=name, backend="python"))
        complete_instances(config)
        source = Source(config, 1, self.folder / name, file, Statistics())
        model = self.models[name] = self.run(PythonBackend.load(source, self))
        return model

    def file(self, file, name="model"):
        (self.folder / name / "1").mkdir(parents=True, exist_ok=True)
        return self.folder / name / "1" / file

    def send(self, x, name="model", **options):
        inputs = x if isinstance(x, dict) else {"x": np.atleast_1d(x)}
        options.setdefault("outputs", [port.name for port in self.models[name].config.output])
        pending = Pending(self, Request(inputs, **options))
        self._runner.get_loop().call_soon(
            self.submit, name, None, pending.request, pending.responses.append
        )
        return pending

    def wait_until(self, condition):
        async def wait():
            deadline = time.monotonic() + PATIENCE
            await asyncio.sleep(0)
            while not condition():
                assert time.monotonic() < deadline, "it never happened"
                await asyncio.sleep(0.002)

        self.run(wait())

    def remove(self, name="model"):
        self.run(self.models.pop(name).close())

    def close(self):
        for name in list(self.models):
            self.remove(name)
        self._runner.close()

    # What a backend asks of the server.

    def config(self, name, version=None):
        if name not in self.models or version not in (None, 1):
            raise ServeError(f"There is no model '{name}'.", Status.NOT_FOUND)
        return self.models[name].config

    def submit(self, name, version, request, respond):
        try:
            self.models[name].submit(request, respond)
        except ServeError as error:
            respond(Response(error=error))

    def is_ready(self, name, version=None):
        return name in self.models and version in (None, 1) and self.models[name].is_ready

    async def load(self, name, config=None, files=None):
        self.controlled.append(("load", name, config, files))

    async def unload(self, name, dependents=False):
        raise ServeError("Model control is off.", Status.FORBIDDEN)
