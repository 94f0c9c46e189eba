"""Soaks `kiln serve` with mixed requests, while workers are killed and models are reloaded.

python -m benchmarks.serving_soak [--requests 100000] [--megabytes 200]

A third of the requests belong to 200 interleaved sequences, and some clients are slow or vanish.
Every request must get its own answer or a clear error, no sequence may see another's state, and
memory must stay flat. Then one large tensor makes the round trip, and the server is killed, which
must leave no worker behind.
"""

import argparse
import contextlib
import itertools
import json
import os
import queue
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import onnx
import psutil
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

CLIENTS = 8
PATIENCE = 60  # seconds, after which a request counts as never answered
MEGABYTE = 10**6
KILLS_FOR_EACH_RELOAD = 3
LOST = "killed by SIGKILL|is restarting|its worker died"

MODEL = """
import threading
import numpy as np
import triton_python_backend_utils as pb

def answer(y):
    return pb.InferenceResponse([pb.Tensor("y", y)])

def add(x):
    if x.size and x.flat[0] < 0:
        raise ValueError("negative on purpose")
    return answer(x + 1)

def call(x):
    inputs = [pb.Tensor("x", x)]
    return pb.InferenceRequest(model_name="add", inputs=inputs, requested_output_names=["y"]).exec()

def stream(x, sender):
    for element in x:
        sender.send(answer(element[None]))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

def tally(sums, key, request):
    given = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    if given["ready"].item():
        sums[key] = given["x"] + (0 if given["start"].item() else sums[key])
    return answer(sums.pop(key) if given["end"].item() else sums.get(key, given["x"]))

class TritonPythonModel:
    def initialize(self, args):
        self.name, self.sums = args["model_name"], {}

    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        self.kept = xs  # until the next batch
        if self.name == "by_slot":
            return [tally(self.sums, slot, request) for slot, request in enumerate(requests)]
        if self.name == "by_id":
            return [tally(self.sums, request.correlation_id(), request) for request in requests]
        if self.name == "stream":
            threading.Thread(target=stream, args=[xs[0], requests[0].get_response_sender()]).start()
            return None
        step = {"text": lambda x: answer(x + b"!"), "caller": call}.get(self.name, add)
        return [step(x) for x in xs]
"""

TWO = "instance_group { count: 2 }"
CONFIGS = {
    "add": ("INT64", TWO),
    "lone": ("INT64", ""),
    "batched": ("INT64", f"{TWO} max_batch_size: 8 dynamic_batching {{}}"),
    "text": ("STRING", TWO),
    "caller": ("INT64", ""),
    "stream": ("INT64", "model_transaction_policy { decoupled: true }"),
}

SEQUENCE = "max_batch_size: 16 sequence_batching { max_sequence_idle_microseconds: 120000000 %s }"
OLDEST = "oldest { max_candidate_sequences: 4096 }"
CONTROLS = "".join(
    f'control_input {{ name: "{kind}" control {{ kind: CONTROL_SEQUENCE_{kind.upper()} '
    "int32_false_true: [0, 1] } }"
    for kind in ("start", "end", "ready")
)
# Each keeps a running sum for each sequence. These two keep it themselves.
STATEFUL = {
    "by_slot": ("INT64", TWO + SEQUENCE % CONTROLS),
    "by_id": ("INT64", TWO + SEQUENCE % (OLDEST + CONTROLS)),
}
IMPLICIT = """
    <ir_version: 10, opset_import: ["" : 21]>
    g (int64[b, 1] x, int64[b, 1] old) => (int64[b, 1] y, int64[b, 1] new) {
      y = Add(x, old)
      new = Identity(y)
    }
"""
IMPLICIT_CONFIG = TWO + SEQUENCE % (OLDEST + 'state { input_name: "old" output_name: "new" }')
SEQUENCES = {"by_slot": 3, "by_id": 10, "implicit": 12}  # that each client has open
WORKERS = sum(2 if TWO in rest else 1 for _, rest in (CONFIGS | STATEFUL).values())


class Usage(NamedTuple):
    server_mb: float
    largest_worker_mb: float
    pools_mb: float
    descriptors: float


# What the second half may have beyond the first. A pool keeps the pages of its busiest moment.
SLACK = Usage(16, 8, 16, 8)


