"""The operators of `ai.onnx.ml` that take or give dicts."""

from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.frontend.onnx.operators import find_converter
from tensorkiln.frontend.onnx.operators.registry import (
    NEWEST_OPSET,
    Ints,
    converts,
)
from tensorkiln.frontend.onnx.values import Map, Rows
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check

Strings = tuple[str, ...]

_CAST_TO = {"TO_FLOAT": dtypes.float32, "TO_INT64": dtypes.int64, "TO_STRING": dtypes.string}


@converts("ai.onnx.ml.ZipMap")
def zip_map(x: Node, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Rows:
    check(bool(classlabels_int64s) != bool(classlabels_strings), "it needs one list of labels")
    check(x.rank in (1, 2), f"it needs 1 or 2 dimensions, not {x.rank}")
    keys = classlabels_int64s or classlabels_strings
    return Rows(keys, ops.reshape(x, (x.shape[0] if x.rank == 2 else 1, len(keys))))


@converts("ai.onnx.ml.DictVectorizer")
def vectorize(x: Map, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> Node:
    words = string_vocabulary if x.keys.dtype == dtypes.string else int64_vocabulary
    check(len(words) > 0, f"it has no vocabulary for keys of {x.keys.dtype}")
    return ops.unsqueeze(_look_up(x, ops.constant(words, x.keys.dtype)), [0])


@converts("ai.onnx.ml.CastMap")
def cast_map(
    x: Map,
    *,
    cast_to: Literal["TO_FLOAT", "TO_INT64", "TO_STRING"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> Node:
    check(x.keys.dtype == dtypes.int64, f"its keys can't be {x.keys.dtype}")
    cast = find_converter("Cast", NEWEST_OPSET)
    assert cast is not None
    [values] = cast([x.values], {"to": code_of(_CAST_TO[cast_to])})
    if map_form == "SPARSE":
        return ops.unsqueeze(_look_up(Map(x.keys, values), ops.iota(max_map)), [0])
    return ops.unsqueeze(ops.gather(values, [ops.argsort(x.keys, 0)]), [0])


def _look_up(x: Map, wanted: Node) -> Node:
    """The value for each wanted key. A missing one finds position -1, where a blank is added."""
    matches = ops.equal(ops.unsqueeze(wanted, [1]), x.keys)
    candidates = ops.where(matches, ops.iota(x.keys.size), -1)
    found = ops.maximum(ops.reduce(candidates, "maximum", [1], keepdims=False), -1)
    blank = ops.constant([dtypes.blank(x.values.dtype)], x.values.dtype)
    return ops.gather(ops.concat([x.values, blank], 0), [found])
