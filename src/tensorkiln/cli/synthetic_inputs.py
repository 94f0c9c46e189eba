"""Makes up the inputs that the user didn't give, at typical sizes that the model accepts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np

import tensorkiln as kiln
from tensorkiln import dtypes
from tensorkiln.binding import bind_sizes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.signature import ANY_RANK, Port, Slot, input_slots
from tensorkiln.symbolic import Atom, Condition, Dim, Symbol, evaluate, symbols_of

Sizes = dict[Atom, int]
Shapes = Mapping[str, tuple[int, ...]]

MAX_SIZE_TRIED = 2048
VALUES_PER_REPAIR = 3
MAX_REPAIRS = 500

# Integers usually index a table whose size the model doesn't declare, so smaller ones are tried
# until it takes them.
INTEGER_LIMITS = (100, 10, 2, 1)
WORDS = ("clay", "glaze", "fire", "ash")


class Role(Enum):
    """What a size seems to be for, and its typical value. The earlier ones are adjusted first."""

    MASK = 32
    CACHE = 8
    IMAGE = 224
    LENGTH = 16
    CHANNELS = 3
    BATCH = 1


def choose_shapes(
    ports: Sequence[Port], requirements: Sequence[Condition], given: Shapes
) -> dict[str, tuple[int, ...]]:
    """A shape for every input. Those that are `given` keep theirs."""
    known = [port for port in ports if port.name in given]
    fixed = bind_sizes(known, [given[port.name] for port in known], ())
    roles = _roles(ports)
    # What is given says what is typical: beside a batch of 4, other batches are 4 too.
    typical = {role: fixed[symbol] for symbol, role in roles.items() if symbol in fixed}
    free = {symbol: role for symbol, role in roles.items() if symbol not in fixed}
    guess = fixed | {symbol: typical.get(role, role.value) for symbol, role in free.items()}
    uncached = guess | {symbol: 0 for symbol, role in free.items() if role is Role.CACHE}

    ideal = [*requirements, *_conventions(ports)]
    for start, conditions in ((guess, ideal), (uncached, ideal), (guess, requirements)):
        if (sizes := _search(start, free, conditions)) is not None:
            return {port.name: tuple(evaluate(n, sizes) for n in port.shape) for port in ports}
    unmet = next(condition for condition in requirements if not _holds(condition, guess))
    raise InputError(
        f"No sizes were found that suit {unmet.reason}.\n"
        f"  Expected {unmet}. Choose them with --dim or --shape, or give the inputs with --input."
    )


def _roles(ports: Iterable[Port]) -> dict[Symbol, Role]:
    roles: dict[Symbol, Role] = {}
    for port in sorted(ports, key=is_mask):  # a size that a mask shares is not the mask's own
        for axis, size in enumerate(port.shape):
            if isinstance(size, Symbol):
                roles.setdefault(size, _role(port, axis, size.name.lower()))
    return roles


def _role(port: Port, axis: int, name: str) -> Role:
    rank = len(port.shape)
    if "batch" in name or (axis == 0 and rank > 1 and not re.search("seq|len|time", name)):
        return Role.BATCH
    if "channel" in name:
        return Role.CHANNELS
    if _is_cache(port):
        return Role.CACHE
    if rank == 4 and not is_mask(port):
        return Role.CHANNELS if axis == 1 and port.shape[3] not in (1, 3, 4) else Role.IMAGE
    if re.search("height|width", name):
        return Role.IMAGE
    return Role.MASK if is_mask(port) else Role.LENGTH


def is_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def _is_cache(port: Port) -> bool:
    return len(port.shape) >= 3 and bool(re.search("past|cache", port.name.lower()))


def cached_length(ports: Iterable[Port], shapes: Shapes) -> int:
    return next((shapes[port.name][-2] for port in ports if _is_cache(port)), 0)


def _conventions(ports: Sequence[Port]) -> list[Condition]:
    """An attention mask covers the cached tokens and the new ones.

    A model seldom requires this of its sizes. It just indexes the mask, and fails if that is short.
    """
    masks = [p for p in ports if is_mask(p) and len(p.shape) == 2 and "encoder" not in p.name]
    tokens = [p for p in ports if re.search("ids$|token|embeds$", p.name) and len(p.shape) >= 2]
    if not masks or not tokens:
        return []
    past: Dim = next((port.shape[-2] for port in ports if _is_cache(port)), 0)
    batch, new = tokens[0].shape[:2]
    return [
        Condition(size, "==", wanted, "an attention mask")
        for size, wanted in zip(masks[0].shape, (batch, past + new), strict=True)
    ]


def _search(
    guess: Sizes, free: dict[Symbol, Role], conditions: Sequence[Condition]
) -> Sizes | None:
    """Repair one unmet condition after another, depth first. No size is changed twice."""
    stack = [iter([(guess, free)])]
    for _ in range(MAX_REPAIRS):
        while (state := next(stack[-1], None)) is None:
            stack.pop()
            if not stack:
                return None
        sizes, movable = state
        unmet = next((condition for condition in conditions if not _holds(condition, sizes)), None)
        if unmet is None:
            return sizes
        stack.append(_repairs(unmet, sizes, movable))
    return None


def _repairs(
    unmet: Condition, sizes: Sizes, free: dict[Symbol, Role]
) -> Iterator[tuple[Sizes, dict[Symbol, Role]]]:
    """Sizes of one role move together if they can, which keeps an image square."""
    involved = symbols_of(unmet.left, unmet.right)
    suspects = [s for role in Role for s in free if free[s] is role and s in involved]
    families = [tuple(s for s in free if free[s] is free[suspect]) for suspect in suspects]
    sides = [evaluate(side, dict(sizes)) for side in (unmet.left, unmet.right)]
    for group in dict.fromkeys([*families, *((suspect,) for suspect in suspects)]):
        now = sizes[group[0]]
        nearest = sorted(range(1, MAX_SIZE_TRIED + 1), key=lambda value: abs(value - now))
        gap = abs(sides[0] - sides[1])
        values = dict.fromkeys([*nearest, now + gap, *(n for n in sides if n > 0), 0])
        changes = (sizes | dict.fromkeys(group, value) for value in values)
        rest = {symbol: role for symbol, role in free.items() if symbol not in group}
        for repaired in islice((x for x in changes if _holds(unmet, x)), VALUES_PER_REPAIR):
            yield repaired, rest


def _holds(condition: Condition, sizes: Sizes) -> bool:
    return condition.holds(dict(sizes))  # a copy, since evaluating notes its results there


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
        maker = _InputGenerator(image.inputs, shapes, limit, np.random.default_rng(0))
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
class _InputGenerator:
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
