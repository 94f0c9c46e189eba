"""The class that users see, put together from its parts."""

from collections.abc import Mapping
from typing import Any

from tensorkiln.api.program import Program
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.tensor import calling
from tensorkiln.tensor.arithmetic import Arithmetic
from tensorkiln.tensor.layers import Layers
from tensorkiln.tensor.movement import Movement
from tensorkiln.tensor.randomness import Randomness
from tensorkiln.tensor.reductions import Reductions
from tensorkiln.tensor.sharing import Sharing
from tensorkiln.tensor.training import Training


class Tensor(Arithmetic, Layers, Movement, Randomness, Reductions, Sharing, Training):
    """An array that is computed when it is needed, and always holds what NumPy's would."""

    def _call_program(self, program: Program, inputs: Mapping[str, Any]) -> Outputs:
        return calling.call(program, inputs, type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.numpy(), self._place.requires_grad)


def _restored(array: Any, requires_grad: bool | None) -> Tensor:
    return Tensor(array, requires_grad=requires_grad)
