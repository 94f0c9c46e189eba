"""A MIGraphX program, which unlike ours is compiled in place."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tensorkiln as kiln
from tensorkiln.api.hub import local_path
from tensorkiln.compat.migraphx.arguments import argument
from tensorkiln.compat.migraphx.shapes import dynamic_dimension, shape, shape_of, size_for
from tensorkiln.compat.migraphx.unsupported import USE_THE_BUILDER, Unsupported
from tensorkiln.errors import DeviceError, FormatError, UnsupportedError
from tensorkiln.runtime.gpu.discovery import exact_target


@dataclass(frozen=True)
class target:
    name: str = "cpu"


def get_target(name: str) -> target:
    """Takes "ref", "cpu" and "gpu", or any of tensorkiln's own targets."""
    if name == "gpu":
        return target(_first_gpu())
    if name in ("ref", "cpu"):
        return target("cpu")
    from tensorkiln.compiler import find_target

    return target(find_target(name).name)


def _first_gpu() -> str:
    """AMD's comes first, since it is the one that MIGraphX would use."""
    obstacles = ""
    for kind in ("amdgpu", "cuda"):
        try:
            return exact_target(kind)
        except DeviceError as error:
            obstacles += f"\n  {error}"
    raise DeviceError(f"The target 'gpu' has no GPU. For the CPU, ask for 'cpu'.{obstacles}")


