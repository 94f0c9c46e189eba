"""Reads the tensors that a model holds, as dense arrays. A large one views the mapped file."""

import math
from collections.abc import Hashable

import numpy as np
import xxhash

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.constant_folding import ConstantFolder
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.files import ModelFile
from tensorkiln.frontend.onnx.protos import SparseTensorProto, TensorProto
from tensorkiln.graph.node import SMALL_CONSTANT_BYTES
from tensorkiln.ops.type_rules import check

# All of a model's sparse tensors together may grow by this much as they are made dense.
MAX_SPARSE_GROWTH = 1 << 32  # bytes


class TensorReader:
    def __init__(self, file: ModelFile, folder: ConstantFolder) -> None:
        self._file, self._folder = file, folder
        self._shared: dict[Hashable, Array] = {}
        self._made_dense: dict[bytes, Array] = {}  # a loop's body is converted several times
        self._growth = 0

    def read(self, tensor: TensorProto | SparseTensorProto, *, share: bool = False) -> Array:
        """Equal tensors that `share` become one array, which is packed once.

        Two branches often hold copies of the same weights. Finding that out means reading them.
        """
        if isinstance(tensor, SparseTensorProto):
            array = self._dense(tensor)
        else:
            array = read_tensor(tensor, self._file)
        if not share or array.nbytes <= SMALL_CONSTANT_BYTES or array.dtype == dtypes.string:
            return array
        digest = xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
        return self._shared.setdefault((array.dtype, array.shape, digest), array)

    def _dense(self, sparse: SparseTensorProto) -> Array:
        values, indices = (read_tensor(x, self._file) for x in (sparse.values, sparse.indices))
        shape = tuple(sparse.dims)
        is_possible = 0 < len(shape) <= MAX_AXES and min(shape) > 0
        check(is_possible, f"no sparse tensor can have the shape {shape}")
        check(
            values.ndim == 1
            and dtypes.is_integer(indices.dtype)
            and indices.shape in (values.shape, (values.size, len(shape))),
            f"indices of {indices.dtype}{list(indices.shape)} don't suit {values.size} values",
        )
        count = math.prod(shape)
        growth = max(count - values.size, 0) * values.itemsize
        key = xxhash.xxh3_128_digest(sparse.SerializeToString())
        limits = shape if indices.ndim == 2 else count
        check(bool(np.all((indices >= 0) & (indices < limits))), f"an index lies outside {shape}")
        if key not in self._made_dense:
            if self._growth + growth > MAX_SPARSE_GROWTH:
                raise UnsupportedError("a sparse tensor that is too large to make dense")
            self._growth += growth
            dense = self._made_dense[key] = np.full(shape, dtypes.blank(values.dtype), values.dtype)
            if indices.ndim == 2:
                dense[tuple(indices.T)] = values
            else:
                dense.reshape(-1)[indices] = values
        self._folder.discount(growth)
        return self._made_dense[key]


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
