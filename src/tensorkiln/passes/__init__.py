"""Rewrites of the graph. Those up to `recognize` suit every target; the rest are for one."""

from tensorkiln.passes.algorithms import choose_algorithms, keep_four_bit_weights
from tensorkiln.passes.appending import leave_room
from tensorkiln.passes.attention import recognize_attention
from tensorkiln.passes.bands import feed_by_bands
from tensorkiln.passes.carriers import use_carriers
from tensorkiln.passes.composites import decompose, recognize_softmax
from tensorkiln.passes.fusion import fuse
from tensorkiln.passes.layouts import choose_layouts
from tensorkiln.passes.overwriting import write_in_place
from tensorkiln.passes.requirements import restate_requirements
from tensorkiln.passes.rows import find_row_mixing
from tensorkiln.passes.simplification import simplify
from tensorkiln.passes.sizes import unify_sizes
from tensorkiln.passes.totals import split_totals

__all__ = [
    "choose_algorithms",
    "choose_layouts",
    "decompose",
    "feed_by_bands",
    "find_row_mixing",
    "fuse",
    "keep_four_bit_weights",
    "leave_room",
    "recognize_attention",
    "recognize_softmax",
    "restate_requirements",
    "simplify",
    "split_totals",
    "unify_sizes",
    "use_carriers",
    "write_in_place",
]
