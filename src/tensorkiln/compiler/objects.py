"""Has LLVM make machine code on other cores, while Python is still writing further kernels."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType

from tensorkiln.codegen import Module, object_code, quick_object_code
from tensorkiln.compiler import cache
from tensorkiln.loops import Function, reachable
from tensorkiln.runtime.system import usable_cores
from tensorkiln.targets import Target

# Each object costs LLVM a few milliseconds to set up, and this many lines take it about fifty.
LEAST_LINES = 1000
# A thread in LLVM needs the GIL between its dozens of calls, and would wait 5 ms for it each time.
SWITCH_SECONDS = 2**-12
MOST_THREADS = 3  # Python can't write kernels fast enough for more


class Objects:
    """Each object refers only to itself and to earlier ones, so they can be loaded in order."""

    def __init__(self, target: Target) -> None:
        self.module = Module(target)
        self._waiting: list[Function] = []
        self._objects: list[Future[bytes]] = []
        self._llvm = ThreadPoolExecutor(max_workers=min(usable_cores(), MOST_THREADS))

    def add(self, function: Function) -> None:
        """What it calls gets an object apart, which other models will find in the cache."""
        if function not in self.module:
            self._submit([x for x in reachable([function])[1:] if x not in self.module])
            self.module.define([function])
            self._waiting.append(function)
            if sum(map(self.module.lines_of, self._waiting)) >= LEAST_LINES:
                self._flush()

    def add_driver(self, entry: Function) -> None:
        """`entry` only wraps the driver proper, which spends its time in what it calls."""
        (driver,) = entry.callees
        self._flush()
        self._submit([x for x in reachable([driver])[1:] if x not in self.module])
        self._submit([driver, entry], quick_object_code)

    def _flush(self) -> None:
        self._submit(self._waiting)
        self._waiting = []

    def _submit(
        self, functions: list[Function], generate: Callable[[str, Target], bytes] = object_code
    ) -> None:
        if functions:
            self.module.define(functions)
            text = self.module.text(functions)
            self._objects.append(
                self._llvm.submit(cache.object_code, text, self.module.target, generate)
            )

    def code(self) -> tuple[bytes, ...]:
        return tuple(future.result() for future in self._objects)

    def __enter__(self) -> "Objects":
        self._interval = sys.getswitchinterval()
        sys.setswitchinterval(min(self._interval, SWITCH_SECONDS))
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._llvm.shutdown(cancel_futures=True)
        if self._interval > SWITCH_SECONDS:  # or else another compile will put it back
            sys.setswitchinterval(self._interval)
