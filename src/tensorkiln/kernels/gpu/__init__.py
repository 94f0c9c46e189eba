"""Schedules for GPUs. Every thread of a group runs the function that a template writes."""

from tensorkiln.kernels import launches
from tensorkiln.kernels.context import Template
from tensorkiln.kernels.gpu import attention, maps, products, rows, scattering

TEMPLATES: dict[str, Template] = {
    "argsort": maps.argsort,
    "attention": attention.attention,
    "conv": products.conv,
    "depthwise": maps.channelwise,
    "elementwise": maps.elementwise,
    "launch": launches.launch_on_gpu,
    "matmul": products.matmul,
    "pool": maps.channelwise,
    "reduce": rows.reduce,
    "scan": maps.scan,
    "scatter": scattering.scatter,
}
