"""Clean-up that suits every target."""

import math

from tensorkiln import dtypes, ops
from tensorkiln.graph import Graph, Node
from tensorkiln.ops import SCALAR_OPS
from tensorkiln.ops.folding import FoldingBudget, bytes_of
from tensorkiln.passes.rewriting import Declined, Rule, Rules, rewrite
from tensorkiln.symbolic import Shape, prove_below

rewrites = Rules()

# Each multiplication rounds, so longer chains would be less exact than `power` is.
MAX_POWER_MULTIPLIED = 4

MAX_CONCAT_PIECES, PIECES_IN_A_STAGE = 64, 16


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, rewrites.led_by(_folding_rule(graph)))


def _folding_rule(graph: Graph) -> Rule:
    budget = FoldingBudget()
    budget.earn(sum(bytes_of(node) for node in graph.nodes if node.op is ops.CONSTANT))

    def fold_constants(node: Node) -> Node | Declined:
        if node.op.kind == "elementwise" and _unbroadcast_shape(node) != node.shape:
            return Declined("it is smaller to fold before broadcasting")
        folded = ops.fold(node) if node.op.kind == "view" else budget.fold(node)
        return Declined("it is not constant, or too large") if folded is node else folded

    return fold_constants


@rewrites(ops.DETACH)
def drop_detaching(node: Node) -> Node:
    """It only steers gradients, and they are all in the graph by now."""
    return node.inputs[0]


@rewrites(ops.DIMS)
def fold_fixed_sizes(node: Node) -> Node | Declined:
    values = ops.known(node)
    if values is None or not all(isinstance(size, int) for size in values.flat):
        return Declined("a size is symbolic")
    return ops.dims(values, node.dtype)


@rewrites(ops.RESHAPE, ops.BROADCAST)
def merge_repeated_views(node: Node) -> Node | Declined:
    """Only the last of two reshapes matters, or of two broadcasts."""
    (x,) = node.inputs
    if x.shape == node.shape:
        return x
    return node.with_inputs(x.inputs) if x.op is node.op else Declined("it stands alone")


