"""Compiles the graphs that text models need, or finds them in the cache."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from tensorkiln.api import Executable, Program, parse_onnx
from tensorkiln.api.compilation import find_or_compile, thread_count
from tensorkiln.api.model_cache import CachedModel, digest_of
from tensorkiln.api.progress import progress_bar
from tensorkiln.api.quantizing import MODES, Mode, quantize
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph
from tensorkiln.platforms import system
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
            program = self._quantized(Program(build()))
            for file in files:
                file.check_unchanged()
            return program

        key = msgspec.json.encode([settings, *map(digest_of, files)])
        cached = CachedModel.of(key, self.target, self.mode)
        return self._executable(cached, read, overwrites)

    def compile_export(self, folder: ModelFolder) -> Executable:
        """A merged decoder gives one name to the lengths of its mask and of its cache."""
        file = Snapshot(folder.export_path())

        def read() -> Program:
            return self._quantized(parse_onnx(file, share_dim_names=False))

        cached = CachedModel.of(file, self.target, "text", self.mode)
        return self._executable(cached, read, {})

    def _executable(
        self, cached: CachedModel | None, read: Callable[[], Program], overwrites: Mapping[str, str]
    ) -> Executable:
        threads = thread_count(self.threads)
        executable = find_or_compile(cached, read, self.target, threads, overwrites)
        if self.mode:
            # Cycles among the compiler's leftovers hold a second copy of the quantized weights.
            gc.collect()
            system.trim_heap()
        return executable

    def _quantized(self, program: Program) -> Program:
        if not self.mode:
            return program
        with progress_bar("Quantizing"):
            return quantize(program, self.mode)
