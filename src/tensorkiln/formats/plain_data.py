"""Python values as plain data. What JSON lacks is an object with one key, as in `{"dtype": …}`.

A reader builds only the classes in the table that it was given.
"""

import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes, symbolic
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.array_blobs import ArrayReader, ArrayWriter, dtype_name, named_dtype
from tensorkiln.runtime.image import Encoded
from tensorkiln.symbolic import Atom, Call, Derived, Dim, Expr, Symbol, derived_behind

Records = Mapping[type, Sequence[str]]  # the classes that may be saved, each with its fields

_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": symbolic.minimum,
    "max": symbolic.maximum,
    "broadcast": symbolic.broadcast,
}
_DOUBLE = struct.Struct(">d")


class Writer:
    """What is shared, as atoms are, goes into `shared` once, after all that it refers to."""

    def __init__(self, records: Records, arrays: ArrayWriter | None = None) -> None:
        self._records, self._arrays = records, arrays or ArrayWriter()
        self._shared: list[Any] = []
        self.numbers: dict[Any, int] = {}

    def encode(self, value: Any) -> Encoded:
        tree = {"value": self.write(value), "shared": self._shared}
        return Encoded(tree | {"unpackings": self._arrays.unpackings}, self._arrays.blobs)

    def write(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is bool or (kind is int and -(1 << 63) <= value < 1 << 64):
            return value
        if kind is tuple:
            return list(map(self.write, value))
        if kind is str and value.isascii():
            return value
        if kind in self._records:
            fields = self._records[kind]
            return {kind.__name__: {name: self.write(getattr(value, name)) for name in fields}}
        return self.write_other(value)

    def write_other(self, value: Any) -> Any:
        match value:
            case Expr():
                terms = value.sorted_terms()
                return {"size": [[self.write(n), *map(self._atom, atoms)] for atoms, n in terms]}
            case np.dtype():
                return {"dtype": dtype_name(value)}
            case np.ndarray() if value.dtype.kind in "OT":
                texts = list(map(_text, value.ravel().tolist()))
                return {"strings": {"shape": list(value.shape), "items": texts}}
            case np.ndarray():
                return {"array": self._arrays.write(value)}
            case str():
                return _text(value)
            case np.generic():
                return {"scalar": [dtype_name(value.dtype), value.tobytes().hex()]}
            case int():
                return {"integer": str(int(value))}
            case float():
                return value if math.isfinite(value) else {"float": _DOUBLE.pack(value).hex()}
            case bytes():
                return {"bytes": self._arrays.write(np.frombuffer(value, np.uint8))}
            case list():
                return {"list": list(map(self.write, value))}
            case Mapping():
                return {"map": [[self.write(key), self.write(x)] for key, x in value.items()]}
        raise UnsupportedError(f"a {type(value).__name__} can't be saved")

    def _atom(self, atom: Atom) -> int:
        if atom not in self.numbers:
            for each in dict.fromkeys([*derived_behind(atom, self.numbers.__contains__), atom]):
                self.share(each, self.describe_atom(each))
        return self.numbers[atom]

    def describe_atom(self, atom: Atom) -> dict[str, Any]:
        if isinstance(atom, Call):
            return {"call": self.write((atom.function, atom.left, atom.right))}
        if isinstance(atom, Derived):
            return {"derived": self.write(atom.formula)}
        assert isinstance(atom, Symbol)
        return {"symbol": self.write((atom.name, *atom.bounds, atom.limit))}

    def share(self, thing: Any, description: Any) -> None:
        self.numbers[thing] = len(self._shared)
        self._shared.append(description)


def _text(value: object) -> Any:
    """Neither format can hold a lone surrogate, which stands for a byte that wasn't UTF-8."""
    if not isinstance(value, str):
        raise UnsupportedError(f"an array of objects must hold str, not {type(value).__name__}")
    try:
        return value.encode().decode()
    except UnicodeEncodeError:
        return {"text": value.encode(errors="surrogatepass").hex()}


class Reader:
    """Data that makes no sense may raise any exception, so use it within `decoding`."""

    def __init__(self, records: Records, encoded: Encoded) -> None:
        self._tree = encoded.tree
        self._records = {kind.__name__: (kind, set(fields)) for kind, fields in records.items()}
        self._arrays = ArrayReader(encoded.blobs, encoded.tree["unpackings"])
        self._shared: list[Any] = []

    def decode(self) -> Any:
        for description in self._tree["shared"]:
            self._shared.append(self.read(description))
        return self.read(self._tree["value"])

    def shared(self, number: int, kind: type) -> Any:
        if not (0 <= number < len(self._shared) and isinstance(self._shared[number], kind)):
            raise ValueError(f"item {number} is no {kind.__name__}, or is used before it is made")
        return self._shared[number]

    def read(self, data: Any) -> Any:
        if type(data) is list:
            return tuple(map(self.read, data))
        if type(data) is not dict:
            return data
        ((tag, body),) = data.items()
        if tag not in self._records:
            return self.read_other(tag, body)
        kind, fields = self._records[tag]
        if unknown := body.keys() - fields:
            raise ValueError(from_a_later_release(f"field {tag}.{min(unknown)}"))
        return kind(**{name: self.read(value) for name, value in body.items()})

    def read_other(self, tag: str, body: Any) -> Any:
        match tag:
            case "size":
                return symbolic.total(self._term(*term) for term in body)
            case "symbol":
                name, low, high, limit = self.read(body)
                if not isinstance(name, str) or not low <= high or limit is not None:
                    raise ValueError(f"no symbol can be {name!r}, from {low} to {high}")
                return Symbol(name, low, high, limit)
            case "call":  # it is simplified afresh, so its bounds are never taken on trust
                function, left, right = self.read(body)
                return _FUNCTIONS[function](left, right)
            case "derived":
                return symbolic.derived(self.read(body))
            case "dtype":
                return named_dtype(body)
            case "array":
                return self._arrays.read(body)
            case "strings":
                items = self.read(body["items"])
                if not all(isinstance(item, str) for item in items):
                    raise ValueError("an array of strings holds something else")
                return np.array(items, dtypes.string).reshape(body["shape"])
            case "text":
                return bytes.fromhex(body).decode(errors="surrogatepass")
            case "scalar":
                return np.frombuffer(bytes.fromhex(body[1]), named_dtype(body[0]))[0]
            case "integer":
                return int(body)
            case "float":
                return _DOUBLE.unpack(bytes.fromhex(body))[0]
            case "bytes":
                return self._arrays.read(body).tobytes()
            case "list":
                return list(self.read(body))
            case "map":
                return dict(self.read(body))
        raise ValueError(from_a_later_release(f"kind of value {tag!r}"))

    def _term(self, factor: Any, *atoms: int) -> Dim:
        factors = [operator.index(self.read(factor)), *(self.shared(n, object) for n in atoms)]
        if not all(isinstance(size, int | Expr) for size in factors):
            raise ValueError("a size is made of something other than sizes")
        return symbolic.product(factors)


def from_a_later_release(what: str) -> str:
    return f"this release has no {what}. If a newer one saved the file, upgrade tensorkiln"
