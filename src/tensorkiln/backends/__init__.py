"""From a portable graph to machine code. This is the one place that asks what a target is."""

from tensorkiln.backends.backend import Backend
from tensorkiln.targets import Target


def backend_for(target: Target) -> Backend:
    if target.wave:
        from tensorkiln.backends.gpu.backend import GpuBackend  # most processes never need it

        return GpuBackend(target)
    from tensorkiln.backends.cpu.backend import CpuBackend

    return CpuBackend(target)
