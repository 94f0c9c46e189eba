"""What each ONNX operator means, in terms of `ops`. Nothing here knows about protobuf.

Importing a family's module registers its converters.
"""

from tensorkiln.frontend.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    casts,
    control,
    einsum,
    grid_sample,
    indexing,
    ml,
    ngrams,
    norms,
    padding,
    products,
    quantization,
    reductions,
    resize,
    shapes,
    sources,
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
