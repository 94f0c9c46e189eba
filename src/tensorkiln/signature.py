"""What a program takes and gives.

The compiler sees only tensors, at *ports*. Where users see something else, such as a list, an
`Interface` says which ports make up each of their values.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tensorkiln.dtypes import Array, DType
from tensorkiln.symbolic import Atom, Condition, Dim, Shape, format_shape, substitute, symbols_of

Kind = Literal["tensor", "sequence", "map", "sequence of maps"]
Sizes = tuple[int | str, ...]

ANY_RANK: Sizes = ("...",)

# Tensors of any shapes travel as one run of elements and an int64 table with a row for each:
# where its elements start, its rank, and its sizes, filled up with ones.
MAX_PACKED_AXES = 8
START, RANK, SIZES = range(3)
ROW_LENGTH = SIZES + MAX_PACKED_AXES


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output, as users see it. A size that varies is a string, such as "batch".

    A sequence is a list of arrays, each with this dtype and shape. A map is a dict from `key_dtype`
    to `dtype`. An `optional` value may be None. The shape is `("...",)` if even the rank varies.
    """

    name: str
    dtype: DType
    shape: Sizes
    kind: Kind = "tensor"
    optional: bool = False
    key_dtype: DType | None = None

    @property
    def type(self) -> str:
        """All but the shape, in words: "float32", or "optional sequence of int64"."""
        words = str(self.dtype)
        if self.key_dtype is not None:
            words = f"{self.kind} from {self.key_dtype} to {words}"
        elif self.kind != "tensor":
            words = f"{self.kind} of {words}"
        return f"optional {words}" if self.optional else words

    def __str__(self) -> str:
        return f"{self.name}: {self.type} {format_shape(self.shape)}"


@dataclass(frozen=True)
class Port:
    """An input or an output, with its sizes as expressions."""

    name: str
    dtype: DType
    shape: Shape

    @property
    def spec(self) -> TensorSpec:
        sizes = tuple(size if isinstance(size, int) else str(size) for size in self.shape)
        return TensorSpec(self.name, self.dtype, sizes)


Encoding = Literal["tensor", "unranked", "listed", "packed", "map", "rows"]

_KINDS: dict[Encoding, Kind] = {
    "tensor": "tensor",
    "unranked": "tensor",
    "listed": "sequence",
    "packed": "sequence",
    "map": "map",
    "rows": "sequence of maps",
}


@dataclass(frozen=True)
class Slot:
    """One of the user's values, and the ports that carry it. By its `encoding`, they are:

    - "tensor": the tensor itself.
    - "listed": each tensor of a sequence.
    - "packed": the elements and the table of a sequence.
    - "unranked": the same, for one tensor whose rank isn't known until the model runs.
    - "map": the keys and the values.
    - "rows": a matrix. Each row is a map, with the `keys`.

    If it is optional, `presence` names a bool port that says whether the others mean anything.
    An input with a `default` may be left out. `shape` is for what its ports' shapes don't show.
    """

    name: str
    encoding: Encoding
    ports: tuple[str, ...]
    dtype: DType
    shape: Sizes = ()
    presence: str | None = None
    key_dtype: DType | None = None
    keys: tuple[int | str, ...] = ()
    default: Array | None = field(default=None, compare=False)

    @property
    def is_tensor(self) -> bool:
        """Whether its one port is all there is to it. That port has the slot's own name."""
        return self.encoding == "tensor" and self.presence is None


@dataclass(frozen=True)
class Interface:
    """Only a model that has something other than required tensors has one."""

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


def input_slots(ports: Sequence[Port], interface: Interface | None) -> tuple[Slot, ...]:
    """Every input that can be given, for code that treats all models alike."""
    if interface is not None:
        return interface.inputs
    return tuple(Slot(port.name, "tensor", (port.name,), port.dtype) for port in ports)


def with_forced_sizes(ports: Sequence[Port], requirements: Iterable[Condition]) -> list[Port]:
    """The ports, with a number for each size that has the same value in every run that succeeds.

    A file may only name a cache's head size, yet callers allocate the first cache from its shape.
    """
    zeros = [need.left - need.right for need in requirements if need.relation == "=="]
    forced: dict[Atom, Dim] = {}
    while roots := {symbol: root for zero in zeros for symbol, root in _root_of(zero).items()}:
        forced |= roots
        zeros = [substitute(zero, roots) for zero in zeros]
    return [replace(x, shape=tuple(substitute(n, forced) for n in x.shape)) for x in ports]


def _root_of(zero: Dim) -> dict[Atom, Dim]:
    """The size that solves `zero == 0`, if that is linear in its only symbol."""
    if len(symbols := symbols_of(zero)) != 1:
        return {}
    [symbol] = symbols
    rest = substitute(zero, {symbol: 0})
    slope = substitute(zero, {symbol: 1}) - rest
    is_linear = slope != 0 and zero == slope * symbol + rest
    if not (is_linear and isinstance(rest, int) and isinstance(slope, int)):
        return {}
    root, remainder = divmod(-rest, slope)
    return {} if remainder or root < 0 else {symbol: root}


def input_specs(ports: Sequence[Port], interface: Interface | None) -> list[TensorSpec]:
    """The inputs that have no default."""
    if interface is None:
        return [port.spec for port in ports]
    return specs_of([slot for slot in interface.inputs if slot.default is None], ports)


def output_specs(ports: Sequence[Port], interface: Interface | None) -> list[TensorSpec]:
    if interface is None:
        return [port.spec for port in ports]
    return specs_of(interface.outputs, ports)


def specs_of(slots: Sequence[Slot], ports: Sequence[Port]) -> list[TensorSpec]:
    shapes = {port.name: port.spec.shape for port in ports}
    return [
        TensorSpec(
            slot.name,
            slot.dtype,
            shapes[slot.ports[0]] if slot.encoding == "tensor" else slot.shape,
            _KINDS[slot.encoding],
            slot.presence is not None,
            slot.key_dtype,
        )
        for slot in slots
    ]


def with_rows(inputs: Sequence[Port]) -> list[Port]:
    """The inputs that a batch lengthens. Its rows share the others, such as a scalar.

    Beside a batch that is symbolic, so is any input whose shape is fixed.
    """
    varying = [port for port in inputs if not all(isinstance(n, int) for n in port.shape)]
    is_symbolic = any(not isinstance(port.shape[0], int) for port in varying)
    return varying if is_symbolic else [port for port in inputs if port.shape]
