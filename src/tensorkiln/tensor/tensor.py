"""The class that users see. Each base has one family of operations, and it adds gradients."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Self, cast

from tensorkiln import dtypes, ops
from tensorkiln.api.program import Program
from tensorkiln.errors import InputError
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.tensor import modes, program_call, promotion, sizes
from tensorkiln.tensor.arithmetic import Arithmetic
from tensorkiln.tensor.autograd import gradients_of
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.errors import DTypeError, UsageError
from tensorkiln.tensor.layers import Layers
from tensorkiln.tensor.lazy_values import History, LazyValue, apply, copy_of
from tensorkiln.tensor.places import Place, Storage
from tensorkiln.tensor.realization import realize
from tensorkiln.tensor.reductions import Reductions
from tensorkiln.tensor.writes import fitted, write


def _set_grad(place: Place, grad: Core | None) -> None:
    if trace := modes.tracing.get():
        trace.write_grad(place, grad)
    else:
        place.grad = grad


class Tensor(Layers, Arithmetic, Reductions):
    """An array that is computed when it is needed, and always holds what NumPy's would."""

    def _call_program(self, program: Program, inputs: Mapping[str, Any]) -> Outputs:
        return program_call.call(program, inputs, type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.numpy(), self._place.requires_grad)

    @property
    def grad(self) -> Self | None:
        """The sum of the gradients that `backward` has found for it. Set it to None to restart."""
        trace = modes.tracing.get()
        return cast(Self | None, trace.read_grad(self._place) if trace else self._place.grad)

    @grad.setter
    def grad(self, grad: Core | None) -> None:
        if grad is not None:
            if grad.dtype != self.dtype:
                raise DTypeError(f"the gradient of {self!r} can't be {grad!r}")
            if grad.ndim != self.ndim or not all(map(sizes.may_equal, grad._shape, self._shape)):
                raise InputError(f"the gradient of {self!r} can't be {grad!r}")
        _set_grad(self._place, grad)

    @staticmethod
    def no_grad() -> AbstractContextManager[None]:
        """Results that are made inside keep no history. It also serves as a decorator."""
        return modes.no_grad()

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> Self:
        """Add to the `grad` of each live float tensor that this one came from.

        Unless it has one element, `gradient` must say how much each of them counts.
        With `retain_graph`, history from flagged tensors lasts until the next `backward`.
        """
        seed, result = self._seed(gradient), self._read()
        is_flagged = result.passed_history is History.UNTIL_BACKWARD
        found = gradients_of(result, seed, keep_history=retain_graph)

        trace = modes.tracing.get()
        if not trace:
            # Gradients that nobody reads would otherwise pile up, each with all that it needs.
            realize([place.grad._place.storage.value for place in found if place.grad is not None])
        with modes.no_grad():
            for place, value in found.items():
                is_spare = is_flagged and not place.requires_grad
                earlier = trace.grad_to_add_to(place, is_spare) if trace else place.grad
                self._accumulate(place, earlier, value)
        return self

    def gradient(self, *targets: Core, gradient: Any = None) -> list[Self]:
        """What `backward` would add to each target's `grad`. No `grad` or history changes."""
        found = gradients_of(self._read(), self._seed(gradient), keep_history=True)
        for target in targets:
            if target._place not in found:
                raise UsageError(f"no gradient passes from {self!r} back to {target!r}")
        return [self._of(copy_of(found[x._place])).requires_grad_(False) for x in targets]

    def _seed(self, gradient: Any) -> LazyValue:
        if not dtypes.is_float(self.dtype):
            raise DTypeError(f"only floats have gradients, and this is {self!r}")
        if gradient is None and not all(sizes.may_equal(size, 1) for size in self._shape):
            raise UsageError(f"backward() needs a gradient for {self!r}, which is not one number")
        if not isinstance(gradient, Core):
            gradient = Core(1 if gradient is None else gradient, self.dtype)
        with modes.no_grad():
            return apply(lambda x: fitted(ops.cast(x, self.dtype), self._shape), gradient._read())

    def _accumulate(self, place: Place, earlier: Core | None, value: LazyValue) -> None:
        if earlier is None:
            grad = self._at(Storage(value, is_result=False))
            _set_grad(place, grad.requires_grad_(False))
        else:
            add = promotion.in_dtype(ops.add, earlier.dtype)
            write(earlier._place, apply(add, earlier._read(), value))


def _restored(array: Any, requires_grad: bool | None) -> Tensor:
    return Tensor(array, requires_grad=requires_grad)


# A pickle of `nn.Sequential(Tensor.relu)` names the class that defined the method. These did, once.
for _name in ("Activations", "Norms"):
    _module = ModuleType(f"tensorkiln.tensor.layers.{_name.lower()}")
    setattr(sys.modules.setdefault(_module.__name__, _module), _name, Layers)
