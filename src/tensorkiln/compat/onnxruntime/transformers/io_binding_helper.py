"""Translates types such as "tensor(float)". Optimum allocates its buffers with this."""

import importlib
from typing import Any

import numpy as np

from tensorkiln.compat.onnxruntime.description import NodeArg
from tensorkiln.compat.onnxruntime.session import InferenceSession
from tensorkiln.errors import InputError
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.protos import TensorProto
from tensorkiln.runtime.arguments import unknown_name


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        name = ort_type.removeprefix("tensor(").removesuffix(")").upper()
        if name not in TensorProto.DataType.keys():  # noqa: SIM118, since it is no dict
            raise InputError(f"{ort_type!r} is not the type of a tensor")
        return int(TensorProto.DataType.Value(name))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtype_of(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        name = np.dtype(numpy_type).name
        if (found := getattr(importlib.import_module("torch"), name, None)) is None:
            raise InputError(f"PyTorch has no type for {name}")
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return np.dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_inputs(), "input", name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_outputs(), "output", name)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        values = (*ort_session.get_inputs(), *ort_session.get_outputs())
        return {x.name: TypeHelper.ort_type_to_numpy_type(x.type) for x in values}


def _type_among(values: list[NodeArg], kind: str, name: str) -> str:
    types = {value.name: value.type for value in values}
    if name not in types:
        raise InputError(unknown_name(kind, name, list(types)))
    return types[name]
