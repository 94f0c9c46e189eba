"""Makes up the inputs that the user didn't give."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tensorkiln as kiln
from tensorkiln import dtypes
from tensorkiln.cli.sizing import Role, Shapes, cached_length, choose_shapes, is_mask
from tensorkiln.dtypes import Array
from tensorkiln.signature import ANY_RANK, Port, Slot, input_slots

# Integers usually index a table whose size the model doesn't declare, so smaller ones are tried
# until it takes them.
INTEGER_LIMITS = (100, 10, 2, 1)
WORDS = ("clay", "glaze", "fire", "ash")


def complete_feeds(executable: kiln.Executable, given: dict[str, Any]) -> dict[str, Any]:
    """A value for each required input, the same ones each time. They have been seen to run."""
    image = executable._image
    slots = input_slots(image.inputs, image.interface)
    missing = [slot for slot in slots if slot.name not in given and slot.default is None]
    if not missing:
        executable.run(given)
        return given
    shapes = choose_shapes(image.inputs, image.requirements, _settled_shapes(slots, given))
    for limit in INTEGER_LIMITS:
        maker = _Maker(image.inputs, shapes, limit, np.random.default_rng(0))
        made = {slot.name: maker.value(slot) for slot in missing}
        try:
            executable.run(given | made)
        except kiln.InputError as error:
            refusal = error
        else:
            return given | made
    listed = ", ".join(f"'{slot.name}' {_extent(made[slot.name])}" for slot in missing[:3])
    more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
    raise kiln.InputError(
        f"{refusal}\n  Inputs that --input didn't give were made up: {listed}{more}."
    )


def _settled_shapes(slots: Sequence[Slot], given: Mapping[str, Any]) -> Shapes:
    tensors = (slot for slot in slots if slot.encoding == "tensor")
    arrays = {slot.ports[0]: given.get(slot.name, slot.default) for slot in tensors}
    return {port: array.shape for port, array in arrays.items() if array is not None}


def _extent(value: Any) -> str:
    return str(value.shape) if isinstance(value, np.ndarray) else f"of length {len(value)}"


@dataclass(frozen=True)
class _Maker:
    ports: Sequence[Port]
    shapes: Shapes
    limit: int
    rng: np.random.Generator

    def value(self, slot: Slot) -> Any:
        """An optional is never left empty."""
        if slot.encoding == "tensor":
            return self._array(slot, self.shapes[slot.ports[0]])
        length = self.shapes[slot.ports[1]][0]
        if slot.encoding == "map":
            keys = WORDS if slot.key_dtype == dtypes.string else range(length)
            return dict(zip(keys, self._array(slot, (len(keys),)).tolist(), strict=True))
        items = [self._array(slot, self._item_shape(slot)) for _ in range(length)]
        return items if slot.encoding == "packed" else items[0]

    def _item_shape(self, slot: Slot) -> tuple[int, ...]:
        """A size with a name is the same as in the inputs that are tensors."""
        named = {
            str(declared): size
            for port in self.ports
            for declared, size in zip(port.shape, self.shapes[port.name], strict=True)
        }
        sizes = ("",) if slot.shape == ANY_RANK else slot.shape
        return tuple(n if isinstance(n, int) else named.get(n, Role.LENGTH.value) for n in sizes)

    def _array(self, slot: Slot, shape: tuple[int, ...]) -> Array:
        port, past = Port(slot.name, slot.dtype, shape), cached_length(self.ports, self.shapes)
        try:
            values = _values(port, shape, past, self.limit, self.rng)
            return np.asarray(values, port.dtype, order="C")
        except (MemoryError, ValueError):  # NumPy raises the second if the bytes can't be counted
            raise kiln.InputError(f"'{port.name}' is too large to make up: {shape}") from None


def _values(
    port: Port, shape: tuple[int, ...], past: int, limit: int, rng: np.random.Generator
) -> Array:
    name, kind = port.name.lower(), port.dtype.kind
    if kind == "O":
        return rng.choice(WORDS, shape)
    if is_mask(port):
        return np.ones(shape, port.dtype)
    if kind == "b":
        return rng.integers(0, 2, shape)
    if kind not in "iu":
        # A lone number is a scale or a temperature, and may have to be positive.
        return np.ones(shape) if shape in ((), (1,)) else rng.standard_normal(shape, np.float32)
    if re.search("type|segment", name):
        return np.zeros(shape, port.dtype)
    if "position" in name and shape and limit > 1:
        return np.broadcast_to(past + np.arange(shape[-1]), shape)
    return rng.integers(0, limit, shape)
