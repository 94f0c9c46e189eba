"""Finds the weights that are worth quantizing."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Graph, Node, bodies_of
from tensorkiln.passes.rewriting import Declined, log, rewrite
from tensorkiln.passes.simplification import simplify

# A smaller weight fits in a page, so narrowing it would cost accuracy and gain nothing.
MIN_ELEMENTS = 1024
# A small or narrow table is likelier to hold thresholds or coordinates than embeddings.
MIN_TABLE_ELEMENTS = 1 << 14
MIN_TABLE_ROW = 32

# Is given a weight whenever it has been read through, so that its file's pages can be let go.
OnRead = Callable[[Array], None]


@dataclass(frozen=True)
class Weight:
    """An output channel is what `values` has along `axes`, at one position of the other axes."""

    values: Array
    axes: tuple[int, ...]

    @property
    def identity(self) -> Hashable:
        """Equal for the same channels of the same memory."""
        return self.values.ctypes.data, self.values.shape, self.values.strides, self.axes


def fold_weights(graph: Graph) -> Graph:
    """Simplify the graph and its bodies, so that each weight is a constant where it is used."""
    graph = simplify(graph)
    return rewrite(graph, replacements=with_new_bodies(graph, fold_weights))


def with_new_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> dict[Node, Node]:
    """A replacement for each branch and loop."""

    def changed(node: Node) -> Node:
        bodies = {name: change(x) for name, x in node.attrs.items() if isinstance(x, Graph)}
        return node.with_inputs(node.inputs, **bodies)

    return {node: changed(node) for node in graph.nodes if bodies_of(node)}


def find_weights(graph: Graph, on_read: OnRead = lambda _: None) -> dict[Node, Weight]:
    """The weight of each product and table look-up that has one, leaving out the bodies."""
    found = {}
    for node in graph.nodes:
        if node.op in (ops.MATMUL, ops.CONV, ops.GATHER) and node.dtype == dtypes.float32:
            weight = _table_of(node) if node.op is ops.GATHER else _factor_of(node)
            if isinstance(weight, Declined):
                log.debug("%s is not quantized: %s", node.origin or node, weight.reason)
                continue
            if np.isfinite(weight.values).all():
                found[node] = weight
            on_read(weight.values)
    return found


def _factor_of(node: Node) -> Weight | Declined:
    values = _stored_floats(node.inputs[1])
    if values is None or values.size < MIN_ELEMENTS:
        return Declined("its second operand is not a large constant")
    if node.op is ops.MATMUL:
        return Weight(values, (values.ndim - 2,))
    if values.shape[2] == 1 and values.shape[0] > 1:
        return Declined("a depthwise convolution has few weights, and each matters much")
    return Weight(values, tuple(range(2, values.ndim)))


def _table_of(node: Node) -> Weight | Declined:
    """It is given transposed, which is how a language model that ties its weights reuses it."""
    values = _stored_floats(node.inputs[0])
    if values is None or values.size < MIN_TABLE_ELEMENTS:
        return Declined("its table is not a large constant")
    picks_rows = values.ndim == 2 and len(node.inputs) == 2 and node.attrs["axis"] == 0
    if not picks_rows or values.shape[1] < MIN_TABLE_ROW:
        return Declined("it doesn't pick long rows of a matrix")
    return Weight(values.T, (0,))


def _stored_floats(node: Node) -> Array | None:
    """A constant's values. Halves aren't widened, so that tied weights still share their memory."""
    if node.op is ops.DECODE and node.inputs[0].dtype in dtypes.HALVES and len(node.inputs) == 1:
        node = node.inputs[0]
    return ops.known(node) if node.op in (ops.CONSTANT, ops.DECODE) else None


def weight_bytes(graph: Graph) -> int:
    """The size of its numeric constants. A matrix and a transposed view of it count once."""
    constants = (node for node in graph.all_nodes() if node.op is ops.CONSTANT)
    arrays = (node.attrs["value"] for node in constants if node.dtype != dtypes.string)
    distinct = {(x.ctypes.data, x.size, x.dtype) for x in arrays}
    return sum(-(-size * dtypes.bit_width(dtype) // 8) for _, size, dtype in distinct)
