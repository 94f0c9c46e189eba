"""A matmul or a convolution, seen as a batch of matrix multiplications."""

from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.graph import Node, unflatten
from tensorkiln.symbolic import Dim, Shape, product


@dataclass(frozen=True)
class Gemm:
    """A convolution's batch is its groups, its rows are pixels, and its columns are channels."""

    node: Node
    batch: Shape
    row_shape: Shape  # one right matrix serves all of these
    columns: Dim

    @classmethod
    def of(cls, node: Node) -> "Gemm":
        right = node.inputs[1].shape
        if node.op is ops.CONV:
            return cls(node, right[:1], (node.shape[0], *node.shape[2:]), right[1])
        return cls(node, right[:-2], node.shape[len(right) - 2 : -1], node.shape[-1])

    @property
    def rows(self) -> Dim:
        return product(self.row_shape)

    def index(self, item: Shape, row: Dim, column: Dim) -> Shape:
        """The node's own index of a sum."""
        position = unflatten(row, self.row_shape)
        if self.node.op is ops.CONV:
            return (position[0], item[0] * self.columns + column, *position[1:])
        return (*item, *position, column)
