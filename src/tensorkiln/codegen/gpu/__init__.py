"""From kernels of the loop IR to what a GPU's driver loads: an HSA code object, or PTX."""

from tensorkiln.codegen.gpu.module import device_binary, device_module
from tensorkiln.codegen.gpu.resources import Argument, Resources, kernel_resources