@rewrites(ops.TRANSPOSE)
def merge_transposes(node: Node) -> Node | Declined:
    (x,), order = node.inputs, node.attrs["order"]
    if x.op is ops.TRANSPOSE:
        return ops.transpose(x.inputs[0], [x.attrs["order"][axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    return ops.reshape(x, node.shape) if moved == sorted(moved) else Declined("it moves elements")


@rewrites(ops.SLICE, ops.PAD, ops.REDUCE)
def drop_idle_operation(node: Node) -> Node | Declined:
    """If the shape stays, nothing was cut, added or combined, unless a slice reversed an axis."""
    (x,) = node.inputs
    if x.shape != node.shape or min(node.attrs.get("steps", ()), default=1) < 0:
        return Declined("it does something")
    return x


@rewrites(ops.CONCAT)
def drop_empty_pieces(node: Node) -> Node | Declined:
    axis = node.attrs["axis"]
    pieces = [piece for piece in node.inputs if piece.shape[axis] != 0] or node.inputs[:1]
    return ops.concat(pieces, axis) if len(pieces) < len(node.inputs) else Declined("none is empty")


@rewrites(ops.CONCAT)
def split_wide_concat(node: Node) -> Node | Declined:
    """A kernel has code and an argument for each piece, so very many are joined in stages."""
    pieces, axis = node.inputs, node.attrs["axis"]
    if len(pieces) <= MAX_CONCAT_PIECES:
        return Declined("it has few pieces")
    starts = range(0, len(pieces), PIECES_IN_A_STAGE)
    stages = [ops.concat(pieces[n : n + PIECES_IN_A_STAGE], axis) for n in starts]
    return ops.reshape(ops.concat(stages, axis), node.shape)


@rewrites(ops.GATHER)
def gather_before_casting(node: Node) -> Node | Declined:
    """Encoded weights then stay so, and only the rows that are picked get rounded."""
    table, *indices = node.inputs
    if table.op is not ops.CAST or table.inputs[0].op is not ops.DECODE:
        return Declined("its table is not a cast of encoded weights")
    return table.with_inputs([node.with_inputs([table.inputs[0], *indices])])


@rewrites(ops.GATHER)
def gather_one_as_slice(node: Node) -> Node | Declined:
    """One fixed index that is surely in range needs no check, and a slice is only a view."""
    data, index, *others = node.inputs
    axis, position = node.attrs["axis"], ops.uniform_value(index)
    if others or index.size != 1 or not isinstance(position, int):
        return Declined("the index is not one constant")
    size = data.shape[axis]
    if not prove_below(max(position, -position - 1), size):
        return Declined("the index may be out of range")
    start = position if position >= 0 else size + position
    return ops.reshape(ops.narrow(data, axis, start, 1), node.shape)


def _before_broadcast(node: Node) -> Node:
    return node.inputs[0] if node.op is ops.BROADCAST else node


def _unbroadcast_shape(node: Node) -> Shape:
    """The node's shape, with 1 for each axis along which all of its operands only repeat."""
    sources = [_before_broadcast(operand).shape for operand in node.inputs]
    return tuple(
        1 if all(n == 1 for n in ns) else size
        for size, *ns in zip(node.shape, *sources, strict=True)
    )


@rewrites(*SCALAR_OPS.values())
def compute_before_broadcasting(node: Node) -> Node | Declined:
    shape = _unbroadcast_shape(node)
    if shape == node.shape:
        return Declined("no axis only repeats")
    operands = [ops.broadcast_to(_before_broadcast(operand), shape) for operand in node.inputs]
    return ops.broadcast_to(node.with_inputs(operands), node.shape)


@rewrites(SCALAR_OPS["mul"], SCALAR_OPS["bit_and"])
def drop_multiplying_by_one(node: Node) -> Node | Declined:
    if node.op.name == "mul" or node.dtype == dtypes.bool_:
        for x, other in (node.inputs, node.inputs[::-1]):
            if ops.uniform_value(other) == 1:
                return x
    return Declined("neither operand is 1")


@rewrites(SCALAR_OPS["div"])
def divide_by_multiplying(node: Node) -> Node | Declined:
    """Only the reciprocal of a power of two is exact."""
    x, divisor = node.inputs[0], ops.uniform_value(node.inputs[1])
    if not isinstance(divisor, float):
        return Declined("the divisor is not one float")
    fraction, exponent = math.frexp(divisor)
    if abs(fraction) != 0.5 or abs(exponent) > 100:
        return Declined("the reciprocal is not exact")
    return x * (1 / divisor)


@rewrites(SCALAR_OPS["power"])
def spell_out_small_powers(node: Node) -> Node | Declined:
    x, exponent = node.inputs[0], ops.uniform_value(node.inputs[1])
    if exponent and exponent in range(1, MAX_POWER_MULTIPLIED + 1):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if exponent == -1 and dtypes.is_float(x.dtype):
        return 1 / x
    if exponent == 0.5:  # `power` differs from `sqrt` at -0.0 and at -inf
        return ops.where(ops.equal(x, -math.inf), math.inf, ops.absolute(ops.sqrt(x)))
    return Declined("the exponent is not a small constant")


@rewrites(ops.WHERE)
def pick_known_side(node: Node) -> Node | Declined:
    condition, a, b = node.inputs
    choice = ops.uniform_value(condition)
    return Declined("the condition varies") if choice is None else a if choice else b


@rewrites(ops.CONV, ops.POOL)
def absorb_padding(node: Node) -> Node | Declined:
    """A window's own padding takes no part, so only a pad of what changes nothing can move in."""
    x, *weights = node.inputs
    if x.op is not ops.PAD:
        return Declined("its input is not padded")
    neutral = ops.identity_of(node.attrs.get("combine", "add"), node.dtype)
    if x.attrs["value"] != neutral or x.attrs["pads"][:2] != ((0, 0), (0, 0)):
        return Declined("the padding would change the result")
    pairs = zip(node.attrs["pads"], x.attrs["pads"][2:], strict=True)
    pads = tuple((a + c, b + d) for (a, b), (c, d) in pairs)
    return node.with_inputs([x.inputs[0], *weights], pads=pads)
