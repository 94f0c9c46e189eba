"""A model's weights, as views of its mapped safetensors files."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import safetensors

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import Node
from tensorkiln.snapshots import Snapshot
from tensorkiln.symbolic import Dim

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The first BERT checkpoints keep TensorFlow's names for a norm's weights.
_RENAMED = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclass(frozen=True)
class _Stored:
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


@dataclass(frozen=True)
class Checkpoint:
    """The tensors whose names start with a prefix. `checkpoint / "mlp"` narrows that."""

    tensors: Mapping[str, _Stored]
    prefix: str = ""

    @classmethod
    def open(cls, shards: Iterable[Snapshot]) -> "Checkpoint":
        return cls({name: x for file in shards for name, x in _read(file).items()})

    def __truediv__(self, part: str | int) -> "Checkpoint":
        return Checkpoint(self.tensors, f"{self.prefix}{part}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def holding(self, name: str) -> "Checkpoint":
        """The module that has this tensor. Its own name depends on the class that was saved."""
        found = [full for full in self.tensors if f".{full}".endswith(f".{name}")]
        if not found:
            raise ModelError(f"the model's weights have no tensor '{name}'")
        return Checkpoint(self.tensors, min(found, key=len).removesuffix(name))

    def array(self, name: str, *shape: Dim) -> Array:
        name = self.prefix + name
        if (stored := self.tensors.get(name)) is None:
            raise ModelError(f"the model's weights have no tensor '{name}'")
        if stored.dtype not in _FLOATS:
            raise UnsupportedError(f"'{name}' is stored as {stored.dtype}, which isn't supported")
        if stored.shape != shape:
            raise ModelError(f"'{name}' has shape {stored.shape}, but config.json implies {shape}")
        return np.frombuffer(stored.data, dtypes.named(_FLOATS[stored.dtype])).reshape(stored.shape)

    def vector(self, name: str, size: Dim) -> Node:
        """A copy, so that no executable keeps the file mapped for the sake of its norms."""
        return ops.constant(self.array(name, size).astype(dtypes.float32))


def _read(file: Snapshot) -> dict[str, _Stored]:
    """The library checks the file, but would copy each tensor out of it."""
    try:
        with safetensors.safe_open(str(file.path), "numpy"):
            whole = memoryview(file.data)
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"{file.name} can't be read as safetensors: {error}") from None
    end = 8 + int.from_bytes(whole[:8], "little")
    header, data = json.loads(bytes(whole[8:end])), whole[end:]
    header.pop("__metadata__", None)
    return {
        _current_name(name): _Stored(x["dtype"], tuple(x["shape"]), data[slice(*x["data_offsets"])])
        for name, x in header.items()
    }


def _current_name(name: str) -> str:
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name
