"""Text to tokens and back, on either major version of the `tokenizers` library."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from tensorkiln.errors import InputError, ModelError
from tensorkiln.text.folder import ModelFolder
from tensorkiln.text.options import ParameterError

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A character takes at most this many tokens, since it takes at most as many bytes.
CHARACTER_TOKENS = 4
MAX_HELD_TOKENS = 32


class Tokenizer:
    """Never pads. It truncates only to a `max_length`. Some added tokens may be `respelled`."""

    def __init__(
        self, folder: ModelFolder, max_length: int | None = None, respelled: Mapping[str, str] = {}
    ) -> None:
        self.folder = folder
        spec = folder.json("tokenizer.json") | {"padding": None, "truncation": None}
        if max_length:
            limit = {"max_length": max_length, "stride": 0}
            spec["truncation"] = {"direction": "Right", "strategy": "LongestFirst", **limit}
        try:
            added = spec.get("added_tokens", [])
            spec["added_tokens"] = [
                x | {"content": respelled.get(x["content"], x["content"])} for x in added
            ]
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._library = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library has no class of its own
            raise ModelError(f"tokenizer.json of '{folder.name}' is not valid: {error}") from None
        self.added: dict[str, Any] = {
            x["content"]: self._library.token_to_id(new["content"])
            for x, new in zip(added, spec["added_tokens"], strict=True)
        }
        self.special = {x["content"] for x in added if x.get("special")}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self.encode_all([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_all(
        self, texts: Sequence[str | tuple[str, str]], *, add_special_tokens: bool = True
    ) -> list[Any]:
        """Each result has `ids` and `type_ids`. Other threads run meanwhile."""
        for text in texts:
            try:
                "".join(text).encode() if isinstance(text, tuple) else text.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"A text is not valid Unicode: {error}") from None
        # Before 1.0, only this one skips working out each token's place in the text.
        encode = getattr(self._library, "encode_batch_fast", self._library.encode_batch)
        return list(encode(texts, add_special_tokens=add_special_tokens))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._library.decode(tokens, skip_special_tokens=False))

    def token_id(self, spelling: str) -> int | None:
        found: int | None = self._library.token_to_id(spelling)
        return found

    @cached_property
    def anchor(self) -> list[int]:
        """A word, after which a token is decoded with any space that it starts with."""
        return self.encode("a", add_special_tokens=False)

    @cached_property
    def max_token_length(self) -> int:
        """In characters."""
        return max(map(len, self._library.get_vocab()))


def checked_tokens(given: object, vocabulary: int, name: str) -> list[int]:
    tokens = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(tokens, list | tuple):
        kind = type(given).__name__
        raise ParameterError(name, f"expected a text or a list of token ids, not {kind}.")
    for token in tokens:
        if not (type(token) is int or isinstance(token, np.integer)) or not 0 <= token < vocabulary:
            reason = f"it has {token!r:.40}, but a token id is from 0 to {vocabulary - 1}."
            raise ParameterError(name, reason)
    return list(map(int, tokens))


class Detokenizer:
    """Turns a stream of tokens into whole characters.

    A token's text may depend on the one before it, as a leading space does, so each is decoded
    after the tokens that gave the last piece. The library's own stream can't be flushed.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._window = list(context[-CHARACTER_TOKENS:])
        if self._decode(self._window).endswith(INCOMPLETE):
            self._window = []
        self._settled = len(self._window)
        self._given = len(self._decode(self._window))

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if not text.endswith(INCOMPLETE) and len(text) > self._given:
            held, kept = 0, len(self._window) - self._settled
        elif len(self._window) > MAX_HELD_TOKENS:  # bytes that aren't UTF-8 mustn't pile up
            held, kept = int(text.endswith(INCOMPLETE)), CHARACTER_TOKENS
        else:
            return ""
        piece = text[self._given : len(text) - held]
        del self._window[:-kept]
        self._settled, self._given = kept, len(self._decode(self._window)) - held
        return piece

    def flush(self) -> str:
        return self._decode(self._window)[self._given :]
