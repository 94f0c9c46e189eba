"""Models as people publish and export them, and what each is given.

A model's first case is its usual size, and the others show that one executable serves every size.
"""

from collections.abc import Callable, Iterator

import numpy as np

Feeds = dict[str, np.ndarray]

FEATURES = 30  # of the tables that the classical models are fitted to
CITIES = ("Accra", "Bergen", "Cusco", "Delhi", "Évora")
WORDS = tuple(a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in ("", "n", "la", "ski"))

Rng = np.random.Generator


def noise(name: str) -> Callable[..., Feeds]:
    return lambda rng, *shape: {name: rng.standard_normal(shape, np.float32)}


def sentences(rng: Rng, batch: int, tokens: int) -> Feeds:
    """Each has more padding than the one before."""
    lengths = np.linspace(tokens, tokens // 2, batch, dtype=int)
    mask = (np.arange(tokens) < lengths[:, None]).astype(np.int64)
    return {"input_ids": rng.integers(1000, 20000, mask.shape), "attention_mask": mask}


def transcript(rng: Rng, batch: int, tokens: int) -> Feeds:
    audio = rng.standard_normal((batch, 1500, 384), np.float32)
    return {"input_ids": rng.integers(1000, 20000, (batch, tokens)), "audio": audio}


def phonemes(rng: Rng, count: int) -> Feeds:
    """Both noise scales are 0, since no two engines draw the same random numbers."""
    ids = rng.integers(14, 60, (1, count))
    ids[:, 1::2] = 0  # a blank follows each phoneme
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}


def words(rng: Rng, batch: int, tokens: int) -> Feeds:
    return {"words": rng.integers(0, 5000, (batch, tokens))}


def table(rng: Rng, rows: int, missing: float = 0) -> Feeds:
    features = rng.standard_normal((rows, FEATURES), np.float32)
    features[rng.random(features.shape) < missing] = np.nan
    return {"features": features}


def table_with_gaps(rng: Rng, rows: int) -> Feeds:
    return table(rng, rows, missing=0.05)


def records(rng: Rng, rows: int) -> Feeds:
    return table_with_gaps(rng, rows) | {"city": rng.choice(CITIES, (rows, 1)).astype(object)}


def documents(rng: Rng, count: int) -> Feeds:
    texts = [" ".join(rng.choice(WORDS, rng.integers(5, 40))).capitalize() for _ in range(count)]
    return {"text": np.array(texts, object).reshape(count, 1)}


ROWS = [(1,), (1000,)]
SENTENCES = [(1, 128), (3, 37)]
MODELS: dict[str, tuple[Callable[..., Feeds], list[tuple[int, ...]]]] = {
    "whisper-encoder": (noise("spectrogram"), [(1, 80, 3000)]),
    "whisper-decoder": (transcript, [(1, 24), (2, 5)]),
    "detr": (noise("pixels"), [(1, 3, 480, 640), (2, 3, 250, 333)]),
    "piper": (phonemes, [(81,), (23,)]),
    "lstm": (words, [(1, 64), (8, 21)]),
    "gru": (words, [(1, 64), (8, 21)]),
    "distilbert": (sentences, SENTENCES),
    "t5-encoder": (sentences, SENTENCES),
    "dinov2": (noise("pixels"), [(1, 3, 224, 224), (2, 3, 126, 182)]),
    "wav2vec2": (noise("samples"), [(1, 48000), (2, 9001)]),
    "sklearn-forest": (records, ROWS),
    "sklearn-svm": (table, ROWS),
    "sklearn-text": (documents, ROWS),
    "xgboost": (table_with_gaps, ROWS),
    "lightgbm": (table_with_gaps, ROWS),
}


def cases_of(model: str) -> Iterator[tuple[str, Feeds]]:
    make, cases = MODELS[model]
    for sizes in cases:
        yield " x ".join(map(str, sizes)), make(np.random.default_rng(0), *sizes)
