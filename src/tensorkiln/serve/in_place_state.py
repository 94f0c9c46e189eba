"""Has a compiled model write a sequence's new state where the old one lies.

That serves a cache, of which a run changes only a part. Any other state is written whole, and the
output then simply becomes the next input.
"""

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.aliasing import is_shared
from tensorkiln.runtime.image import Image
from tensorkiln.runtime.runner.admission import Admission
from tensorkiln.serve.model_config import ModelConfig

GROWTH = 2  # of a cache's buffer once it is full, so that each element is moved about once


class InPlaceState:
    def __init__(self, config: ModelConfig, image: Image, admission: Admission) -> None:
        pairs = {(state.input_name, state.output_name) for state in config.sequence_batching.state}
        is_possible = not (image.interface or image.device_code)
        self._aliases = [x for x in image.aliases if is_possible and (x.input, x.output) in pairs]
        self._admission = admission
        # What a growing cache held is never touched.
        self.overwrites = any(alias.axis is None for alias in self._aliases)

    def buffers(self, inputs: dict[str, Array]) -> dict[str, Array] | None:
        """The run's `out`. A cache among the `inputs` that has no room to grow is moved first."""
        if not self._aliases:
            return None
        try:
            shapes, out = self._admission.output_shapes(inputs), {}
        except InputError:
            return None  # admitting the request will report it
        for alias in self._aliases:
            state, shape, axis = inputs[alias.input], shapes[alias.output], alias.axis
            if axis is None:
                out[alias.output] = state
            elif None not in shape and shape[axis] >= state.shape[axis]:
                buffer = _with_room(state, axis, shape[axis])
                inputs[alias.input] = buffer[tuple(map(slice, state.shape))]
                out[alias.output] = buffer[tuple(map(slice, shape))]
        return out or None


def _with_room(state: Array, axis: int, length: int) -> Array:
    """A buffer that starts with the state."""
    buffer = state.base
    if buffer is not None and is_shared(buffer, state, axis) and buffer.shape[axis] >= length:
        return buffer
    shape = (*state.shape[:axis], GROWTH * length, *state.shape[axis + 1 :])
    buffer = np.empty(shape, state.dtype)
    buffer[tuple(map(slice, state.shape))] = state
    return buffer
