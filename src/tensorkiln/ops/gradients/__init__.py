"""Reverse-mode differentiation. A gradient is more of the same graph, so it fuses like the rest.

Importing a family's module registers its rules.
"""

from tensorkiln.ops.detaching import detach
from tensorkiln.ops.gradients import (  # noqa: F401
    combining,
    convolution,
    elementwise,
    indexing,
    movement,
    pooling,
    products,
)
from tensorkiln.ops.gradients.reverse import gradients

__all__ = ["detach", "gradients"]
