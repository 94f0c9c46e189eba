"""Rewrites and analyses of the graph that suit every target."""

from tensorkiln.passes.attention_recognition import recognize_attention
from tensorkiln.passes.batch_independence import find_row_mixing
from tensorkiln.passes.legalize_dtypes import legalize_narrow_dtypes
from tensorkiln.passes.requantizing import quantize_early
from tensorkiln.passes.requirement_checks import restate_requirements
from tensorkiln.passes.simplification import simplify
from tensorkiln.passes.size_unification import unify_sizes
from tensorkiln.passes.softmax_recognition import decompose, recognize_softmax
from tensorkiln.passes.split_reductions import split_whole_reductions
