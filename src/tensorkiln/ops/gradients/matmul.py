"""The gradients of matmul and attention, which are matmuls again."""

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops.gradients.reverse import differentiates, gradients
from tensorkiln.ops.nn.attention import weights_of
from tensorkiln.symbolic import product


@differentiates(ops.MATMUL)
def matmul(node: Node, g: Node, position: int) -> Node:
    a, b = node.inputs
    if position == 0:
        return ops.MATMUL(g, ops.swap_last(b))
    if b.rank == 2:  # it served every row of the batch
        a, g = (ops.reshape(x, (product(x.shape[:-1]), x.shape[-1])) for x in (a, g))
    if b.op is ops.TRANSPOSE and b.attrs["order"][-1] != b.rank - 1:
        # A layer's weights come transposed. This way their gradient is made as they lie in memory.
        return ops.swap_last(ops.MATMUL(ops.swap_last(g), a))
    return ops.MATMUL(ops.swap_last(a), g)


@differentiates(ops.ATTENTION)
def attention(node: Node, g: Node, position: int) -> Node:
    """The scores are computed again. Simplifying merges what the operands' gradients share."""
    operands = [ops.detach(x) for x in node.inputs]
    spelled_out = ops.MATMUL(weights_of(node, operands), operands[2])
    (result,) = gradients([spelled_out], [g], [operands[position]])
    return result or ops.full(operands[position].shape, 0, g.dtype)
