"""Check every output of the big models against ONNX Runtime.

An output's error is its largest difference over its largest magnitude.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence

import numpy as np

import tensorkiln as kiln
from benchmarks import suite, zoo
from tensorkiln.cli.comparison import difference
from tensorkiln.cli.peers import onnxruntime_session

BOUND = 1e-4
LOOSER_BOUNDS = {"smollm2": 1e-3}  # thirty layers with large activations
# Rounding activations is chaotic, so a quantized model is judged by its distance from its original.
ORIGINALS = {"minilm-int8": "minilm"}
MOST_EXCESS = 0.05  # of that distance, over ONNX Runtime's
DECODING_STEPS = 32
PROMPT_TOKENS = 8

BATCHES = {"batch 1": {"batch": 1}, "batch 3": {"batch": 3}}
SENTENCES = {
    "1 x 16 tokens": {"tokens": 16},
    "1 x 128 tokens": {"tokens": 128},
    "5 x 37 tokens, padded": {"batch": 5, "tokens": 37, "padded": True},
}
DECODING = {
    "128 tokens, empty cache": {"tokens": 128},
    "1 token, 256 cached": {"tokens": 1, "cached": 256},
    "3 x 13 tokens, padded": {"batch": 3, "tokens": 13, "padded": True},
    "3 x 7 tokens, 20 cached, padded": {"batch": 3, "tokens": 7, "cached": 20, "padded": True},
}
CASES = {"minilm": SENTENCES, "gpt2": DECODING, "smollm2": DECODING}


def worst_error(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    pairs = zip(map(as_table, ours), map(as_table, theirs), strict=True)
    return max(difference(a, b).error for a, b in pairs)


def as_table(output):
    """A classifier may give a dict of probabilities for each row."""
    if isinstance(output, list):
        return np.array([[row[label] for label in sorted(row)] for row in output])
    return output


def errors_of(model: str) -> Iterator[tuple[str, float]]:
    """One executable serves all of a model's cases."""
    executable = kiln.compile(zoo.path_of(model))
    # With more threads, the order of its sums decides between classes that a forest's votes tie.
    session = onnxruntime_session(zoo.path_of(model), threads=1)
    cases = CASES.get(model, BATCHES)
    made = ((case, zoo.make_feeds(executable, **sizes)) for case, sizes in cases.items())
    for case, feeds in suite.cases_of(model) if model in suite.MODELS else made:
        yield case, worst_error(executable.run(feeds), session.run(None, feeds))
    if cases is DECODING:
        yield f"{DECODING_STEPS} steps from our own cache", decoding_error(executable, session)


def excess_distance(model: str) -> Iterator[tuple[str, float]]:
    executable = kiln.compile(zoo.path_of(model))
    session, original = (onnxruntime_session(zoo.path_of(x), 1) for x in (model, ORIGINALS[model]))
    feeds = zoo.make_feeds(executable, batch=8, tokens=128)
    outputs = executable.run(feeds)[0], session.run(None, feeds)[0]
    ours, theirs = (np.linalg.norm(y - original.run(None, feeds)[0]) for y in outputs)
    yield "excess distance from float32", ours / theirs - 1


def decoding_error(executable: kiln.Executable, session) -> float:
    """Continue two prompts, one padded. Each engine keeps its own cache, so errors can build up."""
    feeds = their_feeds = zoo.make_feeds(executable, batch=2, tokens=PROMPT_TOKENS, padded=True)
    slots = [name for name in feeds if name.startswith(zoo.CACHE_PREFIX)]
    errors = []
    for _ in range(1 + DECODING_STEPS):
        ours, theirs = executable.run(feeds), session.run(None, their_feeds)
        errors.append(worst_error(ours, theirs))
        step = {
            "input_ids": ours["logits"][:, -1:].argmax(axis=-1),
            "attention_mask": np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), constant_values=1),
        }
        feeds = step | dict(zip(slots, ours[1:], strict=True))
        their_feeds = step | dict(zip(slots, theirs[1:], strict=True))
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    models = zoo.chosen_models(parser, parser.parse_args().models)
    failures = 0
    print(f"{'model':17}{'case':34}{'error':>8}{'bound':>8}")
    for model in models:
        is_quantized = model in ORIGINALS
        bound = MOST_EXCESS if is_quantized else LOOSER_BOUNDS.get(model, BOUND)
        for case, error in (excess_distance if is_quantized else errors_of)(model):
            failures += error > bound
            verdict = "  FAILED" if error > bound else ""
            print(f"{model:17}{case:34}{error:8.1e}{bound:8.0e}{verdict}", flush=True)
    sys.exit(f"{failures} of the cases failed" if failures else None)


if __name__ == "__main__":
    main()
