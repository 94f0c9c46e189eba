"""Gives values the dtype and the rank that a model takes, where that has one plain meaning."""

import math

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError
from tensorkiln.signature import ANY_RANK, Sizes, TensorSpec


def native(array: Array, wanted: DType) -> Array:
    """As every engine takes it: contiguous, in this machine's byte order, strings as objects."""
    if array.dtype == f"V{wanted.itemsize}":  # NumPy's files don't name dtypes such as bfloat16
        array = array.view(wanted)
    dtype = object if array.dtype.kind == "U" else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype, order="C")


def cast(array: Array, spec: TensorSpec) -> Array:
    """A float may be rounded to the model's precision. No other change of value is allowed."""
    array, wanted = native(array, spec.dtype), spec.dtype
    are_numbers = array.dtype.kind in "biuf" or array.dtype in dtypes.NARROW
    if array.dtype == wanted or wanted == dtypes.string or not are_numbers:
        return array  # the run explains a dtype that is still wrong
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
        if dtypes.is_float(wanted):
            is_lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            is_lost = result != array
    if is_lost.any():
        raise InputError(f"'{spec.name}' takes {wanted}, which can't hold {array[is_lost][0]}.")
    return result


def fits(shape: tuple[int, ...], declared: Sizes) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(n == m or isinstance(m, str) for n, m in pairs)


def with_rank(array: Array, declared: Sizes) -> Array:
    """For values from text, which seldom spells out a batch of one, and may hold samples flat.

    For a model that takes (batch, 2, 3), arrays of (2, 3), (6,) and (5, 6) all serve.
    """
    if declared == ANY_RANK or fits(array.shape, declared):
        return array
    sample = [size for size in declared[1:] if isinstance(size, int)]
    candidates = [(1,) * (len(declared) - array.ndim) + array.shape]
    if array.ndim > len(declared) and array.size in array.shape:
        candidates.append((array.size,)[: len(declared)])
    if array.ndim and array.shape[-1] == math.prod(sample) and array.ndim <= 2:
        candidates.append((math.prod(array.shape[:-1]), *sample))
    if array.ndim == 1:
        candidates.append((array.size, *sample))
    suitable = (x for x in candidates if math.prod(x) == array.size and fits(x, declared))
    return array.reshape(next(suitable, array.shape))
