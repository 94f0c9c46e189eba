"""Runs an image on a GPU. One foreign call launches every kernel of an inference."""

import copy
import threading
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tensorkiln.runtime.aliasing import DATA_OFFSET
from tensorkiln.runtime.arguments import check_output_shape
from tensorkiln.runtime.engine import BaseEngine, ShapePlan
from tensorkiln.runtime.gpu import arguments
from tensorkiln.runtime.gpu.arguments import Tensor
from tensorkiln.runtime.gpu.arrays import DeviceArray
from tensorkiln.runtime.gpu.device import DEFAULT_STREAM, Device
from tensorkiln.runtime.gpu.discovery import open_device, unable_to_run
from tensorkiln.runtime.gpu.workspace import GpuWorkspace, ResidentImage
from tensorkiln.runtime.image import Image
from tensorkiln.runtime.outputs import Outputs


class GpuEngine(BaseEngine):
    """A run uses the device that its tensors are on, or else `device`. It waits for its kernels.

    No device is touched before the first run, which uploads the weights.
    """

    def __init__(self, image: Image) -> None:
        super().__init__(image, threads=1)
        self.device: Device | None = None  # the first that can run the image, if none is chosen
        self._keeps_outputs = False
        self._residences: dict[Device, ResidentImage] = {}
        self._lock = threading.Lock()
        # The parts of sequences, maps and optionals, which are decoded on the host.
        slots = image.interface.outputs if image.interface else ()
        self._for_host = {n for x in slots if not x.is_tensor for n in (*x.ports, x.presence)}

    def on_device(self, device: Device, *, keeps_outputs: bool = False) -> Self:
        """An engine that shares this one's code, and its weights on each device.

        If it `keeps_outputs`, they stay on the device even when no input was there.
        """
        self._residence(device)
        engine = copy.copy(self)
        engine.device, engine._keeps_outputs = device, keeps_outputs
        return engine

    def _residence(self, device: Device) -> ResidentImage:
        if residence := self._residences.get(device):
            return residence
        if not device.can_run(self.image.target):
            raise unable_to_run(self.image.target, device)
        with self._lock:
            if device not in self._residences:
                self._residences[device] = ResidentImage(self.image, device)
            return self._residences[device]

    def run(
        self, given: Mapping[str, Any], out: Mapping[str, Any] | None = None, counters: int = 0
    ) -> Outputs:
        image = self.image
        self.device = self.device or open_device(image.target)
        inputs = arguments.input_tensors(image.inputs, given)
        shapes = tuple([tensor.shape for tensor in inputs])
        plan = self._plans.get(shapes) or self._plan(shapes)
        theirs, copied = self._destinations(plan, given, inputs, out)
        named = zip((port.name for port in image.inputs), inputs, strict=True)
        if device := arguments.common_device([*named, *theirs.items()]):
            device.wait(DEFAULT_STREAM)  # for whatever is still computing them
        residence = self._residence(device or self.device)
        workspace = residence.workspace(plan.workspace_bytes)
        try:
            direct = {name: x for name, x in theirs.items() if name not in copied}
            outputs = self._call(residence, workspace, plan, inputs, direct, counters)
            stays = self._keeps_outputs or any(isinstance(x, DeviceArray) for x in inputs)
            results = self._hand_over(outputs, theirs, stays, workspace.host.stream)
        finally:
            residence.idle.append(workspace)
        return Outputs(results, self._positions)

    def _destinations(
        self, plan: ShapePlan, given: Mapping[str, Any], inputs: list[Tensor], out: Any
    ) -> tuple[dict[str, Tensor], set[str]]:
        """The caller's memory for each output that has some, and which must be made elsewhere."""
        image, ports, theirs, copied = self.image, self.image.outputs, {}, set()
        if out is not None:
            known = zip(ports, plan.output_shapes, strict=True)
            shapes = [None if port.name in self._unsized else shape for port, shape in known]
            theirs = arguments.output_tensors(ports, shapes, out)
            copied = arguments.refuse_shared_memory(
                theirs, image.inputs, given, inputs, image.aliases
            )
        for output, source in self._overwrites:
            if isinstance(tensor := inputs[source], DeviceArray):
                arguments.check_writable(f"'{self.image.inputs[source].name}'", tensor)
            theirs[ports[output].name] = tensor
        return theirs, copied

    def _call(
        self,
        residence: ResidentImage,
        workspace: GpuWorkspace,
        plan: ShapePlan,
        inputs: list[Tensor],
        theirs: Mapping[str, Tensor],
        counters: int,
    ) -> list[DeviceArray]:
        device, host = residence.device, workspace.host
        arrays: list[DeviceArray] = []
        try:
            arrays += (_for_kernels(tensor, device, host.stream) for tensor in inputs)
            arrays += self._output_arrays(plan, arrays, theirs, device)
            addresses = np.array([array._address for array in arrays], np.uint64)
            start = addresses.ctypes.data - DATA_OFFSET
            handles = range(start, start + addresses.nbytes, addresses.itemsize)
            places = workspace.address, counters, residence.weights.address, workspace.table
            host.start_timing(counters)
            with device.current():
                status = self._driver(self._pack_frame(*places, *plan.frame_words, *handles))
            if status:
                raise workspace.error(status)
        finally:
            # Nothing may be released while kernels use it. And a bad index is the likely cause of
            # whatever went wrong later, so its error takes the place of any other.
            host.settle()
        return host.with_deliveries(arrays[len(inputs) :])

    def _output_arrays(
        self,
        plan: ShapePlan,
        inputs: list[DeviceArray],
        theirs: Mapping[str, Tensor],
        device: Device,
    ) -> list[DeviceArray]:
        arrays, sources = [], dict(self._overwrites)
        for number, port in enumerate(self.image.outputs):
            wanted = theirs.get(port.name)
            if number in sources:
                arrays.append(inputs[sources[number]])
            elif isinstance(wanted, DeviceArray) and wanted._suits_kernels:
                arrays.append(wanted)
            else:
                shape, purpose = plan.output_shapes[number], f"the output '{port.name}'"
                arrays.append(DeviceArray._empty(device, shape, port.dtype, purpose))
        return arrays

    def _hand_over(
        self, outputs: list[DeviceArray], theirs: Mapping[str, Tensor], stays: bool, stream: int
    ) -> list[Tensor]:
        for name in theirs.keys() & self._late:
            check_output_shape(name, theirs[name], outputs[self._positions[name]].shape)
        results: list[Tensor] = []
        for name, array, make in zip(self._positions, outputs, self._makers, strict=True):
            if name in theirs:
                results.append(_written(theirs[name], array, stream))
            elif stays and name not in self._for_host:
                results.append(array)
            else:
                results.append(array._download(make(array.shape), stream))
        return results


def _for_kernels(tensor: Tensor, device: Device, stream: int) -> DeviceArray:
    """The tensor itself, or else a contiguous and aligned copy on the device."""
    if isinstance(tensor, DeviceArray):
        return tensor if tensor._suits_kernels else tensor._copied(stream)
    array = DeviceArray._empty(device, tensor.shape, tensor.dtype, "an input")
    array._upload(tensor, stream)
    return array


def _written(destination: Tensor, result: DeviceArray, stream: int) -> Tensor:
    if not isinstance(destination, DeviceArray):
        return result._download(destination, stream)
    if destination is not result:
        destination._copy_from(result, stream)
        destination._device.wait(stream)
    return destination
