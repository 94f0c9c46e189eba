"""Templates for processors with a few cores, caches and vector registers."""

from tensorkiln.kernels import launches
from tensorkiln.kernels.context import Template
from tensorkiln.kernels.cpu import (
    attention,
    bands,
    channelwise,
    maps,
    products,
    rows,
    scattering,
    sorting,
    thin,
    winograd,
)
from tensorkiln.ops.specialized import CONVS, MATMULS

# By the name of the anchor's operator, or by the kind of a group that has none.
TEMPLATES: dict[str, Template] = {
    **{op.name: products.matmul for op in MATMULS},
    **{op.name: products.conv for op in CONVS},
    "argsort": sorting.argsort,
    "attention": attention.attention,
    "depthwise": channelwise.depthwise,
    "elementwise": maps.elementwise,
    "launch": launches.launch_on_cpu,
    "fed_depthwise": bands.fed_depthwise,
    "pool": channelwise.pool,
    "reduce": rows.reduce,
    "scan": rows.scan,
    "scatter": scattering.scatter,
    "thin_matmul": thin.thin_matmul,
    "winograd": winograd.winograd,
}
