"""Completes the repository: downloads MiniLM and its tokenizer, and builds the pooling model."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import tensorkiln as kiln

MODELS = Path(__file__).with_name("models")
SOURCE = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384


def pooling() -> onnx.ModelProto:
    """The sum of the real tokens' states, scaled to a length of 1."""
    b = kiln.Builder()
    states = b.input("states", "float32", ("batch", "tokens", WIDTH))
    mask = b.input("mask", "int64", ("batch", "tokens"))
    weights = b.op.Unsqueeze(b.op.CastLike(mask, states), np.int64([2]))
    total = b.op.ReduceSum(b.op.Mul(states, weights), np.int64([1]), keepdims=0)
    return b.to_onnx({"embedding": b.op.LpNormalization(total, axis=1)})


def main() -> None:
    for name in ("minilm", "pooling"):
        (MODELS / name / "1").mkdir(exist_ok=True)
    shutil.copyfile(hf_hub_download(SOURCE, "onnx/model.onnx"), MODELS / "minilm/1/model.onnx")
    shutil.copyfile(
        hf_hub_download(SOURCE, "tokenizer.json"), MODELS / "tokenizer/1/tokenizer.json"
    )
    onnx.save(pooling(), MODELS / "pooling/1/model.onnx")
    print(f"Now run: kiln serve {MODELS}")


if __name__ == "__main__":
    main()
