"""Loads `kiln serve` with wrk, on loopback.

python -m benchmarks.serving python --triton VENV
python -m benchmarks.serving minilm

The first races a Python model against real Triton, which comes inside a wheel:

apt-get install wrk libpython3.11
python3.11 -m venv VENV && VENV/bin/pip install nvidia-pytriton 'numpy==1.26.*'
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import tensorkiln as kiln
from benchmarks import zoo

HOST = "127.0.0.1"
PATIENCE = 300  # seconds for a server to start
MIN_RATIO = 1.5  # to Triton's requests a second
MIN_SHARE = 0.9  # of the throughput in process
# Rows, tokens and connections.
MINILM_LOADS = [(1, 128, 1), (1, 128, 4), (1, 128, 16), (1, 16, 16), (16, 128, 2)]

ADD_ONE = """\
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        inputs = (pb_utils.get_input_tensor_by_name(x, "x").as_numpy() for x in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)]) for x in inputs]
"""
ADD_ONE_CONFIG = """\
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: 4 }
output { name: "y" data_type: TYPE_FP32 dims: 4 }
instance_group { kind: KIND_CPU }
"""


@dataclass
class Load:
    """One request, which is sent over and over."""

    model: str
    body: bytes
    headers: dict[str, str]

    def send(self, port: int) -> bytes:
        with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
            connection.request("POST", f"/v2/models/{self.model}/infer", self.body, self.headers)
            return connection.getresponse().read()

    def rate(self, port: int, connections: int, seconds: int) -> float:
        escaped = "".join(f"\\{byte}" for byte in self.body)
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
            script.write(f'wrk.method = "POST"\nwrk.body = "{escaped}"\n')
            script.flush()
            command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=60"]
            command += [f"-H{name}: {value}" for name, value in self.headers.items()]
            command += ["-s", script.name, f"http://{HOST}:{port}/v2/models/{self.model}/infer"]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if "Non-2xx" in report or "Socket errors" in report:
            sys.exit(f"Some requests failed:\n{report}")
        self.send(port)  # waits out the requests that wrk left behind
        return float(re.findall(r"Requests/sec: +([\d.]+)", report)[0])


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def is_ready(port: int) -> bool:
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection(HOST, port)) as x,
    ):
        x.request("GET", "/v2/health/ready")
        return x.getresponse().status == 200
    return False


@contextlib.contextmanager
def started(command: list[str], environment: dict[str, str] | None = None) -> Iterator[int]:
    """Runs a server, and gives its HTTP port."""
    port, deadline = free_port(), time.monotonic() + PATIENCE
    command = [*command, f"--http-port={port}", f"--grpc-port={free_port()}"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as server,
    ):
        try:
            while not is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} didn't start:\n{log.read()}")
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def ours(path: Path) -> contextlib.AbstractContextManager[int]:
    return started([sys.executable, "-m", "tensorkiln", "serve", str(path), "--metrics-port=0"])


def triton(repository: Path, venv: Path) -> contextlib.AbstractContextManager[int]:
    [packages] = venv.absolute().glob("lib/python3*/site-packages")
    home, version = packages / "pytriton" / "tritonserver", packages.parent.name[len("python") :]
    stub = "triton_python_backend_stub"
    shutil.copy(home / "python_backend_stubs" / version / stub, home / "backends" / "python")
    command = [
        str(home / "bin" / "tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={home / 'backends'}",
        f"--http-address={HOST}",
        f"--grpc-address={HOST}",
        "--allow-metrics=false",
    ]
    path = f"{venv.absolute() / 'bin'}:{os.defpath}"
    return started(command, {"PATH": path, "PYTHONPATH": str(packages)})


def medians(contenders: list[Callable[[], float]], rounds: int) -> list[float]:
    """They take turns, so that a drift in the machine's speed touches all alike."""
    rates = [[measure() for measure in contenders] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*rates, strict=True)]


def python_model(venv: Path | None, seconds: int, rounds: int) -> bool:
    tensor = {"name": "x", "datatype": "FP32", "shape": [4], "data": [1.0, 2.0, 3.0, 4.0]}
    load = Load("add", json.dumps({"inputs": [tensor]}).encode(), {})
    with contextlib.ExitStack() as stack:
        repository = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (repository / "add" / "1").mkdir(parents=True)
        (repository / "add" / "1" / "model.py").write_text(ADD_ONE)
        (repository / "add" / "config.pbtxt").write_text(ADD_ONE_CONFIG)
        ports = [stack.enter_context(ours(repository))]
        ports += [stack.enter_context(triton(repository, venv))] if venv else []
        for port in ports:
            assert json.loads(load.send(port))["outputs"][0]["data"] == [2, 3, 4, 5]
        is_met = True
        for connections in (1, 16):
            contenders = [partial(load.rate, port, connections, seconds) for port in ports]
            rate, *rivals = medians(contenders, rounds)
            against = "".join(f", Triton {x:,.0f} ({rate / x:.2f}x)" for x in rivals)
            print(f"{connections:2} connections: {rate:,.0f} requests/s{against}")
            is_met &= all(rate >= MIN_RATIO * x for x in rivals)
    return is_met


def binary_load(model: str, feeds: dict[str, np.ndarray]) -> Load:
    """As Triton's client sends it."""
    inputs = [
        {"name": name, "datatype": "INT64", "shape": x.shape}
        | {"parameters": {"binary_data_size": x.nbytes}}
        for name, x in feeds.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([text, *(x.tobytes() for x in feeds.values())])
    return Load(model, body, {"Inference-Header-Content-Length": str(len(text))})


def calls_per_second(call: Callable[[], object], seconds: int) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        call()
        count += 1
    return count / elapsed


def minilm(seconds: int, rounds: int) -> bool:
    """The file is served with no config, so requests are run one by one, as they are in process."""
    executable, is_met = kiln.compile(zoo.path_of("minilm")), True
    with ours(zoo.path_of("minilm")) as port:
        for rows, tokens, connections in MINILM_LOADS:
            feeds = zoo.make_feeds(executable, rows, tokens)
            load, run = binary_load("minilm", feeds), partial(executable.run, feeds)
            assert load.send(port).endswith(run()[-1].tobytes())
            contenders = [
                partial(load.rate, port, connections, seconds),
                partial(calls_per_second, run, seconds),
            ]
            served, local = medians(contenders, rounds)
            print(
                f"{rows:2} x {tokens:3} tokens, {connections:2} connections: "
                f"{served:,.1f} requests/s served, {local:,.1f} in process ({served / local:.0%})"
            )
            is_met &= served >= MIN_SHARE * local
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("which", choices=["python", "minilm"])
    parser.add_argument("--triton", type=Path, metavar="VENV", help="has nvidia-pytriton")
    parser.add_argument("--seconds", type=int, default=5, help="for each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which("wrk"):
        parser.error("wrk isn't installed")
    if options.which == "python":
        is_met = python_model(options.triton, options.seconds, options.rounds)
    else:
        is_met = minilm(options.seconds, options.rounds)
    sys.exit(None if is_met else "The target was missed.")


if __name__ == "__main__":
    main()
