"""What a kernel may ask about its thread, and how threads work together.

The translator calls these as it meets them. Each adds steps to the kernel that is being written.
"""

import math
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.graph.procedures import Space, Storage
from tensorkiln.lang import scalars
from tensorkiln.lang.containers import ArrayView, element_dtype, reinterpret
from tensorkiln.lang.scalars import Scalar, add, as_index, as_node, known_count, multiply
from tensorkiln.lang.source import Refusal, assigned_name
from tensorkiln.lang.ssa_builder import SsaBuilder, current_builder


def _builder(axis: int = 0) -> SsaBuilder:
    if (builder := current_builder()).group is None:
        raise Refusal("a vectorized function has no threads. Use @kernel")
    if known_count(axis, "an axis") > 2:
        raise Refusal(f"the axes are 0, 1 and 2, and there is no {axis}")
    return builder


def local_id(axis: int = 0) -> Any:
    """This thread's position in its group."""
    return Scalar(_builder(axis).local_ids[axis], True)


def group_id(axis: int = 0) -> Any:
    """This group's position in the grid."""
    return Scalar(_builder(axis).group_ids[axis], True)


def global_id(axis: int = 0) -> Any:
    """This thread's position among all of them."""
    return add(multiply(group_id(axis), group_size(axis)), local_id(axis))


def group_size(axis: int = 0) -> int:
    """How many threads a group has. It is a constant."""
    group = _builder(axis).group
    assert group
    return group[axis]


def group_count(axis: int = 0) -> Any:
    """How many groups the grid has."""
    return Scalar(_builder(axis).group_counts[axis], True)


def global_size(axis: int = 0) -> Any:
    """How many threads the grid has."""
    return multiply(group_count(axis), group_size(axis))


def wave_size() -> int:
    """How many threads can shuffle values among them. It is a constant: 32 or 64."""
    return _builder().wave


def lane_id() -> Any:
    """This thread's position in its wave."""
    axes = [axis for axis in (1, 2) if group_size(axis) > 1]
    position = local_id(0)
    for axis in axes:
        position = add(position, multiply(local_id(axis), math.prod(map(group_size, range(axis)))))
    return scalars.modulo(position, wave_size())


def _allocate(space: Space, builder: SsaBuilder, shape: Any, dtype: Any) -> Any:
    """A call that is translated again, as in a loop, gives the same array."""
    given = shape if isinstance(shape, tuple) else (shape,)
    sizes = tuple(known_count(size, f"each size of a {space} array") for size in given)
    element = element_dtype(dtype)
    key = (*builder.places, sizes, element)
    if key not in builder.arrays:
        handle, nodes = ops.parameter(dtypes.carrier(element)), tuple(map(as_index, sizes))
        builder.arrays[key] = Storage(
            assigned_name(builder.places) or space, space, handle, nodes, builder.line
        )
    return ArrayView.of(builder.arrays[key], element)


def shared(shape: int | tuple[int, ...], dtype: Any) -> Any:
    """An array that the threads of a group share. Its first contents are unspecified."""
    return _allocate("shared", _builder(), shape, dtype)


def local(shape: int | tuple[int, ...], dtype: Any) -> Any:
    """An array for this thread alone. Its first contents are unspecified."""
    return _allocate("local", current_builder(), shape, dtype)


def bitcast(value: Any, dtype: Any, source: Any = None) -> Any:
    """A number's bits as another dtype of its width. It is first converted to any `source`."""
    current_builder()
    return reinterpret(value, dtype, source)


def barrier() -> None:
    """Wait until all the threads of the group are here, and see what they have written."""
    _builder().emit("barrier")


def shuffle(value: Any, lane: Any) -> Any:
    """`value`, as that lane of the wave has it. The whole wave must make the call."""
    dtype, is_weak = scalars.kind_of(value)
    return Scalar(_builder().emit("shuffle", as_node(value), as_index(lane), gives=dtype), is_weak)


def _shuffle_within(value: Any, lane: Any) -> Any:
    is_inside = scalars.both(scalars.less(-1, lane), scalars.less(lane, wave_size()))
    return shuffle(value, scalars.choose(is_inside, lane, lane_id()))


def shuffle_up(value: Any, distance: Any) -> Any:
    """`value`, from the lane that is so far below. A lane that has none there keeps its own."""
    return _shuffle_within(value, scalars.subtract(lane_id(), distance))


def shuffle_down(value: Any, distance: Any) -> Any:
    """`value`, from the lane that is so far above. A lane that has none there keeps its own."""
    return _shuffle_within(value, add(lane_id(), distance))


def shuffle_xor(value: Any, mask: Any) -> Any:
    """`value`, from the lane `lane_id() ^ mask`."""
    return shuffle(value, scalars.exclusive(lane_id(), mask))


def _atomic(action: str, array: Any, index: Any, *values: Any, kinds: str = "iuf") -> Any:
    _builder()
    if not isinstance(array, ArrayView) or array.storage.space == "local":
        raise Refusal(f"atomic_{action} takes a global or shared array, and then an index")
    if array.dtype.kind not in kinds or array.dtype.itemsize < 4:
        wanted = "numbers" if "f" in kinds else "integers"
        raise Refusal(f"atomic_{action} needs {wanted} of 32 or 64 bits, not {array.dtype}")
    return Scalar(array.at(index).access(action, *(as_node(x, array.dtype) for x in values)))


def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Add to an element in one step. Like every atomic operation, it gives the old value."""
    return _atomic("add", array, index, value)


def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Lower an element to `value`, if it is above that."""
    return _atomic("min", array, index, value)


def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Raise an element to `value`, if it is below that."""
    return _atomic("max", array, index, value)


def atomic_and(array: Any, index: Any, value: Any) -> Any:
    """Clear the bits of an element that `value` lacks."""
    return _atomic("and", array, index, value, kinds="iu")


def atomic_or(array: Any, index: Any, value: Any) -> Any:
    """Set the bits of an element that `value` has."""
    return _atomic("or", array, index, value, kinds="iu")


def atomic_xor(array: Any, index: Any, value: Any) -> Any:
    """Flip the bits of an element that `value` has."""
    return _atomic("xor", array, index, value, kinds="iu")


def atomic_swap(array: Any, index: Any, value: Any) -> Any:
    """Replace an element."""
    return _atomic("swap", array, index, value)


def atomic_compare_swap(array: Any, index: Any, old: Any, new: Any) -> Any:
    """Replace an element with `new`, if it is `old`."""
    return _atomic("compare_swap", array, index, old, new, kinds="iu")
