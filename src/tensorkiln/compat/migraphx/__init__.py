"""Stands in for `migraphx`. Classes and keywords have MIGraphX's names, not ours.

import tensorkiln.compat.migraphx as migraphx
"""

from tensorkiln.compat.migraphx.arguments import (
    allocate_gpu,
    argument,
    argument_from_pointer,
    create_argument,
    fill_argument,
    from_gpu,
    generate_argument,
    gpu_sync,
    to_gpu,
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
from tensorkiln.compat.migraphx.unsupported import (
    autocast_fp8,
    instruction_ref,
    module,
    op,
    parse_tf,
    quantize_fp8,
)

__all__ = [
    "allocate_gpu",
    "argument",
    "argument_from_pointer",
    "autocast_fp8",
    "create_argument",
    "dynamic_dimension",
    "fill_argument",
    "from_gpu",
    "generate_argument",
    "get_target",
    "gpu_sync",
    "instruction_ref",
    "load",
    "load_buffer",
    "module",
    "op",
    "parse_onnx",
    "parse_onnx_buffer",
    "parse_tf",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "save_buffer",
    "shape",
    "target",
    "to_gpu",
]
