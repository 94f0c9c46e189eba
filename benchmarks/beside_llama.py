"""What `w8a8` and `w4a8` lose on a language model, beside llama.cpp's Q8_0 and Q4_0.

Each engine is judged against its own float32, on the second half of each 512 tokens of the Apache
licence, which is how `llama-perplexity` measures. It and `llama-quantize` must be on PATH.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.quantized import TEXT, log_softmax, print_row
from tensorkiln import text
from tensorkiln.ops import PAGE_TOKENS

CONTEXT = 512
PAIRS = {"w8a8": "q8_0", "w4a8": "q4_0"}
FLOAT32_CACHE = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def predictions(repo: str, mode: str | None, passages: np.ndarray) -> tuple[np.ndarray, int]:
    """Log probabilities, and the bytes of the weights."""
    model = text.Generator(f"hf://{repo}", quantize=mode)._scheduler.model
    positions = np.arange(CONTEXT, dtype=np.int32)
    feeds = {
        "positions": positions,
        "sequences": 0 * positions,
        "picked": positions[CONTEXT // 2 : -1],
    }
    feeds |= {"page_table": positions[None, : CONTEXT // PAGE_TOKENS], **model._pools}
    logits = [model.executable.run(feeds | {"tokens": tokens})["logits"] for tokens in passages]
    return log_softmax(logits), len(model.executable._image.weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the same model, unquantized")
    parser.add_argument("--repo", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prose, base, model = (Path(folder, name) for name in ("prose.txt", "base", "model.gguf"))
        prose.write_text(" ".join(TEXT.read_text().split()))
        judge = "llama-perplexity", "-m", model, "-c", CONTEXT, "--kl-divergence-base", base
        output_of("llama-quantize", arguments.gguf, model, "f32")
        output_of(*judge, "-f", prose, *FLOAT32_CACHE)
        # It starts with a tag of 8 bytes, the context, the vocabulary, a count and the tokens.
        count = np.fromfile(base, np.int32, 1, offset=16).item()
        passages = np.fromfile(base, np.int32, count * CONTEXT, offset=20).reshape(count, CONTEXT)
        reference, _ = predictions(arguments.repo, None, passages)
        print_row(f"{len(reference)} predictions", "KL", "MB")
        for mode, kind in PAIRS.items():
            predicted, size = predictions(arguments.repo, mode, passages)
            divergence = (np.exp(reference) * (reference - predicted)).sum(axis=1).mean()
            print_row(f"kiln {mode}", f"{divergence:.3g}", f"{size / 1e6:.1f}")
            output_of("llama-quantize", arguments.gguf, model, kind)
            found = re.search(r"Mean\s+KLD:\s+([\d.]+)", output_of(*judge, "--kl-divergence"))
            print_row(
                f"llama.cpp {kind}", f"{float(found[1]):.3g}", f"{model.stat().st_size / 1e6:.1f}"
            )


if __name__ == "__main__":
    main()
