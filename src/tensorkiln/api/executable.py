"""A compiled model."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensorkiln.api.program import Program, summarize
from tensorkiln.errors import DeviceError
from tensorkiln.runtime.interface import check_out, decode_outputs, encode_inputs
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.signature import TensorSpec, input_specs, output_specs, with_forced_sizes

if TYPE_CHECKING:
    from tensorkiln.runtime.engine import BaseEngine
    from tensorkiln.runtime.image import Image


class Executable:
    """Native code and packed weights, as `compile` gives them. One serves inputs of every size."""

    def __init__(self, image: Image, threads: int) -> None:
        from tensorkiln.runtime.host_target import why_not_runnable

        self._image, self._threads = image, threads
        self._obstacle = why_not_runnable(image.host)
        self._engine = None if self._obstacle else _engine_for(image, threads)

    @property
    def inputs(self) -> list[TensorSpec]:
        ports = with_forced_sizes(self._image.inputs, self._image.requirements)
        return input_specs(ports, self._image.interface)

    @property
    def outputs(self) -> list[TensorSpec]:
        ports = with_forced_sizes(self._image.outputs, self._image.requirements)
        return output_specs(ports, self._image.interface)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._image.metadata)

    @property
    def target(self) -> str:
        return self._image.target.name

    @property
    def threads(self) -> int:
        return self._threads

    def run(self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None) -> Outputs:
        """Run the model. Any number of threads may do so at once.

        `inputs` maps each input's name to an array, a buffer or a DLPack tensor. `out` may map
        outputs' names to buffers to write them into. Raises `InputError` if any of these is wrong.

        A sequence is a list, a map is a dict, and an empty optional is None. An input that the
        model has a default for isn't among `self.inputs`, but may be given too.

        Code for a GPU takes tensors that are on it too. If any input is, so are the outputs.
        """
        engine, interface = self._engine or self._loaded(), self._image.interface
        if interface is None:
            return engine.run(inputs, out)
        check_out(interface, out)
        tensors = encode_inputs(interface, self._image.inputs, inputs)
        return decode_outputs(interface, engine.run(tensors, out))

    def _loaded(self) -> BaseEngine:
        if self._engine is None:
            raise DeviceError(f"code for {self.target} can't run here: {self._obstacle}")
        return self._engine

    def llvm_ir(self) -> str:
        return zlib.decompress(self._image.zipped_llvm).decode()

    def assembly(self) -> str:
        from tensorkiln import codegen

        return codegen.assembly(self.llvm_ir(), self._image.target)

    def _program(self) -> Program:
        """The program that this was compiled from. Each call unpacks the weights again."""
        from tensorkiln.formats.graphs import decode_graph
        from tensorkiln.formats.images import portable_part

        return Program(decode_graph(portable_part(self._image), "the executable"))

    def __repr__(self) -> str:
        return f"<tensorkiln.Executable for {self.target} {summarize(self.inputs, self.outputs)}>"


def _engine_for(image: Image, threads: int) -> BaseEngine:
    if image.device_code:
        from tensorkiln.runtime.gpu.engine import GpuEngine

        return GpuEngine(image)
    from tensorkiln.runtime.engine import Engine

    return Engine(image, threads)
