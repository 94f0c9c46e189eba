"""Runs GPU kernels on a processor, by rewriting them as ordinary functions of the loop IR.

`checked` looks for every fault that it can, and `native` is for speed. Both are reached through
the `Device` interface. With `backends.gpu.simulation`:

    binary = codegen.object_code(simulation.simulated_module(kernels, target), target)  # on sim
    device = open_device("sim")

    binary = codegen.object_code(simulation.native_module(kernels, target), target)  # on the CPU
    device = simulation.host_device()

    module = device.load(binary, [kernel.name])
    device.launch(module.kernels[0], grid, kernel.group, arguments)

A launch has ended when it returns, and raises `DeviceError` for a fault. The memory of both
devices is the host's, so an array's own address will do as an argument. Only parameters with an
`extent` have their bounds checked. Generated code can instead give `Task.function` to the thread
pool, with the record that `abi.Grid` describes.
"""

from tensorkiln.simulator.workgroups import Task, checked, native
