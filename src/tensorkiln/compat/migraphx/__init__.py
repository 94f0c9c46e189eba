"""Stands in for `migraphx`. Classes and keywords have MIGraphX's names, not ours.

import tensorkiln.compat.migraphx as migraphx
"""

from tensorkiln.compat.migraphx.arguments import (
    argument,
    argument_from_pointer,
    create_argument,
    fill_argument,
    generate_argument,
)
from tensorkiln.compat.migraphx.programs import (
    get_target,
    load,
    load_buffer,
    parse_onnx,
    parse_onnx_buffer,
    program,
    quantize_bf16,
    quantize_fp16,
    quantize_int8,
    save,
    save_buffer,
    target,
)
from tensorkiln.compat.migraphx.shapes import dynamic_dimension, shape

__all__ = [
    "argument",
    "argument_from_pointer",
    "create_argument",
    "dynamic_dimension",
    "fill_argument",
    "generate_argument",
    "get_target",
    "load",
    "load_buffer",
    "parse_onnx",
    "parse_onnx_buffer",
    "program",
    "quantize_bf16",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "save_buffer",
    "shape",
    "target",
]