class Server:
    def __init__(self, folder: Path) -> None:
        (folder / "implicit" / "1").mkdir(parents=True)
        (folder / "implicit" / "config.pbtxt").write_text(IMPLICIT_CONFIG)
        onnx.save(onnx.parser.parse_model(IMPLICIT), folder / "implicit" / "1" / "model.onnx")
        for name, (datatype, rest) in (CONFIGS | STATEFUL).items():
            (folder / name / "1").mkdir(parents=True)
            (folder / name / "1" / "model.py").write_text(MODEL)
            port = f"data_type: TYPE_{datatype} dims: -1"
            config = f'input {{ name: "x" {port} }} output {{ name: "y" {port} }} {rest}'
            (folder / name / "config.pbtxt").write_text(config)
        ports = [f"--{kind}-port=0" for kind in ("http", "grpc", "metrics")]
        command = [sys.executable, "-m", "tensorkiln", "serve", folder, "--max-body=2G", *ports]
        command.append("--allow-model-control")
        self.reloads: Counter[str] = Counter()  # it is odd while a model is being reloaded
        self._log = folder / "log"
        with self._log.open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def await_start(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"HTTP on (\S+), gRPC on (\S+)", self._log.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server didn't start:\n{self._log.read_text()}")
            time.sleep(0.05)
        self.http, self.grpc = found.groups()

    def await_recovery(self) -> None:
        deadline = time.monotonic() + PATIENCE
        with grpc.InferenceServerClient(self.grpc) as client:
            while not client.is_server_ready() or len(self.process.children()) < WORKERS:
                if time.monotonic() > deadline:
                    raise RuntimeError("the workers didn't come back")
                time.sleep(0.05)

    def reload(self, name: str) -> None:
        self.reloads[name] += 1
        with grpc.InferenceServerClient(self.grpc) as client:
            try:
                client.load_model(name, client_timeout=PATIENCE)
            except InferenceServerException as error:
                if not re.search(LOST, str(error)):
                    raise
        self.reloads[name] += 1

    def usage(self) -> Usage:
        pools, workers = {}, [0]
        descriptors = list(Path(f"/proc/{self.process.pid}/fd").iterdir())
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                if "kiln-pool" in os.readlink(descriptor):
                    status = descriptor.stat()
                    pools[status.st_ino] = status.st_blocks * 512
        for worker in self.process.children():
            with contextlib.suppress(psutil.Error):
                workers.append(_private_bytes(worker))
        sizes = _private_bytes(self.process), max(workers), sum(pools.values())
        return Usage(*(size / MEGABYTE for size in sizes), len(descriptors))


def _private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


@dataclass
class Sequence:
    model: str
    id: int | str
    total: int | None = None  # None until it has begun
    reloads: int = 0  # of its model, as it began


class Client:
    def __init__(self, server: Server, number: int = 0) -> None:
        self._server = server
        models = [model for model, count in SEQUENCES.items() for _ in range(count)]
        self._sequences = [
            Sequence(model, f"{number}/{n}" if n % 2 else 1000 * number + n)
            for n, model in enumerate(models, 1)
        ]
        self._clients = {
            http: http.InferenceServerClient(server.http, network_timeout=PATIENCE),
            grpc: grpc.InferenceServerClient(server.grpc),
        }
        self._streamed: queue.SimpleQueue = queue.SimpleQueue()
        self._clients[grpc].start_stream(lambda result, error: self._streamed.put((result, error)))

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def infer(self, model: str, x: np.ndarray, way: str, **options: object) -> np.ndarray:
        if way == "slow":
            return self._infer_slowly(model, x)
        protocol = grpc if way == "grpc" else http
        tensor = protocol.InferInput("x", x.shape, np_to_triton_dtype(x.dtype))
        if protocol is grpc:
            tensor.set_data_from_numpy(x)
            result = self._clients[grpc].infer(model, [tensor], client_timeout=PATIENCE, **options)
            return result.as_numpy("y")
        tensor.set_data_from_numpy(x, binary_data=way == "binary")
        output = http.InferRequestedOutput("y", binary_data=way == "binary")
        return self._clients[http].infer(model, [tensor], outputs=[output], **options).as_numpy("y")

    def _connect(self) -> socket.socket:
        host, port = self._server.http.split(":")
        return socket.create_connection((host, int(port)), PATIENCE)

    def _infer_slowly(self, model: str, x: np.ndarray) -> np.ndarray:
        """The request trickles in, and the reply is read late."""
        request = _request(model, x)
        with self._connect() as connection:
            for start in range(0, len(request), 40):
                connection.sendall(request[start : start + 40])
                time.sleep(0.005)
            time.sleep(0.02)
            with HTTPResponse(connection) as reply:
                reply.begin()
                text = reply.read()
        if reply.status != 200:
            raise InferenceServerException(json.loads(text)["error"])
        if model != "stream":
            [y] = json.loads(text)["outputs"]
            return np.reshape(y["data"], y["shape"])
        events = [json.loads(x.removeprefix(b"data: ")) for x in text.split(b"\n\n")[:-1]]
        if events and "error" in events[-1]:
            raise InferenceServerException(events[-1]["error"])
        return np.array([event["y"] for event in events])

    def vanish(self, number: int, rng: random.Random) -> str:
        """Hang up in the middle of a request, before its answer, in a stream or in a sequence."""
        request = rng.choice(
            [
                _request("lone", np.arange(5))[: rng.randrange(100)],
                _request("add", np.arange(5)),
                _request("stream", np.arange(300)),
                _request("implicit", np.int64([[1]]), sequence_id=f"{number}", sequence_start=True),
            ]
        )
        with self._connect() as connection:
            connection.sendall(request)
            time.sleep(rng.choice([0, 0.001, 0.005]))
        return "vanished"

    def try_step(self, number: int, rng: random.Random) -> str:
        """A sequence sums its requests' numbers, so any other's state would show."""
        sequence, way = rng.choice(self._sequences), rng.choice(["json", "binary", "grpc"])
        total, sequence.total, is_end = sequence.total, None, rng.random() < 0.05
        if total is None:
            sequence.reloads = self._server.reloads[sequence.model]
        marks = {"sequence_start": total is None, "sequence_end": is_end}
        try:
            y = self.infer(
                sequence.model, np.int64([[number]]), way, sequence_id=sequence.id, **marks
            )
        except InferenceServerException as error:
            reloads = self._server.reloads[sequence.model]
            if "START flag" in str(error) and (reloads % 2 or reloads != sequence.reloads):
                return "lost its sequence to a reload"
            return "lost its worker" if re.search(LOST, str(error)) else f"WRONG: {error}"
        if y.item() != (total or 0) + number:
            return f"WRONG: the state of {sequence.model}"
        sequence.total = None if is_end else y.item()
        return "answered in a sequence"

    def stream(self, x: np.ndarray) -> np.ndarray:
        tensor = grpc.InferInput("x", x.shape, "INT64").set_data_from_numpy(x)
        self._clients[grpc].async_stream_infer("stream", [tensor], enable_empty_final_response=True)
        elements = []
        while True:
            result, error = self._streamed.get(timeout=PATIENCE)
            if error:
                raise error
            if result.get_response().parameters["triton_final_response"].bool_param:
                return np.array(elements, np.int64)
            elements += result.as_numpy("y").tolist()

    def try_one(self, number: int) -> str:
        """What became of a request. Its data comes from its number, so no other's answer fits."""
        rng = random.Random(number)
        if (kind := rng.random()) < 0.34:
            return self.vanish(number, rng) if kind < 0.01 else self.try_step(number, rng)
        model, way = rng.choice([*CONFIGS, "add"]), rng.choice(["json", "binary", "grpc"])
        if model != "text" and rng.random() < 0.02:
            way = "slow"
        is_large = way in ("binary", "grpc") and model != "stream" and rng.random() < 0.01
        x = np.arange(rng.randrange(100_000) if is_large else rng.randrange(6)) + 10 * number
        is_bad = model in ("add", "lone", "caller") and x.size > 0 and rng.random() < 0.01
        if is_bad:
            x[0] = -1
        if model == "text":
            x = np.array([b"%d\0\xff" % n for n in x[:1000]], object)
            way = "binary" if way == "json" else way
        elif model == "batched":
            x = np.stack([x] * rng.randint(1, 3))
        expected = x if model == "stream" else x + (b"!" if model == "text" else 1)
        try:
            y = self.stream(x) if model == "stream" and way != "slow" else self.infer(model, x, way)
        except InferenceServerException as error:
            if is_bad and "negative on purpose" in str(error):
                return "raised on purpose"
            return "lost its worker" if re.search(LOST, str(error)) else f"WRONG: {error}"
        is_right = not is_bad and np.array_equal(y, expected)
        if not is_right:
            return f"WRONG: an answer from {model}"
        return "answered a slow client" if way == "slow" else "answered"


def _request(model: str, x: np.ndarray, **parameters: object) -> bytes:
    tensor = {"name": "x", "datatype": "INT64", "shape": x.shape, "data": x.ravel().tolist()}
    route, message = "infer", {"inputs": [tensor], "parameters": parameters}
    if model == "stream":
        route, message = "generate_stream", {"x": x.tolist()}
    body = json.dumps(message)
    head = f"POST /v2/models/{model}/{route} HTTP/1.1\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def soak(server: Server, requests: int, kill_interval: float) -> bool:
    numbers, rng, lock = itertools.count(), random.Random(0), threading.Lock()
    outcomes: Counter[str] = Counter()
    slowest_loss = 0.0

    def work(client_number: int) -> None:
        nonlocal slowest_loss
        with contextlib.closing(Client(server, client_number)) as client:
            while (number := next(numbers)) < requests:
                start = time.monotonic()
                outcome = client.try_one(number)
                with lock:
                    outcomes[outcome] += 1
                    if outcome == "lost its worker":
                        slowest_loss = max(slowest_loss, time.monotonic() - start)

    samples, reloads = [], []
    models = itertools.cycle([*SEQUENCES, *CONFIGS])
    with futures.ThreadPoolExecutor(CLIENTS + 1) as clients:
        running = [clients.submit(work, n) for n in range(CLIENTS)]
        while futures.wait(running, rng.uniform(0, 2 * kill_interval)).not_done:
            samples.append(server.usage())
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                rng.choice(server.process.children()).kill()
            if len(samples) % KILLS_FOR_EACH_RELOAD == 0 and all(x.done() for x in reloads):
                reloads.append(clients.submit(server.reload, next(models)))
        for future in running + reloads:
            future.result()
    print(f"{requests:,} requests, {len(samples)} workers killed, {len(reloads)} reloads")
    for outcome, count in outcomes.most_common():
        print(f"{count:>9,}  {outcome}")
    print(f"The slowest request to lose its worker took {slowest_loss:.2f} s in all.")
    is_right = not any(outcome.startswith("WRONG") for outcome in outcomes)
    return is_flat(samples) and is_right and slowest_loss < 1


def is_flat(samples: list[Usage]) -> bool:
    """The first quarter is for warming up."""
    if not (quarter := len(samples) // 4):
        print("Too few samples to tell whether memory is flat.")
        return False
    early, late = (
        [median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(f"{'':20}{'second quarter':>16}{'last quarter':>16}")
    for name, before, after in zip(Usage._fields, early, late, strict=True):
        print(f"{name:20}{before:16.1f}{after:16.1f}")
    return all(b <= a + slack for a, b, slack in zip(early, late, SLACK, strict=True))


def round_trip(server: Server, megabytes: int) -> bool:
    x, is_right = np.arange(megabytes * MEGABYTE // 8), True
    before = server.usage().pools_mb
    with contextlib.closing(Client(server)) as client:
        for way in ("binary", "grpc"):
            start = time.monotonic()
            y = client.infer("lone", x, way)
            print(f"{megabytes} MB there and back ({way}): {time.monotonic() - start:.2f} s")
            is_right &= np.array_equal(y, x + 1)
        client.infer("lone", x[:1], "grpc")  # the model keeps its last input
    time.sleep(1)
    print(f"The pools held {before:.1f} MB before, and {server.usage().pools_mb:.1f} MB after.")
    return is_right


def leaves_nothing(server: Server) -> bool:
    workers = server.process.children()
    server.process.kill()
    time.sleep(1)
    left = 0
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            left += worker.status() != psutil.STATUS_ZOMBIE
    print(f"{left} of {len(workers)} workers outlived the server.")
    return not left


@contextlib.contextmanager
def serving() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        try:
            server.await_start()
            yield server
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.process.kill()
            server.process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--kill-interval", type=float, default=1, help="mean seconds")
    options = parser.parse_args()
    with serving() as server:
        results = [soak(server, options.requests, options.kill_interval)]
        server.await_recovery()
        results += [round_trip(server, options.megabytes), leaves_nothing(server)]
    print("Passed." if all(results) else "FAILED.")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
