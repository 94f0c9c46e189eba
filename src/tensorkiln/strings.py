"""Native code holds a string as a 64-bit handle, which it can move and compare like any number.

A handle is a hash of the text, so constants can be given theirs at compile time. Saved programs
hold tables of handles, so the hash is part of the file format.
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from tensorkiln.dtypes import Array

MAX_WORD_LENGTH = 32


def handle_of(text: str) -> int:
    return _word_handle(text) if len(text) <= MAX_WORD_LENGTH else _hash(text)


def _hash(text: str) -> int:
    if not text:
        return 0
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


_word_handle = lru_cache(maxsize=1 << 14)(_hash)  # words come up again and again


class StringTable:
    """Remembers the text behind each handle that it gives out, and behind those of its parent."""

    def __init__(self, texts: Iterable[str] = (), parent: "StringTable | None" = None) -> None:
        self._texts = {handle_of(text): text for text in ("", *texts)}
        self._inherited: dict[int, str] = parent._texts if parent else {}

    def handles(self, texts: Array) -> Array:
        flat = texts.ravel().tolist()
        handles = {text: handle_of(text) for text in set(flat)}
        self._texts.update(zip(handles.values(), handles, strict=True))
        return np.fromiter(map(handles.__getitem__, flat), np.int64).reshape(texts.shape)

    def texts(self, handles: Array) -> Array:
        mine, inherited = self._texts, self._inherited
        found = [mine[h] if h in mine else inherited[h] for h in handles.ravel().tolist()]
        return np.array(found, object).reshape(handles.shape)
