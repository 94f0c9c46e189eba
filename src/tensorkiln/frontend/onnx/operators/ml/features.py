"""The steps of a pipeline that prepare features, and that name results."""

import math
from typing import Any, Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.frontend.onnx.operators import lookup
from tensorkiln.frontend.onnx.operators.casts import converted
from tensorkiln.frontend.onnx.operators.common import check_rank, like
from tensorkiln.frontend.onnx.operators.ml.scores import class_labels
from tensorkiln.frontend.onnx.operators.registry import (
    Floats,
    Ints,
    Strings,
    converts,
    forwards_attributes,
)
from tensorkiln.frontend.onnx.values import Map, Rows
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import product


def _per_feature(x: Node, values: Floats | Ints) -> Node:
    """One value for each feature, or one for all."""
    return like(x, ops.constant(values[0] if len(values) == 1 else values, x.dtype))


@converts("ai.onnx.ml.Scaler")
def scaler(x: Node, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Node:
    x = x if x.dtype == dtypes.float64 else ops.cast(x, dtypes.float32)
    return ops.cast((x - _per_feature(x, offset)) * _per_feature(x, scale), dtypes.float32)


@converts("ai.onnx.ml.Normalizer")
def normalizer(x: Node, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Node:
    x = ops.cast(x, dtypes.float32)
    if norm == "MAX":
        size = ops.reduce(x, "maximum", [-1])
    elif norm == "L1":
        size = ops.reduce(ops.absolute(x), "add", [-1])
    else:
        size = ops.sqrt(ops.reduce(x * x, "add", [-1]))
    return x / ops.where(ops.equal(size, 0), 1, size)


@converts("ai.onnx.ml.Imputer")
def imputer(
    x: Node,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Node:
    is_float = dtypes.is_float(x.dtype)
    imputed = imputed_value_floats if is_float else imputed_value_int64s
    replaced = replaced_value_float if is_float else replaced_value_int64
    check(bool(imputed), f"it has no values to impute for {x.dtype}")
    is_missing = ops.is_nan(x) if math.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(is_missing, _per_feature(x, imputed), x)


@converts("ai.onnx.ml.Binarizer")
def binarizer(x: Node, *, threshold: float = 0.0) -> Node:
    return ops.cast(ops.less(threshold, ops.cast(x, dtypes.float64)), x.dtype)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Node, indices: Node) -> Node:
    check_rank(x, at_least=1)
    rows = ops.unsqueeze(x, [0]) if x.rank == 1 else x
    return ops.gather(rows, [ops.reshape(indices, [indices.size])], -1)


@converts("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*inputs: Node, inputdimensions: Ints) -> Node:
    """Each input is cut, or filled with zeros, to its width."""
    check(len(inputs) == len(inputdimensions), "it needs one of inputdimensions for each input")
    pieces = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        shape = (x.shape[0], product(x.shape[1:])) if x.rank > 1 else (1, x.size)
        rows = ops.reshape(ops.cast(x, dtypes.float32), shape)
        pieces.append(ops.pad_or_crop(rows, [(0, 0), (0, width - shape[1])]))
    return ops.concat(pieces, 1)


@converts("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    x: Node, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Node:
    categories = class_labels(cats_int64s, cats_strings)
    numbers = ops.constant(np.arange(len(categories)))
    found = lookup.find(x, categories)
    if not zeros:
        # An unknown category has to fail the run, as an index that is out of range does.
        found = ops.gather(numbers, [ops.where(ops.less(found, 0), len(categories), found)])
    return ops.cast(ops.equal(ops.unsqueeze(found, [-1]), numbers), dtypes.float32)


@converts("ai.onnx.ml.CategoryMapper")
def category_mapper(
    x: Node,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Node:
    numbers, names = np.array(cats_int64s, np.int64), lookup.texts(cats_strings)
    if x.dtype == dtypes.string:
        return lookup.translate(x, names, numbers, default_int64)
    return lookup.translate(x, numbers, names, default_string)


@converts("ai.onnx.ml.LabelEncoder")
@forwards_attributes(category_mapper, without=["cats_int64s", "cats_strings"])
def label_encoder_by_position(x: Node, *, classes_strings: Strings, **attributes: Any) -> Node:
    positions = tuple(range(len(classes_strings)))
    return category_mapper(x, cats_int64s=positions, cats_strings=classes_strings, **attributes)


@converts("ai.onnx.ml.LabelEncoder", since=2)
def label_encoder(
    x: Node,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Floats | None = None,
    keys_int64s: Ints | None = None,
    keys_strings: Strings | None = None,
    keys_tensor: Array | None = None,
    values_floats: Floats | None = None,
    values_int64s: Ints | None = None,
    values_strings: Strings | None = None,
    values_tensor: Array | None = None,
) -> Node:
    keys = _the_one("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _the_one("values", values_floats, values_int64s, values_strings, values_tensor)
    default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        fits = default_tensor.size == 1 and default_tensor.dtype == values.dtype
        check(fits, f"default_tensor must be one {values.dtype}")
        default = default_tensor.item()
    return lookup.translate(x, keys, values, default)


def _the_one(
    name: str,
    floats: Floats | None,
    integers: Ints | None,
    strings: Strings | None,
    tensor: Array | None,
) -> Array:
    ways = (floats, np.float32), (integers, np.int64), (strings, object), (tensor, None)
    given = [np.array(values, dtype).ravel() for values, dtype in ways if values is not None]
    check(len(given) == 1, f"it needs its {name} in one attribute, not {len(given)}")
    return given[0]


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
    values = converted(x.values, _CAST_TO[cast_to])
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
