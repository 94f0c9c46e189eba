"""Chooses one request's tokens. It sees only that request's logits, so others can't affect it."""

import random
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from tensorkiln.api import Executable
from tensorkiln.dtypes import Array
from tensorkiln.errors import KilnError
from tensorkiln.text import sampling_graphs
from tensorkiln.text.compiling import Compiler
from tensorkiln.text.grammar import Constraint
from tensorkiln.text.options import Options

DRAW_BITS = 24  # as many as a float32 holds, so that a draw never rounds up to 1


class Kernels(NamedTuple):
    sampling: Executable
    log_probabilities: Executable


@cache
def kernels() -> Kernels:
    graphs = sampling_graphs.sampling, sampling_graphs.log_probabilities
    return Kernels(*(Compiler(threads=1).compile(build, build.__name__) for build in graphs))


class Sampler:
    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        vocabulary: int,
        constraint: Constraint | None,
    ) -> None:
        self._options, self._prompt, self._vocabulary = options, prompt, vocabulary
        self._constraint = constraint
        self._random = random.Random(None if options.seed is None else str(options.seed))
        self._chosen: set[int] = set()
        penalties = options.presence_penalty, options.frequency_penalty
        is_adjusted = any(penalties) or options.repetition_penalty != 1 or options.logit_bias
        self._is_greedy = not (options.temperature or is_adjusted or constraint)
        # For each token: it and the likeliest ones, and their log probabilities.
        self.logprobs: list[tuple[Array, Array]] = []

    @property
    def is_complete(self) -> bool:
        """Whether its grammar allows nothing more."""
        return self._constraint is not None and self._constraint.is_complete

    def choose(self, logits: Array, likeliest: int) -> int:
        token = likeliest if self._is_greedy else self._sample(logits)
        if self._options.logprobs:
            ranks = np.empty(min(self._options.top_logprobs, self._vocabulary), np.int32)
            given = {"logits": logits, "token": [token], "ranks": ranks}
            tokens, values = kernels().log_probabilities.run(given)
            self.logprobs.append((tokens, values))
        return token

    def _sample(self, logits: Array) -> int:
        options, inputs = self._options, self._inputs
        if options.temperature:
            inputs["settings"][-1] = self._random.getrandbits(DRAW_BITS) / (1 << DRAW_BITS)
        if self._constraint:
            inputs["allowed"] = self._constraint.allowed()
        token = int(kernels().sampling.run({**inputs, "logits": logits})[0][0])
        if token >= self._vocabulary:
            raise KilnError("The model gave no token a probability.")
        if self._constraint:
            self._constraint.accept(token)
        inputs["seen"][token] = 1
        inputs["offsets"][token] -= options.frequency_penalty
        if token not in self._chosen:
            self._chosen.add(token)
            inputs["offsets"][token] -= options.presence_penalty
        return token

    @cached_property
    def _inputs(self) -> dict[str, Array]:
        """They are as long as the vocabulary, so a request that waits has none yet."""
        options, size = self._options, self._vocabulary
        offsets, seen = np.zeros(size, np.float32), np.zeros(size, np.uint8)
        offsets[list(options.logit_bias)] = list(options.logit_bias.values())
        seen[list(self._prompt)] = 1
        top_k = min(options.top_k, size)
        settings = options.temperature, top_k, options.top_p, options.min_p
        return {
            "offsets": offsets,
            "seen": seen,
            "allowed": np.ones(size, np.uint8),
            "settings": np.array([*settings, options.repetition_penalty, 0], np.float32),
        }

    def release(self) -> None:
        """A reply may wait long for a slow reader, and needs none of this meanwhile."""
        vars(self).pop("_inputs", None)
        self._constraint = None
