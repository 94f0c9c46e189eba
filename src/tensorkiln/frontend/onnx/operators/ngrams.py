"""Counts n-grams. The pool is a trie, and every place in the text walks down it at once."""

from typing import Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.frontend.onnx.operators import lookup
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check

MAX_NGRAM_LENGTH = 256


@converts("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Node,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: tuple[str, ...] = (),
    weights: Floats = (),
) -> Node:
    check(x.rank <= 2, f"it takes one or two dimensions, not {x.rank}")
    check(
        0 < min_gram_length <= max_gram_length <= MAX_NGRAM_LENGTH, "its lengths are out of range"
    )
    check(max_skip_count >= 0, "max_skip_count can't be negative")
    check(min(ngram_indexes, default=-1) >= 0, "it needs ngram_indexes that aren't negative")
    pool = lookup.texts(pool_strings) if pool_strings else np.array(pool_int64s, np.int64)
    vocabulary, pool = np.unique(pool, return_inverse=True)
    grams = _grams_by_length(pool, ngram_counts, ngram_indexes)
    wanted = {n: each for n, each in grams.items() if min_gram_length <= n <= max_gram_length}

    text = ops.reshape(x, (1,) * (2 - x.rank) + x.shape)
    words = ops.unsqueeze(lookup.find(text, vocabulary), [1])
    counts = ops.full((text.shape[0], max(ngram_indexes) + 1), 0, dtypes.float32)
    for length, (spellings, columns) in wanted.items():
        strides = 1 if length == 1 else max_skip_count + 1
        column = _columns_found(words, strides, spellings, columns, len(vocabulary))
        is_found = ops.cast(ops.less(lookup.MISSING, column), dtypes.float32)
        places = [ops.positions(column.shape, 0), column]  # a miss adds 0 to the last column
        counts = ops.scatter(counts, places, is_found, combine="add")

    if mode == "IDF":
        counts = ops.minimum(counts, 1)
    if mode != "TF" and weights:
        check(len(weights) == len(ngram_indexes), "it needs one weight for each n-gram")
        by_column = np.zeros(max(ngram_indexes) + 1, np.float32)
        by_column[list(ngram_indexes)] = weights
        counts *= ops.constant(by_column)
    return ops.reshape(counts, (*x.shape[:-1], counts.shape[1]))


def _grams_by_length(pool: Array, starts: Ints, columns: Ints) -> dict[int, tuple[Array, Array]]:
    """For each length, its n-grams as the rows of a matrix, and where each is counted."""
    grams, taken = {}, 0
    for length, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool)), strict=True), 1):
        count, extra = divmod(end - start, length)
        check(0 <= start <= end <= len(pool) and not extra, "ngram_counts doesn't fit the pool")
        check(taken + count <= len(columns), "it has fewer ngram_indexes than n-grams")
        if count:
            grams[length] = pool[start:end].reshape(-1, length), np.array(columns[taken:][:count])
        taken += count
    return grams


def _columns_found(words: Node, strides: int, spellings: Array, columns: Array, base: int) -> Node:
    """The column of the n-gram at each row, stride and start, or `MISSING`.

    A prefix's number and the next word's make one key, which is looked up to number the longer one.
    """
    length = words.shape[-1]
    padded = ops.pad(ops.squeeze(words, [1]), [(0, 0), (0, 1)], lookup.MISSING)
    start, stride = (ops.positions((strides, length), axis) for axis in (1, 0))
    found, prefixes, count = words, spellings[:, 0], base
    for step in range(1, spellings.shape[1]):
        word = ops.gather(padded, [ops.minimum(start + step * (stride + 1), ops.dims(length))], 1)
        keys, prefixes = np.unique(prefixes * (base + 1) + spellings[:, step], return_inverse=True)
        # With a base that is one too large, a missing word or prefix gives no other pair's key.
        found, count = lookup.find(found * (base + 1) + word, keys), len(keys)
    table = np.full(count + 1, lookup.MISSING)
    table[prefixes] = columns
    return ops.gather(ops.constant(table), [found])
