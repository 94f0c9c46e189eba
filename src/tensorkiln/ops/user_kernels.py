"""The operator that runs a user's kernel.

A node has one result, so all the arrays that the kernel writes are packed into one tensor. They
lie there flat and in order, and each of their elements is at the start of one of the tensor's.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Op
from tensorkiln.graph.procedures import Procedure
from tensorkiln.ops.elementwise import bitcast, cast
from tensorkiln.ops.movement import concat, narrow, reshape
from tensorkiln.ops.procedure_rules import check_procedure
from tensorkiln.ops.simt_interpreter import run_procedure
from tensorkiln.ops.type_rules import Inferred, check, require_same_shape, require_sizes
from tensorkiln.symbolic import Dim, Shape, product


class Packed(NamedTuple):
    """Where a written array is."""

    start: Dim
    shape: Shape


def sources(procedure: Procedure, shapes: Sequence[Shape]) -> dict[Node, Packed | int]:
    """For each parameter, its place in the first operand, or the position of its own operand."""
    starts = itertools.accumulate(map(product, shapes), initial=0)
    places, positions = map(Packed, starts, shapes), itertools.count(1)
    written = procedure.written
    return {x: next(places) if x in written else next(positions) for x in procedure.parameters}


def _infer_launch(
    packed: Node, *others: Node, procedure: Procedure, grid: Shape, shapes: tuple[Shape, ...]
) -> Inferred:
    check_procedure(procedure)
    storage = procedure.storage
    written = procedure.written
    counts = len(shapes), len(others), len(grid), packed.rank
    check(
        counts == (len(written), len(procedure.parameters) - len(written), 3, 1),
        "a launch doesn't fit its kernel",
    )
    check(packed.dtype in dtypes.NATIVE, f"a kernel can't write {packed.dtype}")
    for parameter, source in sources(procedure, shapes).items():
        rank = len(storage[parameter].shape) if parameter in storage else 0
        if isinstance(source, Packed):
            fits = len(source.shape) == rank and parameter.dtype.itemsize <= packed.dtype.itemsize
        else:
            fits = (others[source - 1].dtype, others[source - 1].rank) == (parameter.dtype, rank)
        check(fits, f"an operand doesn't fit the kernel {procedure.name}")
    total = sum(map(product, shapes))
    needs = require_same_shape((total,), packed.shape, "a kernel's arrays must fill their tensor")
    return packed.type, [*needs, *(need for x in (grid, *shapes) for need in require_sizes(x))]


def _evaluate_launch(
    *operands: Array, procedure: Procedure, grid: tuple[int, ...], shapes: tuple[Shape, ...]
) -> Array:
    packed = np.array(operands[0], order="C")
    arguments = []
    for parameter, source in sources(procedure, shapes).items():
        if isinstance(source, Packed):
            stride = packed.itemsize // parameter.dtype.itemsize
            elements: Any = packed.view(parameter.dtype)[::stride][source.start :]
            arguments.append(elements[: math.prod(source.shape)].reshape(source.shape))
        else:
            arguments.append(operands[source])
    run_procedure(procedure, grid, arguments)
    return packed


LAUNCH = Op("launch", "update", _infer_launch, _evaluate_launch)
"""Takes the written arrays' first contents, packed, and then the kernel's other parameters."""


def launch(procedure: Procedure, grid: Shape, operands: Sequence[Node]) -> list[Node]:
    """What the operands that the kernel writes hold afterwards. There is one for each parameter."""
    is_written = [x in procedure.written for x in procedure.parameters]
    written = list(itertools.compress(operands, is_written))
    if not written:
        return []
    read = (x for x, skip in zip(operands, is_written, strict=True) if not skip)
    kinds = {dtypes.carrier(x.dtype) for x in written}
    common = kinds.pop() if len(kinds) == 1 else _unsigned(max(kinds, key=lambda x: x.itemsize))
    node = LAUNCH(
        concat([reshape(_recoded(x, common), (x.size,)) for x in written], 0),
        *(bitcast(x, dtypes.carrier(x.dtype)) for x in read),
        procedure=procedure,
        grid=grid,
        shapes=tuple(x.shape for x in written),
    )
    starts = itertools.accumulate((x.size for x in written), initial=0)
    return [
        _recoded(reshape(narrow(node, 0, start, x.size), x.shape), x.dtype)
        for x, start in zip(written, starts, strict=False)
    ]


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def _recoded(x: Node, dtype: DType) -> Node:
    """The same low bytes."""
    if x.dtype == dtype:
        return x
    bits = cast(x if x.dtype == dtypes.bool_ else bitcast(x, _unsigned(x.dtype)), _unsigned(dtype))
    return cast(bits, dtype) if dtype == dtypes.bool_ else bitcast(bits, dtype)
