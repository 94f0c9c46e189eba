"""Compiles the graphs that text models need, or finds them in the cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tensorkiln.api import Executable, Program, parse_onnx, quantize
from tensorkiln.api.compilation import find_or_compile, thread_count
from tensorkiln.api.model_cache import CachedModel
from tensorkiln.api.progress import progress_bar
from tensorkiln.api.quantizing import MODES, Mode
from tensorkiln.errors import InputError, ModelError
from tensorkiln.formats.hashing import file_digest
from tensorkiln.graph import Graph
from tensorkiln.text.folder import ModelFolder


@dataclass(frozen=True)
class Compiler:
    mode: Mode | None = None
    threads: int | None = None
    target: str = "cpu"

    def __post_init__(self) -> None:
        modes = [mode for mode in MODES if mode != "int8"]  # which needs calibration
        if self.mode is not None and self.mode not in modes:
            raise InputError(f"quantize can't be {self.mode!r}. Choose from {', '.join(modes)}.")
        thread_count(self.threads)

    def compile(
        self,
        build: Callable[[], Graph],
        settings: object,
        files: Sequence[Path] = (),
        overwrites: Mapping[str, str] = {},
    ) -> Executable:
        """The graph must depend on nothing but the settings and the files."""

        def read() -> Program:
            with progress_bar("Quantizing" if self.mode else "Reading the model"):
                return quantize(Program(build()), self.mode) if self.mode else Program(build())

        try:
            key = msgspec.json.encode([settings, self.mode, *map(file_digest, files)])
        except OSError as error:
            raise ModelError(f"the model's weights can't be read: {error}") from None
        cached = CachedModel.of(key, self.target)
        return find_or_compile(cached, read, self.target, thread_count(self.threads), overwrites)

    def compile_export(self, folder: ModelFolder) -> Executable:
        from tensorkiln.frontend.onnx import external_files

        path = folder.export_path()
        files = [path, *(path.parent / name for name in external_files(path))]
        return self.compile(lambda: parse_onnx(path)._graph, "export", files)
