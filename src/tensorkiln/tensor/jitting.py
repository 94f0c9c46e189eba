"""`jit`: trace a function once for each signature, and from then on replay it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from tensorkiln.tensor import modes
from tensorkiln.tensor.arguments import Arguments
from tensorkiln.tensor.replaying import Replay
from tensorkiln.tensor.tensor import Tensor
from tensorkiln.tensor.tracing import Trace

P = ParamSpec("P")
R = TypeVar("R")

MAX_SIGNATURES = 256


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function of tensors as one compiled graph.

    It is traced once for each signature: the tensors' shapes and dtypes, the variables' names and
    bounds, and the values of all other arguments. Its Python only runs then. Each call reads and
    writes the tensors that it is given and those that it captures, and draws new random numbers.
    """
    return Jitted(function)


class Jitted(Generic[P, R]):
    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._replays: dict[Hashable, list[Replay]] = {}

    def __get__(self, instance: object, _: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if modes.tracing.get():
            return self._function(*args, **kwargs)
        arguments = Arguments((args, dict(sorted(kwargs.items()))), Tensor)
        signature = arguments.signature, modes.recording.get()
        replays = self._replays.pop(signature, [])
        self._replays[signature] = replays
        if len(self._replays) > MAX_SIGNATURES:
            self._replays.pop(next(iter(self._replays)), None)
        replay = next((replay for replay in replays if replay.suits(arguments)), None)
        if replay is None:
            replays.append(replay := self._traced(arguments))
        result: R = replay(arguments)
        arguments.update_arrays()
        return result

    def _traced(self, arguments: Arguments) -> Replay:
        trace = Trace(Tensor._at)
        with modes.setting(modes.tracing, trace):
            args, kwargs = arguments.stand_ins(trace)
            replay = Replay(trace, arguments, self._function(*args, **kwargs))
        trace.grads.clear()
        trace.refuse_new_state()
        return replay
