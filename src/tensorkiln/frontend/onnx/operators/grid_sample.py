"""GridSample."""

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import as_float, check_float
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.nn.grid_sample import Mode, Padding, sample_at


@converts("GridSample")
def grid_sample(
    x: Node,
    grid: Node,
    *,
    align_corners: int = 0,
    mode: Mode = "linear",
    padding_mode: Padding = "zeros",
) -> Node:
    check_float(grid)
    return ops.cast(sample_at(as_float(x), grid, mode, padding_mode, bool(align_corners)), x.dtype)
