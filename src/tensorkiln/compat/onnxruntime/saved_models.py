"""A `.kiln` file in a session. Its sizes are settled, so it has no variants."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tensorkiln import api
from tensorkiln.api.compilation import compile_on
from tensorkiln.api.hub import SCHEME
from tensorkiln.api.saving import load_model
from tensorkiln.formats.files import is_saved_data
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.snapshots import Snapshot


def is_saved_model(snapshot: Snapshot) -> bool:
    return is_saved_data(snapshot.data) or bool(snapshot.path and snapshot.path.suffix == ".kiln")


@dataclass(frozen=True)
class SavedModel:
    usual: api.Executable

    @classmethod
    def load(cls, snapshot: Snapshot, path: str | None, threads: int | None) -> Self:
        """Callers take an ONNX model for data, so code is only run from a local `.kiln` path."""
        is_trusted = path is not None and path.endswith(".kiln") and not path.startswith(SCHEME)
        return cls(load_model(snapshot, threads, recompile=not is_trusted))

    def on(self, gpu: str | None) -> "SavedModel":
        if gpu is None and not self.usual._image.device_code:
            return self
        return SavedModel(compile_on(gpu, self.usual._program(), threads=self.usual.threads))

    def run(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None) -> Outputs:
        return self.usual.run(feeds, out=out)
