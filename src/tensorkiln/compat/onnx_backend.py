"""The `onnx.backend` interface. Both this module and its `Backend` class serve as a backend.

    from tensorkiln.compat import onnx_backend

    (logits,) = onnx_backend.prepare(model).run([pixels])

`prepare` compiles the model before it has seen any input, and `run` never compiles.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tensorkiln import api
from tensorkiln.api.compilation import compile_on
from tensorkiln.errors import DeviceError, InputError, KilnError
from tensorkiln.runtime.gpu.discovery import open_device

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_READING_OPTIONS = ("dims", "shapes", "outputs")
_COMPILING_OPTIONS = ("target", "threads")


class BackendRep(base.BackendRep):
    """A compiled model."""

    def __init__(self, executable: api.Executable) -> None:
        self.executable = executable
        self._input_names = [spec.name for spec in executable.inputs]
        self._results = base.namedtupledict("Outputs", [spec.name for spec in executable.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict by name, or the only input by itself.

        The results can be looked up by position or by name.
        """
        return self._results(*self.executable.run(_by_name(self._input_names, inputs)))


class Backend(base.Backend):
    """Keyword arguments that `tensorkiln.compile` knows are passed to it, and others ignored."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            _gpu_for(device)
        except DeviceError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model can be read. This compiles nothing."""
        try:
            api.parse_onnx(model, **_only(_READING_OPTIONS, kwargs))
        except KilnError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        options = _only(_READING_OPTIONS + _COMPILING_OPTIONS, kwargs)
        return BackendRep(compile_on(_gpu_for(device), model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version` or else the newest. Outputs' types are inferred."""
        feeds = _by_name([name for name in node.input if name], inputs)
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(name, x)) for name, x in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        versions = {
            "": onnx.defs.onnx_opset_version(),
            "ai.onnx.ml": onnx.defs.onnx_ml_opset_version(),
        }
        versions[node.domain] = kwargs.get("opset_version", versions.get(node.domain, 1))
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        model = helper.make_model(graph, opset_imports=opsets)
        return cls.prepare(model, device, **kwargs).run(feeds)


def _gpu_for(device: str) -> str | None:
    kind = device.partition(":")[0]
    if kind not in ("CPU", "CUDA"):
        raise DeviceError(f"the ONNX backend runs on 'CPU' or 'CUDA', not on {device!r}")
    try:
        return None if kind == "CPU" else open_device(device.lower()).properties.name
    except DeviceError as error:
        raise DeviceError(f"The device {device!r} is not available. {error}") from None


def _only(names: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        listed = ", ".join(f"'{name}'" for name in names) or "none"
        raise InputError(f"{len(values)} inputs were given, but the model takes: {listed}.")
    return dict(zip(names, values, strict=True))


def _type_of(name: str, value: Any) -> onnx.TypeProto:
    """A list of arrays is a sequence, whose elements may differ in size."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        tensor = helper.make_tensor_type_proto(element, [None] * value[0].ndim)
        return helper.make_sequence_type_proto(tensor)
    if value is None:
        raise InputError(f"'{name}' is None, which doesn't tell its type.")
    array = np.asarray(value)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
