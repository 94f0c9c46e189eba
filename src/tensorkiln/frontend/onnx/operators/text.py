"""Operators on text and files. Python reads the characters, and generated code does the rest."""

from typing import Any, Literal

from tensorkiln import dtypes, ops, symbolic
from tensorkiln.dtypes import DType
from tensorkiln.frontend.onnx.operators import lookup
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.hostcalls.regex import compile_pattern
from tensorkiln.hostcalls.text import change_case
from tensorkiln.ops.nn import images
from tensorkiln.ops.type_rules import check

ASCII_LOCALES = ("C", "POSIX")


def _check_text(x: Node) -> None:
    check(x.dtype == dtypes.string, f"it takes strings, not {x.dtype}")


def cast_string(x: Node, dtype: DType) -> Node:
    """A cast from or to strings."""
    if x.dtype == dtype:
        return x
    if dtype == dtypes.string:
        plain = x if x.dtype in dtypes.NATIVE else ops.cast(x, dtypes.float32)
        return ops.host_call("format_numbers", plain, dtype=dtype, shape=x.shape)
    if "int" in dtype.name:
        bits = ops.host_call("parse_integers", x, dtype=dtypes.uint64, shape=x.shape)
        return ops.cast(bits, dtype)
    return ops.cast(ops.host_call("parse_floats", x, dtype=dtypes.float64, shape=x.shape), dtype)


@converts("StringConcat")
def string_concat(left: Node, right: Node) -> Node:
    _check_text(left)
    _check_text(right)
    shape = ops.broadcast_shapes(left.shape, right.shape)
    operands = (ops.broadcast_to(x, shape) for x in (left, right))
    return ops.host_call("join_strings", *operands, dtype=dtypes.string, shape=shape)


@converts("RegexFullMatch")
def regex_full_match(x: Node, *, pattern: str = "") -> Node:
    _check_text(x)
    compile_pattern(pattern)  # a bad one is the model's fault, so it must not wait for a run
    return ops.host_call("match_strings", x, dtype=dtypes.bool_, shape=x.shape, pattern=pattern)


def _cut(x: Node, filler: str, **rule: Any) -> Node:
    """The pieces of each string along a new last axis, which is as long as it has to be."""
    _check_text(x)
    most = ops.host_call("count_pieces", x, dtype=dtypes.int64, shape=(1,), **rule)
    shape = x.shape + ops.measure(most, low=0)
    return ops.host_call("cut_strings", x, dtype=dtypes.string, shape=shape, filler=filler, **rule)


@converts("StringSplit")
def string_split(x: Node, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Node, Node]:
    options = {"delimiter": delimiter, "maxsplit": maxsplit}
    counts = ops.host_call("count_splits", x, dtype=dtypes.int64, shape=x.shape, **options)
    return _cut(x, "", rule="split", **options), counts


@converts("com.microsoft.Tokenizer")
def tokenizer(
    x: Node,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> Node:
    check(bool(separators) != bool(tokenexp), "it needs either separators or tokenexp")
    check(mincharnum > 0, f"mincharnum can't be {mincharnum}")
    for pattern in (tokenexp, *separators):
        compile_pattern(pattern)
    options = {"pattern": tokenexp, "separators": separators, "shortest": mincharnum}
    return _cut(x, pad_value, rule="tokenize", mark=bool(mark), **options)


@converts("StringNormalizer")
def string_normalizer(
    x: Node,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: tuple[str, ...] = (),
) -> Node:
    _check_text(x)
    check(x.rank in (1, 2), f"it needs a row of strings, not {x.type}")
    ascii_only = locale in ASCII_LOCALES

    def recased(words: Node, upper: bool) -> Node:
        options = {"upper": upper, "ascii_only": ascii_only}
        return ops.host_call("change_case", words, dtype=x.dtype, shape=words.shape, **options)

    words = ops.reshape(x, x.shape[-1:])
    if stopwords:
        compared, unwanted = words, lookup.texts(stopwords)
        if not is_case_sensitive:
            compared = recased(words, upper=False)
            unwanted = lookup.texts(change_case(unwanted, upper=False, ascii_only=ascii_only))
        words = _without(words, ops.less(lookup.MISSING, lookup.find(compared, unwanted)))
    if case_change_action != "NONE":
        words = recased(words, upper=case_change_action == "UPPER")
    return ops.reshape(words, (1,) * (x.rank - 1) + words.shape)


def _without(words: Node, is_dropped: Node) -> Node:
    """If no word is left, one empty string takes their place."""
    kept = ops.reduce(ops.cast(ops.bit_not(is_dropped), dtypes.int64), "add", [0])
    (count,) = ops.measure(kept, low=0)
    order = ops.argsort(ops.cast(is_dropped, dtypes.int32), 0, count=count)
    blank = ops.broadcast_to(ops.constant("", dtypes.string), [symbolic.maximum(1 - count, 0)])
    return ops.concat([ops.gather(words, [order]), blank], 0)


@converts("ImageDecoder")
def image_decoder(file: Node, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB") -> Node:
    return images.decode(file, pixel_format)
