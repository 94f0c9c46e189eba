"""Calls back into Python, for work on text and files. `kiln inspect` lists them."""

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Op, Type
from tensorkiln.hostcalls import HOST_FUNCTIONS
from tensorkiln.ops.type_rules import Inferred, check, require_sizes
from tensorkiln.symbolic import Shape

Options = tuple[tuple[str, Any], ...]


def _infer_host_call(
    *operands: Node,
    function: str,
    options: Options,
    signature: tuple[DType, ...],
    dtype: DType,
    shape: Shape,
) -> Inferred:
    check(function in HOST_FUNCTIONS, f"there is no host function '{function}'")
    check(len(signature) == len(operands) + 1, "a host call's signature doesn't fit its operands")
    return Type(dtype, shape), require_sizes(shape)


def _evaluate_host_call(
    *operands: Array,
    function: str,
    options: Options,
    dtype: DType,
    shape: tuple[int, ...],
    **_: Any,
) -> Array:
    return np.asarray(HOST_FUNCTIONS[function](*operands, **dict(options)), dtype).reshape(shape)


HOST_CALL = Op("host_call", "control", _infer_host_call, _evaluate_host_call)
"""`signature` keeps the dtypes that Python sees, of the operands and then of the result."""


def host_call(function: str, *operands: Node, dtype: DType, shape: Shape, **options: Any) -> Node:
    """Options are numbers, strings and tuples. If the shape depends on data, measure it first."""
    return HOST_CALL(
        *operands,
        function=function,
        options=tuple(sorted(options.items())),
        signature=(*(operand.dtype for operand in operands), dtype),
        dtype=dtype,
        shape=shape,
    )
