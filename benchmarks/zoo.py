"""Where the big models are kept, and the inputs that they are given.

As a script, it fails if one of the models that it is given is missing.
"""

import argparse
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

import tensorkiln as kiln
from benchmarks import suite
from benchmarks.suite import Feeds

FOLDER = Path(os.environ.get("KILN_ZOO") or "~/.cache/kiln-zoo").expanduser()
GROUPS = {
    "core": ("mlp", "mobilenetv2", "resnet50", "vit", "minilm", "minilm-int8", "gpt2", "smollm2"),
    "suite": tuple(suite.MODELS),
}
MODELS = (*GROUPS["core"], *GROUPS["suite"])
CACHE_PREFIX = "past_key_values."
TOKEN_IDS = (1000, 20000)  # ordinary words in each of the vocabularies


def path_of(model: str) -> Path:
    return FOLDER / f"{model}.onnx"


def chosen_models(parser: argparse.ArgumentParser, names: Collection[str]) -> Sequence[str]:
    choices = (*GROUPS, *MODELS)
    if unknown := set(names) - set(choices):
        parser.error(f"there is no model {min(unknown)}. Choose from {', '.join(choices)}")
    return [model for name in names for model in GROUPS.get(name, [name])] or MODELS


def make_feeds(
    model: kiln.Program | kiln.Executable,
    batch: int = 1,
    tokens: int = 0,
    cached: int = 0,
    padded: bool = False,
) -> Feeds:
    """Seeded inputs. With `padded`, each row of the mask has more padding than the one before."""
    rng = np.random.default_rng(0)
    is_decoder = any(spec.name.startswith(CACHE_PREFIX) for spec in model.inputs)
    mask = np.ones((batch, cached + tokens), np.int64)
    if padded:
        for row, padding in enumerate(np.linspace(0, tokens // 2, batch, dtype=int)):
            mask[row, mask.shape[1] - padding :] = 0
    if is_decoder:
        mask = mask[:, ::-1].copy()  # new tokens go on the right, so padding goes on the left

    feeds = {}
    for spec in model.inputs:
        if spec.name == "input_ids":
            feeds[spec.name] = rng.integers(*TOKEN_IDS, (batch, tokens))
        elif spec.name == "attention_mask":
            feeds[spec.name] = mask
        elif spec.name == "token_type_ids":
            feeds[spec.name] = np.zeros((batch, tokens), np.int64)
        else:
            sizes = [cached if isinstance(size, str) else size for size in spec.shape[1:]]
            feeds[spec.name] = rng.standard_normal((batch, *sizes), np.float32)
    return feeds


if __name__ == "__main__":
    wanted = chosen_models(argparse.ArgumentParser(), sys.argv[1:])
    missing = [name for name in wanted if not path_of(name).exists()]
    sys.exit(f"Not yet in {FOLDER}: {', '.join(missing)}" if missing else None)
