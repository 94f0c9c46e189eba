"""Reads the tensors that a model holds, as dense arrays."""

import math
from collections.abc import Hashable

import numpy as np
import xxhash

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.constant_folding import ConstantFolder
from tensorkiln.frontend.onnx.files import ModelFile
from tensorkiln.frontend.onnx.protos import SparseTensorProto, TensorProto
from tensorkiln.frontend.onnx.tensors import MAX_AXES, read_tensor
from tensorkiln.graph.node import SMALL_CONSTANT_BYTES
from tensorkiln.ops.type_rules import check

# All of a model's sparse tensors together may grow by this much as they are made dense.
MAX_SPARSE_GROWTH = 1 << 32  # bytes


class Weights:
    def __init__(self, file: ModelFile, folder: ConstantFolder) -> None:
        self._file, self._finisher = file, folder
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
        self._finisher.discount(growth)
        return self._made_dense[key]
