"""Turns the Python arguments of a call into what the operator's schema asks for."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.frontend.onnx.operators import find_converter

_DTYPES_BY_NAME = {dtype.name: dtype for dtype in dtypes.SUPPORTED}
_DTYPES_BY_NAME |= {"string": dtypes.string, "float": dtypes.float32}  # as ONNX has it, not NumPy
_DTYPES_BY_TYPE = {
    f"tensor({TensorProto.DataType.Name(code_of(x)).lower()})": x
    for x in dtypes.SUPPORTED
    if code_of(x) in TensorProto.DataType.values()  # an older onnx lacks the newest types
}
_PLAIN_DTYPES = {"b": dtypes.bool_, "i": dtypes.int64, "f": dtypes.float32}


class UnknownOperatorError(UnsupportedError, AttributeError):
    """So that `hasattr(builder.op, name)` works."""


def as_dtype(given: Any) -> DType:
    """From a name, or from anything that NumPy takes for a dtype."""
    if isinstance(given, str) and given in _DTYPES_BY_NAME:
        return _DTYPES_BY_NAME[given]
    try:
        dtype = np.dtype("no dtype" if given is None else given)
    except TypeError:
        raise ModelError(f"{given!r} is not a dtype.") from None
    dtype = dtypes.string if dtype.kind in "OSUT" else dtype.newbyteorder("=")
    if dtype not in dtypes.SUPPORTED:
        raise UnsupportedError(f"Tensors of {dtype} are not supported.")
    return dtype


def is_plain(value: object) -> bool:
    """Whether it is made of Python's numbers, which have no dtype of their own."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """Without a dtype, Python's floats are float32 and its integers int64."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ModelError(f"A {type(value).__name__} can't be a constant: {error}") from None
    if array.dtype == object and not all(isinstance(x, str | bytes) for x in array.flat):
        raise ModelError(f"A constant must hold numbers or text, and this doesn't: {value!r:.80}")
    if dtype is None:
        plain = _PLAIN_DTYPES.get(array.dtype.kind) if is_plain(value) else None
        dtype = plain or as_dtype(array.dtype)
    if (dtype == dtypes.string) != (array.dtype.kind in "OSUT") and array.size:
        raise ModelError(f"{value!r:.80} can't be a constant of {dtype}.")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    is_exact = dtype == dtypes.string or "float" in dtype.name or np.array_equal(result, array)
    if not is_exact:
        raise ModelError(f"{value!r:.80} doesn't fit in {dtype}.")
    return result


class Schema:
    """What the standard says of an operator. It says nothing of some that have converters."""

    def __init__(self, op_type: str, domain: str, version: int) -> None:
        self.op_type, self.domain, self.version = op_type, domain, version
        self._schema: Any = None
        if defs.has(op_type, version, domain):
            self._schema = defs.get_schema(op_type, version, domain)
            return
        schemas = [x for x in defs.get_all_schemas_with_history() if x.domain == domain]
        if versions := [x.since_version for x in schemas if x.name == op_type]:
            fault = f"{op_type} needs opset {min(versions)}, and this builder has {version}."
            raise UnknownOperatorError(fault)
        if not find_converter(f"{domain}.{op_type}" if domain else op_type, version):
            where = f" in {domain}" if domain else ""
            guess = _guess(op_type, [x.name for x in schemas])
            raise UnknownOperatorError(f"There is no operator {op_type}{where}{guess}.")

    @property
    def min_outputs(self) -> int:
        return max(self._schema.min_output, 1) if self._schema else 1

    def check_counts(self, inputs: int, outputs: int) -> None:
        if self._schema and inputs > (most := self._schema.max_input):
            raise ModelError(f"{self.op_type} takes at most {most} inputs, not {inputs}.")
        most = self._schema.max_output if self._schema else outputs
        if not self.min_outputs <= outputs <= most:
            raise ModelError(f"{self.op_type} can't give {outputs} outputs.")

    def _formal(self, position: int) -> Any:
        formals = self._schema.inputs if self._schema else []
        return formals[min(position, len(formals) - 1)] if formals else None

    def _allowed(self, position: int) -> list[DType]:
        formal = self._formal(position)
        return [dtype for name, dtype in _DTYPES_BY_TYPE.items() if formal and name in formal.types]

    def _are_alike(self, first: int, second: int) -> bool:
        a, b = self._formal(first), self._formal(second)
        return bool(a and a.type_str == b.type_str and a.is_homogeneous and b.is_homogeneous)

    def plain_dtype(
        self, position: int, operands: Sequence[Any], typed: Mapping[int, DType]
    ) -> DType:
        """For Python's numbers: that of an operand that they must match, or else a fit one."""
        for other, dtype in typed.items():
            if self._are_alike(position, other):
                return dtype
        alike = (x for n, x in enumerate(operands) if n == position or self._are_alike(position, n))
        found = {as_array(x).dtype for x in alike if is_plain(x)}
        natural = dtypes.float32 if dtypes.float32 in found else as_array(operands[position]).dtype
        allowed = self._allowed(position)
        if natural in allowed or not allowed:
            return natural
        return next((x for x in (dtypes.int64, dtypes.float32) if x in allowed), allowed[0])

    def check_dtypes(self, typed: Mapping[int, DType]) -> None:
        """Some converters are more lenient than the standard, and other engines are not."""
        for position, dtype in typed.items():
            allowed, formal = self._allowed(position), self._formal(position)
            if allowed and dtype not in allowed:
                raise ModelError(
                    f"{self.op_type} can't take {dtype} as its input {formal.name}, "
                    f"only {', '.join(map(str, allowed))}."
                )
            other = next((n for n in typed if self._are_alike(position, n)), position)
            if typed[other] != dtype:
                raise ModelError(
                    f"{self.op_type}'s inputs {other} and {position} must have one dtype, "
                    f"but are {typed[other]} and {dtype}."
                )

    def attribute(self, name: str, value: Any) -> AttributeProto:
        kind = None
        if self._schema:
            if name not in (known := self._schema.attributes):
                if name in (names := [x.name for x in self._schema.inputs]):
                    raise ModelError(
                        f"{self.op_type}'s {name} is an operand in opset {self.version}. "
                        f"Give it by position, as in {self.op_type}({', '.join(names)})."
                    )
                guess = _guess(name, list(known))
                raise ModelError(f"{self.op_type} has no attribute '{name}'{guess}.")
            kind = int(known[name].type)
        try:
            attribute = helper.make_attribute(name, _coerced(value, kind), attr_type=kind)
        except (TypeError, ValueError, OverflowError):
            wanted = f" It takes {AttributeProto.AttributeType.Name(kind).lower()}." if kind else ""
            raise ModelError(f"{self.op_type}'s {name} can't be {value!r:.80}.{wanted}") from None
        return attribute


def _coerced(value: Any, kind: int | None) -> Any:
    match kind:
        case AttributeProto.TENSOR if not isinstance(value, TensorProto):
            return numpy_helper.from_array(as_array(value))
        case AttributeProto.INT if isinstance(value, str | type | np.dtype):  # as in `to="int8"`
            return code_of(as_dtype(value))
        case AttributeProto.FLOAT:
            return float(value)
        case AttributeProto.FLOATS:
            return [float(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _guess(name: str, candidates: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, candidates, n=1)
    return f" (did you mean {close[0]}?)" if close else ""
