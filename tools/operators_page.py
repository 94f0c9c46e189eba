"""Writes docs/reference/operators.md from the table of converters and ONNX's schemas.

python tools/operators_page.py
"""

import inspect
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from onnx import defs

from tensorkiln import dtypes
from tensorkiln.frontend.onnx import element_types, importer, initializers, scope, wire
from tensorkiln.frontend.onnx.functions import StandardFunction
from tensorkiln.frontend.onnx.operators import (
    all_converters,
    find_converter,
    gguf,
)
from tensorkiln.frontend.onnx.operators.registry import NEWEST_OPSET, Converter
from tensorkiln.ops import folding, pooling
from tensorkiln.ops.nn import grid_sample
from tensorkiln.signature import MAX_PACKED_AXES

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "operators.md"
FAILURES = Path(__file__).with_name("conformance_failures.toml")

_FIXED_WEIGHTS = "The shape of the weights must be fixed"
_FREE_KERNEL = "A kernel is slower if neither the weights nor `kernel_shape` fix its size"
_FEW_AXES = f"At most {grid_sample.MAX_SPATIAL_AXES} spatial axes"
_PACKED_FORMATS = ", ".join(f"`{name.removeprefix('gguf:')}`" for name in gguf._FORMATS)

# What converters refuse that their signatures don't show.
NOTES = {
    "CausalConvWithState": _FIXED_WEIGHTS,
    "Conv": _FREE_KERNEL,
    "ConvTranspose": _FREE_KERNEL,
    "DeformConv": _FEW_AXES,
    "DequantizePacked": f"Only these GGUF formats: {_PACKED_FORMATS}",
    "GatherND": "The last size of the indices [decides a rank](#operands-given-at-run-time)",
    "GridSample": _FEW_AXES,
    "MaxPool": f"Indices only for windows of up to {pooling.MAX_INDEXED_TAPS} elements",
    "Resize": "A scale given at run time must be below 65536",
    "Squeeze": "Without `axes`, a symbolic size makes the [rank vary](../guides/control-flow.md)",
    "com.microsoft.Attention": "No `past_sequence_length`",
    "com.microsoft.CausalConvWithState": _FIXED_WEIGHTS,
    "com.microsoft.GroupQueryAttention": "No float8 cache",
    "com.microsoft.MultiHeadAttention": "No `cache_indirection`",
    "com.microsoft.QMoE": "As in ONNX Runtime's CPU provider, the router's shares are always "
    "normalized, except with 3 bits. Tokens are never rounded to 8 bits",
}

INTRODUCTION = """\
# Operators

<!-- Written by tools/operators_page.py. -->

tensorkiln reads opsets 1 to {newest}, and gives each operator the meaning that it had at the
model's opset. A newer one loads with a warning. The experimental operators that ONNX Runtime still
runs, such as ImageScaler, work too. A model with anything else is refused when it is read, with an
`UnsupportedError` that lists every cause.

`is_test` is ignored. Before opset 12 Dropout drops nothing, and before opset 14 BatchNormalization
trains if it has more than one output.

The types of elements are {types}. Complex numbers are not supported.

## Operands given at run time

Shapes, axes, bounds, steps, pads, repeats, lengths, scales and sizes may be inputs, or be computed
from data. A value that makes no sense, such as a step of 0 or a repeated axis, fails that run with
an `InputError`. Constants give faster code.

The *length* of some lists decides a rank: the shape given to Reshape, Expand or ConstantOfShape,
and the axes given to Squeeze, Unsqueeze or a reduction without `keepdims`. If it comes from data,
the [rank varies](../guides/control-flow.md). If it follows from an input's shape, pin that with
`dims=` or `shapes=`, or use the [ONNX Runtime interface](../migration/onnxruntime.md), which
compiles each case.

A size that is cast to float, scaled by a simple fraction, rounded and cast back stays symbolic. A
run fails if it grows too large for the float to hold exactly, which for float32 is past 2^24.

## Sizes with a special meaning

A dimension named `?`, `None`, `unk`, `*` or the like is tied to no other.

A Slice's end of 2^31 - 1 is the end of the axis, however long, as in ONNX Runtime. So is an int32
bound at either extreme. Every other bound counts as it is written.

A piece of length 0 in Concat need not match the others, if that length is fixed or its other sizes
come from data. Otherwise it must.

A 0 in Reshape's shape copies the operand's size if it is a constant or data. So does a size of an
unrelated tensor, if it stands beside a -1 or data decided it. Any other computed 0 is taken as a
size. The run then fails, unless the operand is empty and the shape has no -1.

These exceptions keep the sizes in exported transformers simple. Pinning the inputs' shapes removes
them, which the [ONNX Runtime interface](../migration/onnxruntime.md) does by itself when a run
needs it.

## Attention

Attention, MultiHeadAttention, GroupQueryAttention and Tensor's `scaled_dot_product_attention` all
become one operator. Causality, a sliding window and the number of keys in use are explicit in it,
so they need no mask in memory, and kernels skip the keys that they hide. Any other mask is added to
the scores.

Attention that is spelled out as two products around a softmax is recognized. Its mask counts as
causal if that can be proved from the graph, which a mask that is an input can't be. A key/value
cache can be [updated in place](../guides/in-place.md).

## Limits

These keep a small file from exhausting memory or time as it is read.

| What | Limit |
| --- | --- |
| Nesting of subgraphs and functions | {nesting} deep |
| Nesting of protobuf messages | {messages} deep |
| Nodes made from functions and loop bodies | {inlined:,} |
| Axes of a stored tensor | {axes} |
| Axes of a tensor whose rank varies, or in a sequence whose length does | {packed_axes} |
| Copies of nodes for ranks that vary | {copies} |
| What making sparse tensors dense adds, in all | {sparse} GiB |
| Constant folding, in all | {allowance} MiB, and {per_byte} bytes for each byte of weights |
| Constant folding, one node | {one_fold:,} elements, or its operands' (a pad: {pad} times that) |

What is too large to fold is computed when the model runs.
"""


