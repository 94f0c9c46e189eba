"""Gives a model's inputs and outputs their ports, and slots that say what users see."""

from collections.abc import Iterable
from dataclasses import replace

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx import packed_sequences
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.protos import TypeProto
from tensorkiln.frontend.onnx.values import (
    Listed,
    Map,
    Maybe,
    Outlines,
    Packed,
    Rows,
    Tensor,
    Tensors,
    Unranked,
    Value,
    nodes_in,
    outlines_of,
)
from tensorkiln.graph import Node
from tensorkiln.signature import ANY_RANK, ROW_LENGTH, Encoding, Interface, Port, Sizes, Slot
from tensorkiln.symbolic import Dim, Shape, Symbol


class Ports:
    def __init__(self, names: Iterable[str]) -> None:
        """`names` are those of the user's values. Ports for parts of values must avoid them."""
        self.inputs: list[Port] = []
        self.outputs: dict[str, Node] = {}
        self._input_slots: list[Slot] = []
        self._output_slots: list[Slot] = []
        self._taken = set(names)

    @property
    def interface(self) -> Interface | None:
        slots = [*self._input_slots, *self._output_slots]
        if all(slot.is_tensor and slot.default is None for slot in slots):
            return None
        return Interface(tuple(self._input_slots), tuple(self._output_slots))

    def add_input(
        self, name: str, declared: TypeProto, shape: Shape | None, default: Array | None = None
    ) -> Value:
        """`shape` is that of the tensor, or of each tensor in a sequence."""
        value: Value
        if default is not None:
            default = default.copy()  # an executable keeps it, and must not view the model's file
            value = self._port(name, default.dtype, _shape_for(default, shape))
        elif _kind(declared) == "map":
            value = self._map_input(name, declared)
        elif _kind(declared) == "optional":
            content = self._content(name, declared.optional_type.elem_type, shape)
            value = Maybe(self._part(f"{name}.present", dtypes.bool_, ()), content)
        elif _kind(declared) != "tensor":
            value = self._content(name, declared, shape)
        elif shape is None:
            raise ModelError(f"its rank is unknown. Give its shape: shapes={{'{name}': (...)}}")
        else:
            value = self._port(name, _element_type(declared), shape)
        ports = [node.attrs["name"] for node in nodes_in([value])]
        slot = replace(_slot(name, value, ports), default=default)
        if slot.encoding == "packed" and shape is not None:
            slot = replace(slot, shape=_shown((shape,)))  # with the names that the model gives
        self._input_slots.append(slot)
        return value

    def _map_input(self, name: str, declared: TypeProto) -> Map:
        key, item = dtype_of(declared.map_type.key_type), declared.map_type.value_type
        keys = self._part(f"{name}.keys", key, (None,))
        return Map(keys, self._part(f"{name}.values", _element_type(item), keys.shape))

    def _content(self, name: str, declared: TypeProto, shape: Shape | None) -> Tensor | Tensors:
        """A name for a size binds nothing here: there may be many such tensors, or none."""
        dtype, is_sequence = _content_type(declared)
        outline = None if shape is None else tuple(n if isinstance(n, int) else None for n in shape)
        if outline is not None and not is_sequence:
            return self._part(f"{name}.value", dtype, outline)
        packed = Packed(
            self._part(f"{name}.elements", dtype, (None,)),
            self._part(f"{name}.table", dtypes.int64, (None if is_sequence else 1, ROW_LENGTH)),
            None if outline is None else (outline,),
        )
        return packed if is_sequence else Unranked(packed)

    def _part(self, name: str, dtype: DType, sizes: Iterable[Dim | None]) -> Node:
        name = self._unused(name)
        shape = (Symbol(f"{name}[{axis}]") if n is None else n for axis, n in enumerate(sizes))
        return self._port(name, dtype, tuple(shape))

    def _port(self, name: str, dtype: DType, shape: Shape) -> Node:
        self.inputs.append(Port(name, dtype, shape))
        return ops.graph_input(name, dtype, shape)

    def add_output(self, name: str, value: Value) -> None:
        if isinstance(value, Listed) and not value.items:
            value = packed_sequences.pack(value)  # a graph needs some output
        nodes = nodes_in([value])
        parts = (self._unused(f"{name}.{number}") for number in range(len(nodes)))
        ports = [name] if isinstance(value, Node) else list(parts)
        self.outputs.update(zip(ports, nodes, strict=True))
        self._output_slots.append(_slot(name, value, ports))

    def _unused(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _shape_for(default: Array, declared: Shape | None) -> Shape:
    """The declared shape, unless it is stale."""
    if declared is None or len(declared) != default.ndim:
        return default.shape
    pairs = zip(declared, default.shape, strict=True)
    return tuple(actual if isinstance(size, int) else size for size, actual in pairs)


def empty_optional(declared: TypeProto) -> Maybe:
    dtype, is_sequence = _content_type(declared)
    content = packed_sequences.empty(dtype) if is_sequence else packed_sequences.no_tensor(dtype)
    return Maybe(ops.constant(False), content)


def _kind(declared: TypeProto) -> str:
    kind = declared.WhichOneof("value")
    if kind is None:
        raise ModelError("it has no type")
    return str(kind).removesuffix("_type").replace("_", " ")


def _content_type(declared: TypeProto) -> tuple[DType, bool]:
    """The dtype of a tensor or a sequence, and whether it is a sequence."""
    is_sequence = _kind(declared) == "sequence"
    return _element_type(declared.sequence_type.elem_type if is_sequence else declared), is_sequence


def _element_type(declared: TypeProto) -> DType:
    if (kind := _kind(declared)) != "tensor":
        nested = " inside other values" if kind in ("sequence", "map", "optional") else ""
        raise UnsupportedError(f"{kind} values{nested}")
    return dtype_of(declared.tensor_type.elem_type)


_ENCODINGS: dict[type, Encoding] = {Listed: "listed", Packed: "packed", Unranked: "unranked"}


def _slot(name: str, value: Value, ports: list[str]) -> Slot:
    """`ports` has one for each of the value's nodes."""
    match value:
        case Node():
            return Slot(name, "tensor", tuple(ports), value.dtype)
        case Maybe():
            return replace(_slot(name, value.content, ports[1:]), presence=ports[0])
        case Map():
            return Slot(name, "map", tuple(ports), value.values.dtype, key_dtype=value.keys.dtype)
        case Rows():
            key = dtypes.string if isinstance(value.keys[0], str) else dtypes.int64
            dtype = value.matrix.dtype
            return Slot(name, "rows", tuple(ports), dtype, key_dtype=key, keys=value.keys)
    shape = _shown(outlines_of(value))
    return Slot(name, _ENCODINGS[type(value)], tuple(ports), value.dtype, shape)


def _shown(outlines: Outlines) -> Sizes:
    if not outlines or len(outlines) > 1:
        return ANY_RANK
    return tuple("?" if n is None else n if isinstance(n, int) else str(n) for n in outlines[0])
