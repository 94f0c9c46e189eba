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
    gguf,
    grid_sample,
    indexing,
    maps,
    microsoft,
    ml,
    ngrams,
    norms,
    optimizers,
    optionals,
    padding,
    pieces,
    products,
    quantization,
    randomness,
    recurrence,
    reductions,
    regions,
    resize,
    scattering,
    selection,
    sequences,
    shapes,
    signals,
    slicing,
    sources,
    subgraphs,
    suppression,
    text,
    transposed_conv,
    windows,
)
from tensorkiln.frontend.onnx.operators.registry import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    Converter,
    Subgraph,
    find_converter,
)

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "Converter", "Subgraph", "find_converter"]
