"""Generate text with SmolLM2 at any precision. Its key/value cache is never copied."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tensorkiln as kiln

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTED = Path(os.environ.get("KILN_ZOO") or "~/.cache/kiln-zoo").expanduser() / "smollm2.onnx"
PRECISIONS = ("float32", "float16", "bfloat16", "int8-weights", "int4-weights", "int8")
PAST, PRESENT = "past_key_values.", "present."
END_OF_TURN = "<|im_end|>"
CHAT = f"<|im_start|>user\n{{}}{END_OF_TURN}\n<|im_start|>assistant\n"
CALIBRATION_TEXT = CHAT.format("What is a kiln?") + (
    "A kiln is an oven that gets hot enough to harden clay, often above 1,000 degrees Celsius. "
    "Potters fire their work twice: once to make it strong, and again to melt the glaze."
)


class Context:
    """The tokens so far, as keys and values in buffers that have room for `capacity` of them."""

    def __init__(self, model: kiln.Program | kiln.Executable, capacity: int) -> None:
        self.length = 0
        self._takes_positions = any(spec.name == "position_ids" for spec in model.inputs)
        self._mask = np.ones((1, capacity), np.int64)
        self._buffers = {
            x.name.removeprefix(PAST): np.empty((1, x.shape[1], capacity, x.shape[3]), x.dtype)
            for x in model.inputs
            if x.name.startswith(PAST)
        }

    def inputs(self, tokens: list[int]) -> dict[str, np.ndarray]:
        end = self.length + len(tokens)
        inputs = {"input_ids": np.array([tokens]), "attention_mask": self._mask[:, :end]}
        if self._takes_positions:
            inputs["position_ids"] = np.arange(self.length, end)[None]
        return inputs | self._rows(PAST, self.length)

    def extend(self, model: kiln.Executable, tokens: list[int]) -> np.ndarray:
        """Take in the tokens, and give the logits of the one after them."""
        end = self.length + len(tokens)
        # Each output starts with its input, in the same memory, so only the new rows are written.
        outputs = model.run(self.inputs(tokens), out=self._rows(PRESENT, end))
        self.length = end
        return outputs["logits"][0, -1]

    def _rows(self, prefix: str, count: int) -> dict[str, np.ndarray]:
        return {prefix + slot: buffer[:, :, :count] for slot, buffer in self._buffers.items()}


def load_model(path: Path, precision: str, sample: list[int]) -> kiln.Executable:
    """Only "int8" looks at the `sample` of tokens."""
    if precision == "float32":
        return kiln.compile(path)
    program = kiln.parse_onnx(path)
    calibration = [Context(program, len(sample)).inputs(sample)]
    return kiln.compile(kiln.quantize(program, precision, calibration=calibration))


def generate(
    model: kiln.Executable, prompt: list[int], count: int, temperature: float = 0, seed: int = 0
) -> Iterator[int]:
    context, rng, tokens = Context(model, len(prompt) + count), np.random.default_rng(seed), prompt
    for _ in range(count):
        logits = context.extend(model, tokens)
        if temperature:  # with Gumbel noise, the largest is a sample from the softmax
            logits = logits + temperature * rng.gumbel(size=logits.shape)
        tokens = [int(logits.argmax())]
        yield tokens[0]


def load_tokenizer():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(REPO)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--precision", choices=PRECISIONS, default="int8-weights")
    parser.add_argument("--model", type=Path, default=EXPORTED, metavar="FILE.onnx")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0, help="0 picks the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not arguments.model.is_file():
        parser.error(f"there is no {arguments.model}. Run: python -m benchmarks.export smollm2")
    if arguments.tokens < 1 or arguments.temperature < 0:
        parser.error("--tokens must be positive, and --temperature can't be negative")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    tokenizer = load_tokenizer()
    (end_of_turn,) = tokenizer.encode(END_OF_TURN).ids
    prompt = tokenizer.encode(CHAT.format(arguments.prompt)).ids
    model = load_model(arguments.model, arguments.precision, tokenizer.encode(CALIBRATION_TEXT).ids)

    ticks, unprinted = [], []
    for token in generate(model, prompt, arguments.tokens, arguments.temperature, arguments.seed):
        ticks.append(time.perf_counter())
        if token == end_of_turn:
            break
        unprinted.append(token)
        text = tokenizer.decode(unprinted)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a token can end inside a character
            print(text, end="", flush=True)
            unprinted.clear()
    print(flush=True)
    if len(ticks) > 1:
        rate = (len(ticks) - 1) / (ticks[-1] - ticks[0])
        print(f"[{arguments.precision}: {rate:.1f} tokens a second]", file=sys.stderr)


if __name__ == "__main__":
    main()
