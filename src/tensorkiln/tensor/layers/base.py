"""What every layer does about its operands' dtypes, and about those that are left out."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.tensor.core import Core

Sizes = int | Sequence[int]


def as_tuple(sizes: Sizes, count: int = 1) -> tuple[int, ...]:
    """One number stands for `count` of them."""
    return tuple(map(int, sizes)) if isinstance(sizes, Sequence) else (int(sizes),) * count


def per_channel(values: Node, x: Node, axis: int = 1) -> Node:
    return ops.reshape(values, ops.with_size((1,) * x.rank, axis, x.shape[axis]))


class Base(Core):
    def _layer(
        self, function: Callable[..., Node], *operands: Core | None, raw: Sequence[Core | None] = ()
    ) -> Self:
        """`function(self, *operands, *raw)`, with all but `raw` in one float dtype of the machine.

        Narrow floats are computed in float32 and rounded once. Integers give float32.
        """
        given = (self, *operands, *raw)
        for operand in given:
            if not isinstance(operand, Core | None):
                raise TypeError(f"expected a Tensor, not {type(operand).__name__}")

        def build(*present: Node) -> Node:
            remaining = iter(present)
            nodes = [None if operand is None else next(remaining) for operand in given]
            numbers, others = nodes[: 1 + len(operands)], nodes[1 + len(operands) :]
            floats = {x.dtype for x in numbers if x and dtypes.is_float(x.dtype)}
            wide = np.result_type(dtypes.float32, *map(dtypes.widened, floats))
            result = function(*(x and ops.cast(x, wide) for x in numbers), *others)
            return ops.cast(result, floats.pop() if len(floats) == 1 else wide)

        return self._apply(build, *(operand for operand in given if operand is not None))
