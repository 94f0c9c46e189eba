"""Traces a weight that folding has widened back to the narrow constant that the program has."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.formats.array_blobs import as_block
from tensorkiln.graph import Graph

SAMPLED_ELEMENTS = 16


class Originals:
    """A cast keeps an array's order in memory, so a view of the result is one of the source too."""

    def __init__(self, program: Graph) -> None:
        self._by_looks: dict[Hashable, list[Array]] = defaultdict(list)
        casts = (x for x in program.all_nodes() if x.op is ops.CAST and x.dtype == dtypes.float32)
        for source in dict.fromkeys(cast.inputs[0] for cast in casts):
            if source.op is ops.CONSTANT and (flat := _flat(source.attrs["value"])) is not None:
                self._by_looks[_looks(flat)].append(flat)

    def candidates(self, value: Array) -> Iterator[Array]:
        """Arrays of the value's shape that may well be equal to it."""
        whole = value.base if isinstance(value.base, np.ndarray) else value
        is_widened = self._by_looks and value.size and value.dtype == whole.dtype == dtypes.float32
        if is_widened and (flat := _flat(whole)) is not None:
            start = (value.ctypes.data - flat.ctypes.data) // value.itemsize
            for source in self._by_looks.get(_looks(flat), ()):
                strides = [step // value.itemsize * source.itemsize for step in value.strides]
                offset = start * source.itemsize
                yield np.ndarray(value.shape, source.dtype, source.view(np.uint8), offset, strides)


def _flat(array: Array) -> Array | None:
    block = as_block(array)
    return None if block is None else block.view(array.dtype)


def _looks(flat: Array) -> Hashable:
    with np.errstate(all="ignore"):
        return flat.size, flat[:: flat.size // SAMPLED_ELEMENTS + 1].astype(np.float32).tobytes()
