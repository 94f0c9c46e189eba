"""What each ONNX operator means, in terms of `ops`. Nothing here knows about protobuf.

Importing a family's module registers its converters.
"""

from tensorkiln.frontend.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    casts,
    columns,
    control,
    determinants,
    einsum,
    grid_sample,
    indexing,
    ml,
    ngrams,
    microsoft,
    norms,
    optimizers,
    padding,
    products,
    quantization,
    randomness,
    recurrence,
    reductions,
    regions,
    resize,
    scattering,
    selection,
    shapes,
    slicing,
    signals,
    sources,
    suppression,
    text,
    transposed_conv,
    windows,
)
from tensorkiln.frontend.onnx.operators.registry import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    Converter,
    find_converter,
)

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "Converter", "find_converter"]
