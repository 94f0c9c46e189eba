"""Turns stored tensors into arrays. A large one is a read-only view of the mapped file."""

import math

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.files import ModelFile
from tensorkiln.frontend.onnx.protos import TensorProto

MAX_AXES = 32  # NumPy's limit for broadcasting


def read_tensor(tensor: TensorProto, file: ModelFile) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    extent = math.prod(max(size, 1) for size in shape) * dtype.itemsize
    if len(shape) > MAX_AXES or min(shape, default=0) < 0 or extent >= 1 << 63:
        raise ModelError(f"no tensor can have the shape {shape}")
    count = math.prod(shape)
    width = dtypes.bit_width(dtype)
    needed = -(-count * width // 8)
    span = None if dtype == dtypes.string else file.bytes_of(tensor, needed)
    if span is None:
        values = _listed_values(tensor, dtype)
        if width in (2, 4) and values.size * width // 8 == needed:
            values = values[:count]  # the last byte may have room to spare
        if values.size != count:
            raise ModelError(f"{dtype}{list(shape)} needs {count} values, but has {values.size}")
        return values.reshape(shape)
    if span.length != needed:
        raise ModelError(f"{dtype}{list(shape)} needs {needed} bytes, but has {span.length}")
    if width < 8:
        packed: Array = np.ndarray(needed, np.uint8, span.buffer, span.offset)
        return _unpacked(packed, width)[:count].view(dtype).reshape(shape)
    array: Array = np.ndarray(shape, dtype, span.buffer, span.offset)
    if dtype == dtypes.bool_ and array.view(np.uint8).max(initial=0) > 1:
        return np.asarray(array.view(np.uint8) != 0)  # kernels rely on a bool being 0 or 1
    return array


def _unpacked(packed: Array, width: int) -> Array:
    """A byte for each `width` bits of a stream that starts at the lowest bit."""
    if 8 % width == 0:
        fields = packed[:, None] >> np.arange(0, 8, width, dtype=np.uint8)
        fields &= (1 << width) - 1
        return fields.ravel()
    bits = np.unpackbits(packed, count=packed.size * 8 // width * width, bitorder="little")
    return np.packbits(bits.reshape(-1, width), axis=1, bitorder="little").ravel()


def _listed_values(tensor: TensorProto, dtype: DType) -> Array:
    if dtype == dtypes.string:
        try:
            return np.array([item.decode() for item in tensor.string_data], dtype)
        except UnicodeDecodeError as error:
            raise ModelError(f"a string is not UTF-8: {error.object[:40]!r}") from None
    if dtype in dtypes.NARROW:
        bits = np.array(tensor.int32_data, np.int32).astype(dtypes.carrier(dtype))
        width = dtypes.bit_width(dtype)
        return (_unpacked(bits, width) if width in (2, 4) else bits).view(dtype)
    if dtype == dtypes.float32:
        return np.array(tensor.float_data, dtype)
    if dtype == dtypes.float64:
        return np.array(tensor.double_data, dtype)
    if dtype == dtypes.int64:
        return np.array(tensor.int64_data, dtype)
    if dtype in (dtypes.uint32, dtypes.uint64):
        return np.array(tensor.uint64_data, np.uint64).astype(dtype)
    return np.array(tensor.int32_data, np.int32).astype(dtype)
