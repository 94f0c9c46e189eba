"""Each engine, set up for the lowest float32 latency. It is imported only when it is started."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.zoo import Feeds

Run = Callable[[Feeds], object]


def start_kiln(path: Path, threads: int) -> Run:
    import tensorkiln as kiln

    return kiln.compile(path, threads=threads).run


def start_onnxruntime(path: Path, threads: int) -> Run:
    from tensorkiln.cli.peers import onnxruntime_session

    return partial(onnxruntime_session(path, threads).run, None)


def start_openvino(path: Path, threads: int) -> Run:
    sys.modules["openvino_telemetry"] = None  # if it is installed, it can't be imported
    import openvino
    from openvino import properties

    settings = {
        properties.inference_num_threads: threads,
        properties.hint.inference_precision: openvino.Type.f32,
        properties.hint.performance_mode: properties.hint.PerformanceMode.LATENCY,
    }
    request = openvino.compile_model(path, "CPU", settings).create_infer_request()
    return partial(request.infer, share_inputs=True, share_outputs=True)


ENGINES = {"kiln": start_kiln, "onnxruntime": start_onnxruntime, "openvino": start_openvino}