class program:
    get_main_module = Unsupported("program.get_main_module", USE_THE_BUILDER)
    create_module = Unsupported("program.create_module", USE_THE_BUILDER)
    run_async = Unsupported("program.run_async", "Use run, which waits for its results.")

    def __init__(self, model: kiln.Program | kiln.Executable | None = None) -> None:
        if model is None:
            raise UnsupportedError(
                f"An empty migraphx.program() isn't supported.\n  {USE_THE_BUILDER}"
            )
        self._model = model

    def _portable(self) -> kiln.Program:
        return self._model._program() if isinstance(self._model, kiln.Executable) else self._model

    def get_parameter_names(self) -> list[str]:
        return [spec.name for spec in self._model.inputs]

    def get_parameter_shapes(self) -> dict[str, shape]:
        return {spec.name: shape_of(spec) for spec in self._model.inputs}

    def get_output_shapes(self) -> list[shape]:
        return list(map(shape_of, self._model.outputs))

    def is_compiled(self) -> bool:
        return isinstance(self._model, kiln.Executable)

    def compile(
        self,
        t: target,
        offload_copy: bool = True,
        fast_math: bool = True,
        exhaustive_tune: bool = False,
    ) -> None:
        """The options change nothing: arguments are the host's, and math is never relaxed."""
        self._model = kiln.compile(self._portable(), target=t.name)

    def run(self, params: Mapping[str, Any]) -> list[argument]:
        """Takes arguments or any buffers. A program that isn't compiled yet is compiled first."""
        if not isinstance(self._model, kiln.Executable):
            self._model = kiln.compile(self._model)
        return list(map(argument, self._model.run(self._inputs(params))))

    def _inputs(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """MIGraphX ignores a name that is no parameter, and gives a scalar the lengths `[1]`."""
        names = {*self.get_parameter_names()}
        inputs = {name: np.asarray(argument(x)) for name, x in params.items() if name in names}
        for spec in self._model.inputs:
            if not spec.shape and spec.name in inputs and inputs[spec.name].size == 1:
                inputs[spec.name] = inputs[spec.name].reshape(())
        return inputs

    def sort(self) -> program:
        if isinstance(self._model, kiln.Program):
            self._model = self._model.sort()
        return self

    def clone(self) -> program:
        return program(self._model)

    def print(self) -> None:
        print(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, program):
            return NotImplemented
        return self.is_compiled() == other.is_compiled() and self._portable() == other._portable()

    def __repr__(self) -> str:
        return str(self._portable())


def quantize_fp16(prog: program, ins_names: Sequence[str] = ()) -> None:
    prog._model = kiln.quantize(prog._portable(), "float16")


def quantize_bf16(prog: program, ins_names: Sequence[str] = ()) -> None:
    prog._model = kiln.quantize(prog._portable(), "bfloat16")


def quantize_int8(
    prog: program,
    t: target,
    calibration: Sequence[Mapping[str, Any]] = (),
    ins_names: Sequence[str] = (),
) -> None:
    batches = list(map(prog._inputs, calibration)) or None
    prog._model = kiln.quantize(prog._portable(), "int8", calibration=batches)


def save(p: program, filename: str | os.PathLike[str], format: str = "msgpack") -> None:
    kiln.save(p._model, filename, format)


def save_buffer(p: program, format: str = "msgpack") -> bytes:
    return kiln.save_buffer(p._model, format)


def load(filename: str | os.PathLike[str], format: str = "msgpack") -> program:
    """The file itself says which format it has."""
    return _loaded(kiln.load(filename), f"'{filename}'")


def load_buffer(buffer: bytes, format: str = "msgpack") -> program:
    return _loaded(kiln.load_buffer(buffer), "the buffer")


def _loaded(thing: object, name: str) -> program:
    if not isinstance(thing, kiln.Program | kiln.Executable):
        raise FormatError(f"{name} holds an argument, not a program. Use argument.load")
    return program(thing)


def parse_onnx(
    filename: str | os.PathLike[str] | bytes,
    default_dim_value: int = 1,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    *,
    default_dyn_dim_value: dynamic_dimension | None = None,
    dim_params: Mapping[str, dynamic_dimension] | None = None,
    map_dyn_input_dims: Mapping[str, Sequence[dynamic_dimension]] | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int = 10,
    limit_max_iterations: int = 65535,
) -> program:
    """As in MIGraphX, a size that the model leaves open is 1 by default.

    The last four options change nothing: an unknown operator is an error, and loops have no limit.
    """
    source = local_path(filename) if isinstance(filename, str) else filename
    fixed = default_dim_value or 1
    default = default_dyn_dim_value or dynamic_dimension(fixed, fixed)
    shapes: dict[str, Sequence[int | str]] = {
        name: [
            size if isinstance(size, int) else size_for((dim_params or {}).get(size, default), size)
            for size in sizes
        ]
        for name, sizes in _open_shapes(source).items()
    }
    for name, dimensions in (map_dyn_input_dims or {}).items():
        shapes[name] = [size_for(x, f"{name}.{axis}") for axis, x in enumerate(dimensions)]
    # These override even a size that the model fixes, which only a name may stand in for.
    dims: dict[str, int] = {}
    for name, lens in (map_input_dims or {}).items():
        pinned = {f"{name}.{axis}": int(size) for axis, size in enumerate(lens)}
        shapes[name] = list(pinned)
        dims |= pinned
    return program(kiln.parse_onnx(source, dims=dims, shapes=shapes))


def parse_onnx_buffer(buffer: bytes, *arguments: Any, **options: Any) -> program:
    return parse_onnx(bytes(buffer), *arguments, **options)


def _open_shapes(source: os.PathLike[str] | bytes) -> dict[str, list[int | str]]:
    """The declared shapes that aren't all numbers, with a name for each size that isn't."""
    from tensorkiln.frontend.onnx.files import open_model
    from tensorkiln.frontend.onnx.protos import text
    from tensorkiln.frontend.onnx.toposort import weight_names

    graph = open_model(source).model.graph
    weights, shapes = weight_names(graph), {}
    for value in graph.input:
        name = text(value.name)
        sizes: list[int | str] = [
            size.dim_value if size.dim_value > 0 else text(size.dim_param) or f"{name}.{axis}"
            for axis, size in enumerate(value.type.tensor_type.shape.dim)
        ]
        if value.name not in weights and any(isinstance(size, str) for size in sizes):
            shapes[name] = sizes
    return shapes
