"""Reverse-mode differentiation. A gradient is more of the same graph, so it fuses like the rest.

Importing a family's module registers its rules.
"""

from tensorkiln.ops.gradients import contractions, elementwise, movement, pooling, reductions
from tensorkiln.ops.gradients.reverse import gradients
from tensorkiln.ops.markers import detach
