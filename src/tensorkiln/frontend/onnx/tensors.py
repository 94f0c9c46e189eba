"""Turns stored tensors into arrays. A large one is a read-only view of the mapped file."""

import math

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.files import ModelFile
from tensorkiln.frontend.onnx.protos import TensorProto

MOST_AXES = 32  # NumPy's limit for broadcasting


def read_tensor(tensor: TensorProto, file: ModelFile) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    extent = math.prod(max(size, 1) for size in shape) * dtype.itemsize
    if len(shape) > MOST_AXES or min(shape, default=0) < 0 or extent >= 1 << 63:
        raise ModelError(f"no tensor can have the shape {shape}")
    count = math.prod(shape)
    needed = count * dtype.itemsize
    span = file.bytes_of(tensor, needed)
    if span is None:
        values = _listed_values(tensor, dtype)
        if values.size != count:
            raise ModelError(f"{dtype}{list(shape)} needs {count} values, but has {values.size}")
        return values.reshape(shape)
    if span.length != needed:
        raise ModelError(f"{dtype}{list(shape)} needs {needed} bytes, but has {span.length}")
    array: Array = np.ndarray(shape, dtype, span.buffer, span.offset)
    if dtype == dtypes.bool_ and array.view(np.uint8).max(initial=0) > 1:
        return np.asarray(array.view(np.uint8) != 0)  # kernels rely on a bool being 0 or 1
    return array


def _listed_values(tensor: TensorProto, dtype: DType) -> Array:
    if dtype == dtypes.float32:
        return np.array(tensor.float_data, dtype)
    if dtype == dtypes.float64:
        return np.array(tensor.double_data, dtype)
    if dtype == dtypes.int64:
        return np.array(tensor.int64_data, dtype)
    if dtype in (dtypes.uint32, dtypes.uint64):
        return np.array(tensor.uint64_data, np.uint64).astype(dtype)
    return np.array(tensor.int32_data, np.int32).astype(dtype)
