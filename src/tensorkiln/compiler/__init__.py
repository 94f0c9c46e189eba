"""Puts the stages together: from a graph to an image that the runtime can load."""

from tensorkiln.compiler.pipeline import Progress, compile_graph, fused_graph, loop_functions
from tensorkiln.compiler.target_lookup import find_target
