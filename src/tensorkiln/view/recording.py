"""Compiles a model, and keeps the groups, kernels and declined rewrites that an image drops."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensorkiln.api import Executable, Program
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.compiler import compile_graph, find_target
from tensorkiln.graph import FusedGraph, Group, Node
from tensorkiln.passes import rewriting


@dataclass
class Recording:
    fused: FusedGraph = field(init=False)
    launches: Mapping[Group, Launch] = field(init=False)  # in the order of the image's steps
    declined: dict[tuple[str, str], list[Node]] = field(default_factory=lambda: defaultdict(list))

    def compile(self, program: Program, target: str, threads: int) -> Executable:
        def keep(fused: FusedGraph, launches: Mapping[Group, Launch]) -> None:
            self.fused, self.launches = fused, launches

        with _listening(_DeclinedRewrites(self)):
            image = compile_graph(program._graph, find_target(target), lowered=keep)
        return Executable(image, threads)


class _DeclinedRewrites(logging.Handler):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._declined = recording.declined

    def emit(self, record: logging.LogRecord) -> None:
        if declined := getattr(record, "declined", None):
            rule, node, reason = declined
            self._declined[rule, reason].append(node)


@contextmanager
def _listening(handler: logging.Handler) -> Iterator[None]:
    log = rewriting.log
    level, propagates = log.level, log.propagate
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates
