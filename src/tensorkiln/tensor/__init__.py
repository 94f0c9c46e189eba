"""A lazy tensor with NumPy's views and writes, gradients and a JIT.

A tensor is a *place*: a storage, or a view of one. A storage holds a *value*, which never changes.
An operation makes a value from others by a *recipe*, and a write gives the storage a new value.
Realizing joins the recipes into a graph, and overwrites old values that nothing reads any more.
"""

from tensorkiln.tensor.jitted import jit
from tensorkiln.tensor.modes import no_grad, strict_writes
from tensorkiln.tensor.tensor import Tensor
from tensorkiln.tensor.tracer import trace
from tensorkiln.tensor.variables import Variable

__all__ = ["Tensor", "Variable", "jit", "no_grad", "strict_writes", "trace"]
