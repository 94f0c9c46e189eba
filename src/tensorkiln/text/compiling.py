"""Compiles the graphs that text models need, or finds them in the cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from tensorkiln.api import Executable, Program, parse_onnx, quantize
from tensorkiln.api.compilation import find_or_compile, thread_count
from tensorkiln.api.model_cache import CachedModel, digest_of
from tensorkiln.api.progress import progress_bar
from tensorkiln.api.quantizing import MODES, Mode
from tensorkiln.errors import InputError
from tensorkiln.formats.mapped_arrays import forget_source
from tensorkiln.graph import Graph
from tensorkiln.snapshots import Snapshot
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
        files: Sequence[Snapshot] = (),
        overwrites: Mapping[str, str] = {},
    ) -> Executable:
        """The graph must depend on nothing but the settings and the files."""

        def read() -> Program:
            program = self._quantized(Program(build()), files)
            for file in files:
                file.check_unchanged()
            return program

        key = msgspec.json.encode([settings, *map(digest_of, files)])
        cached = CachedModel.of(key, self.target, self.mode)
        return find_or_compile(cached, read, self.target, thread_count(self.threads), overwrites)

    def compile_export(self, folder: ModelFolder) -> Executable:
        """A merged decoder gives one name to the lengths of its mask and of its cache."""
        file = Snapshot(folder.export_path())

        def read() -> Program:
            return self._quantized(parse_onnx(file, share_dim_names=False), [file])

        cached = CachedModel.of(file, self.target, "text", self.mode)
        return find_or_compile(cached, read, self.target, thread_count(self.threads))

    def _quantized(self, program: Program, files: Sequence[Snapshot]) -> Program:
        if not self.mode:
            return program
        with progress_bar("Quantizing"):
            program = quantize(program, self.mode)
        for data in (x for file in files for x in (file.data, *file.external.values())):
            forget_source(np.frombuffer(data, np.uint8))  # the wide weights aren't read again
        return program
