"""What a user's kernel is given when it runs inside a model. Every index is checked."""

from collections.abc import Callable, Mapping

from tensorkiln import ops
from tensorkiln.backends.kernels.context import Context
from tensorkiln.graph import Node
from tensorkiln.graph.procedures import Procedure, Step
from tensorkiln.loops import Value
from tensorkiln.ops.user_kernels import Packed, sources


def kernel_arguments(k: Context) -> dict[Node, Value]:
    b, node = k.b, k.anchor
    procedure: Procedure = node.attrs["procedure"]
    given = dict(zip(procedure.group_counts, map(b.index, node.attrs["grid"]), strict=True))
    storage = procedure.storage
    for parameter, source in sources(procedure, node.attrs["shapes"]).items():
        if isinstance(source, Packed):
            start, shape = b.offset(k.output.pointer, source.start), source.shape
            given[parameter] = (
                start if start.dtype == parameter.dtype else b.pointer(start, parameter.dtype)
            )
        elif parameter in storage:
            shape = node.inputs[source].shape
            given[parameter] = k.locate(node.inputs[source], (0,) * len(shape))
        else:
            given[parameter] = k.load(node.inputs[source], ())
            continue
        given.update(zip(storage[parameter].shape, map(b.index, shape), strict=True))
    return given


def element_strides(k: Context) -> Mapping[Node, int]:
    procedure: Procedure = k.anchor.attrs["procedure"]
    return {x: k.anchor.dtype.itemsize // x.dtype.itemsize for x in procedure.written}


def check_numbers(k: Context) -> Callable[[Step, int], int | None]:
    storage = k.anchor.attrs["procedure"].storage

    def number(access: Step, axis: int) -> int | None:
        array = storage[access.operands[0]]
        index, size = access.operands[1 + axis], array.shape[axis]
        if index.op is size.op is ops.CONSTANT and 0 <= index.attrs["value"] < size.attrs["value"]:
            return None
        return k.check(k.anchor, f", for '{array.name}' at {access.line}")

    return number
