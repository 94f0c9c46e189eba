"""The shapes of a model's inputs: what the file declares, and what the user pins."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence

from tensorkiln.errors import InputError
from tensorkiln.frontend.onnx.protos import ValueInfoProto, text
from tensorkiln.symbolic import Dim, Shape, Symbol, format_shape

Size = int | str | None  # a number, a name, or anything at all
Sizes = tuple[Size, ...]

_ANONYMOUS = ("", "?", "-1")
# Exporters write these, in either case, for any size that they don't know. Two need not be equal.
_PLACEHOLDERS = frozenset(
    {"none", "null", "nan", "unk", "unknown", "undefined", "dynamic", "any", "*", "_", "??"}
)


def input_shapes(
    values: Iterable[ValueInfoProto],
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[Size]],
    *,
    share_dim_names: bool = True,
) -> dict[str, Shape]:
    """The shape of each input whose rank is known. For a sequence, it is that of its tensors."""
    declared = {text(value.name): _declared_sizes(value) for value in values}
    _check_names("shapes", shapes, "input", declared)
    given = {name: tuple(map(_given_size, shape)) for name, shape in shapes.items()}
    every_shape = [*declared.values(), *given.values()]
    names = dict.fromkeys(n for shape in every_shape for n in shape or () if isinstance(n, str))
    _check_names("dims", dims, "dimension", names)

    meanings: dict[str, int | str] = {name: _given_number(size) for name, size in dims.items()}
    untied = {n for n in names if not share_dim_names or n.lower() in _PLACEHOLDERS} - {*dims}
    for name, sizes in declared.items():
        declared[name] = sizes and tuple(None if size in untied else size for size in sizes)
    for name, shape in given.items():
        declared[name] = _refine(name, declared[name], shape, meanings)

    def to_dim(size: Size, anonymous: str) -> Dim:
        meaning = None if size is None else _resolve(size, meanings)
        if isinstance(meaning, int):
            return meaning
        if meaning is not None and share_dim_names:
            return Symbol(meaning)
        while anonymous in names:
            anonymous += "'"
        return Symbol(anonymous)

    return {
        name: tuple(to_dim(size, f"{name}[{axis}]") for axis, size in enumerate(sizes))
        for name, sizes in declared.items()
        if sizes is not None
    }


def _check_names(keyword: str, given: Iterable[str], kind: str, known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            listed = ", ".join(f"'{other}'" for other in known) or "none"
            raise InputError(f"{keyword}= names '{name}', which is no {kind}. There are: {listed}.")


def _declared_sizes(value: ValueInfoProto) -> Sizes | None:
    declared = value.type
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    if not declared.tensor_type.HasField("shape"):
        return None
    sizes: list[Size] = []
    for dim in declared.tensor_type.shape.dim:
        if dim.HasField("dim_value"):
            sizes.append(dim.dim_value if dim.dim_value >= 0 else None)
        else:
            sizes.append(None if dim.dim_param in _ANONYMOUS else text(dim.dim_param))
    return tuple(sizes)


def _given_size(size: Size) -> Size:
    if size is None or size == -1 or size in _ANONYMOUS:
        return None
    return size if isinstance(size, str) else _given_number(size)


def _given_number(size: int) -> int:
    if not hasattr(size, "__index__") or not 0 <= size < 1 << 63:
        raise InputError(f"a size must be a whole number that isn't negative, not {size!r}")
    return operator.index(size)


def _resolve(size: int | str, meanings: Mapping[str, int | str]) -> int | str:
    while isinstance(size, str) and size in meanings:
        size = meanings[size]
    return size


def _refine(
    name: str, declared: Sizes | None, given: Sizes, meanings: dict[str, int | str]
) -> Sizes:
    """What is given for a named dimension goes into `meanings`, so it holds for every input.

    A name in the place of a fixed size frees it, since exporters fix whatever they weren't told
    about. Another number there is more likely a slip.
    """
    if declared is None:
        return given
    shown = [format_shape("?" if n is None else n for n in sizes) for sizes in (given, declared)]
    clash = f"shapes= gives '{name}' the shape {shown[0]}, but the model declares {shown[1]}"
    if len(declared) != len(given):
        raise InputError(f"{clash}.")
    for old, new in zip(declared, given, strict=True):
        if old is None or new is None or (isinstance(old, int) and isinstance(new, str)):
            continue
        was, now = _resolve(old, meanings), _resolve(new, meanings)
        if was == now:
            continue
        if isinstance(was, str):
            meanings[was] = now
        elif isinstance(now, str):
            meanings[now] = was
        elif isinstance(old, str):
            raise InputError(f"{clash}, where {old} is {was}.")
        else:
            raise InputError(f"{clash}.\n  To let a fixed size vary, give a name in its place.")
    return tuple(old if new is None else new for old, new in zip(declared, given, strict=True))
