"""Reads ONNX as MIGraphX does: a size that the model leaves open is 1 by default."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import tensorkiln as kiln
from tensorkiln.api.hub import local_path
from tensorkiln.compat.migraphx.programs import program
from tensorkiln.compat.migraphx.shapes import dynamic_dimension, size_for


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
    """The last four change nothing: an unknown operator is an error, and loops have no limit."""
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
