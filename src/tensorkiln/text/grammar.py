"""Holds a reply to a JSON schema, through llguidance."""

import json
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import llguidance
import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.text.folder import ModelFolder
from tensorkiln.text.options import ParameterError

MAX_SCHEMA_CHARACTERS = 1 << 18
# Where any white space may go, a small model can write nothing else until its tokens run out.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Constraint:
    """One reply's place in its grammar. Errors blame the `parameter` that gave the schema."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int, parameter: str) -> None:
        self._matcher, self._vocabulary, self._parameter = matcher, vocabulary, parameter
        self._check()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> Array:
        """A byte for each token, which is 0 if it can't come next."""
        mask = self._matcher.compute_logit_bias()
        self._check()
        return np.frombuffer(mask, np.uint8)[: self._vocabulary]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise ParameterError(self._parameter, f"its schema can't be followed: {reason:.500}")


class Grammars:
    def __init__(self, folder: ModelFolder, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._folder, self._vocabulary, self._end_tokens = folder, vocabulary, sorted(end_tokens)

    @cached_property
    def tokenizer(self) -> llguidance.LLTokenizer:
        """It takes up to a second to build, so it waits for the first request that needs it."""
        spec, ends = self._folder.text("tokenizer.json"), self._end_tokens or None
        try:
            built = llguidance.LLTokenizer(spec, eos_token=ends)
            if built.vocab_size < self._vocabulary:  # the model's table is padded
                built = llguidance.LLTokenizer(spec, self._vocabulary, ends)
        except ValueError as error:
            raise UnsupportedError(
                f"this model's tokenizer can't follow a schema: {error}"
            ) from None
        return built

    def constraint(self, schema: Mapping[str, Any], parameter: str) -> Constraint:
        if len(text := json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
            raise ParameterError(parameter, f"its schema is over {MAX_SCHEMA_CHARACTERS} bytes.")
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_SPACING)
        except ValueError as error:
            raise ParameterError(parameter, f"its schema is not valid: {error}") from None
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        return Constraint(matcher, self._vocabulary, parameter)
