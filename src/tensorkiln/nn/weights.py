"""Weights in safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import safetensors.numpy

from tensorkiln.api import hub
from tensorkiln.errors import FormatError
from tensorkiln.formats.files import write_file
from tensorkiln.tensor import Tensor


def load_safetensors(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of a file, which may be named as `hf://OWNER/REPO[@REVISION]/PATH`."""
    name = os.fspath(path)
    local = hub._download(hub.HubFile.parse(name)) if name.startswith(hub.SCHEME) else Path(name)
    try:
        with safetensors.safe_open(local, "numpy") as file:
            arrays = ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
            return {key: Tensor(array, array.dtype) for key, array in arrays}
    except (OSError, AttributeError, TypeError, safetensors.SafetensorError) as error:
        raise FormatError(f"'{name}' can't be read as safetensors: {error}") from None


def save_safetensors(
    tensors: Mapping[str, Any],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write tensors or arrays. The path has the old file or the whole new one, whatever happens."""
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    write_file(Path(path), [safetensors.numpy.save(arrays, dict(metadata) if metadata else None)])
