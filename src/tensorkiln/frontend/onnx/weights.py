"""Reads the tensors that a model holds, as dense arrays."""

import math
from collections.abc import Hashable

import numpy as np
import xxhash

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.frontend.onnx.files import ModelFile
from tensorkiln.frontend.onnx.finisher import Finisher
from tensorkiln.frontend.onnx.protos import SparseTensorProto, TensorProto
from tensorkiln.frontend.onnx.tensors import MOST_AXES, read_tensor
from tensorkiln.graph.node import SMALL_CONSTANT_BYTES
from tensorkiln.ops.rules import check


class Weights:
    def __init__(self, file: ModelFile, finisher: Finisher) -> None:
        self._file, self._finisher = file, finisher
        self._shared: dict[Hashable, Array] = {}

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
        is_possible = 0 < len(shape) <= MOST_AXES and min(shape) > 0
        check(is_possible, f"no sparse tensor can have the shape {shape}")
        check(
            values.ndim == 1
            and dtypes.is_integer(indices.dtype)
            and indices.shape in (values.shape, (values.size, len(shape))),
            f"indices of {indices.dtype}{list(indices.shape)} don't suit {values.size} values",
        )
        count = math.prod(shape)
        self._finisher.allow_expansion(values.nbytes, count * values.itemsize)
        limits = shape if indices.ndim == 2 else count
        check(bool(np.all((indices >= 0) & (indices < limits))), f"an index lies outside {shape}")
        dense = np.full(shape, dtypes.blank(values.dtype), values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
        return dense