def introduction() -> str:
    return INTRODUCTION.format(
        newest=NEWEST_OPSET,
        types=", ".join(
            "string" if x.kind in "OT" else x.name
            for x in sorted(dtypes.SUPPORTED, key=element_types.code_of)
        ),
        nesting=scope.MAX_NESTING_DEPTH,
        messages=wire.MAX_MESSAGE_DEPTH,
        inlined=importer.MAX_INLINED_NODES,
        axes=initializers.MAX_AXES,
        packed_axes=MAX_PACKED_AXES,
        copies=importer.MAX_COPIES_FOR_RANKS,
        sparse=initializers.MAX_SPARSE_GROWTH >> 30,
        allowance=folding.FOLDING_ALLOWANCE >> 20,
        per_byte=folding.ALLOWANCE_PER_STORED_BYTE,
        one_fold=folding.MAX_NEW_ELEMENTS,
        pad=folding.MAX_GROWTH_BY_PADDING,
    )


def schemas_by_name() -> dict[str, list[Any]]:
    """Every version of each operator, oldest first."""
    history = defaultdict(list)
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        history[name].append(schema)
    return history


def gaps(converter: Converter, schema: Any) -> Iterable[str]:
    """What one version of an operator has that its converter doesn't take."""
    parameters = inspect.signature(converter.function).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    unknown = schema.attributes.keys() - keywords - {*converter.ignored}
    yield from (f"No attribute `{name}`" for name in sorted(unknown))
    if all(each.kind is not each.VAR_POSITIONAL for each in parameters):
        missing = schema.inputs[len(parameters) - len(keywords) :]
        yield from (f"No input `{operand.name}`" for operand in missing)


def choices(converters: Sequence[Converter]) -> Iterable[str]:
    """The values of those attributes that take only a few."""
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for converter in converters:
        for name, parameter in inspect.signature(converter.function).parameters.items():
            if get_origin(parameter.annotation) is Literal:
                values[name] |= dict.fromkeys(map(str, get_args(parameter.annotation)))
    return (f"`{name}`: {', '.join(filter(None, each))}" for name, each in values.items())


def section(domain: str, names: Sequence[str], history: dict[str, list[Any]]) -> str:
    whole, by_body, missing, rows = [], [], [], []
    for name in names:
        short, schemas = name.rpartition(".")[2], history.get(name, [])
        if name not in all_converters():
            has_body = StandardFunction.find(short, schemas[-1].since_version, domain)
            (by_body if has_body else missing).append(short)
            continue
        pairs = [(find_converter(name, s.since_version), s) for s in schemas if not s.deprecated]
        lacks = [gap for converter, schema in pairs if converter for gap in gaps(converter, schema)]
        limits = ". ".join(filter(None, [NOTES.get(name), *dict.fromkeys(lacks)]))
        values = "; ".join(choices(all_converters()[name]))
        whole += [] if limits or values else [short]
        rows += [f"| {short} | {limits} | {values} |"] if limits or values else []
    table = ["| Operator | Limits | The values that attributes may have |", "| --- | --- | --- |"]
    lists = {"Supported": whole, "Supported through their function bodies": by_body}
    parts = [f"## {f'`{domain}`' if domain else 'The default domain'}"]
    parts += [f"**{title}:** {', '.join(each)}." for title, each in lists.items() if each]
    parts += ["**Supported as follows:**", "\n".join(table + rows)] if rows else []
    parts += [f"**Not supported:** {', '.join(missing)}."] if missing else []
    if not any(name in history for name in names):
        parts.append("No other operator of this domain is supported.")
    return "\n\n".join(parts)


def conformance() -> str:
    rows = ["| Tests | Count | Why they don't pass |", "| --- | --- | --- |"]
    for group in tomllib.loads(FAILURES.read_text())["failure"]:
        first, *others = group["tests"]
        names = f"`{first}`" + (" and its like" if others else "")
        rows.append(f"| {names} | {len(group['tests'])} | {' '.join(group['reason'].split())} |")
    return (
        "## Conformance\n\n`make conformance` compiles and runs all of ONNX's node tests through "
        "`onnx.backend.test`, at their own tolerances. `python tools/conformance.py resize` runs "
        "those whose names match. All pass but these, which "
        f"[a file](../../tools/{FAILURES.name}) lists by name.\n\n" + "\n".join(rows)
    )


def _wrapped(paragraph: str) -> str:
    if paragraph.startswith("|"):
        return paragraph
    return textwrap.fill(paragraph, 100, break_long_words=False, break_on_hyphens=False)


def page() -> str:
    history, domains = schemas_by_name(), defaultdict(list)
    for name in sorted(history.keys() | all_converters().keys()):
        domains[name.rpartition(".")[0]].append(name)
    sections = [section(domain, names, history) for domain, names in sorted(domains.items())]
    text = "\n\n".join([introduction().strip(), *sections, conformance()])
    return "\n\n".join(map(_wrapped, text.split("\n\n"))) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
