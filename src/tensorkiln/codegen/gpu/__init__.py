"""From kernels of the loop IR to what a GPU's driver loads: an HSA code object, or PTX."""

from tensorkiln.codegen.gpu.module import device_binary, device_module

__all__ = ["device_binary", "device_module"]
