"""Races many architectures against ONNX Runtime and OpenVINO, to find those that we do badly at.

They are transformers' own, made small and left untrained, so nothing is downloaded. `error` is the
largest difference from ONNX Runtime's result, over its largest magnitude.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np

from benchmarks import zoo
from benchmarks.engines import ENGINES
from tensorkiln.cli.timing import race
from tensorkiln.platforms import system

FOLDER = zoo.FOLDER / "architectures"


class Given(NamedTuple):
    make: Callable[[np.random.Generator], np.ndarray]
    varying: dict[int, str]


IMAGE = Given(lambda rng: rng.standard_normal((1, 3, 224, 224), np.float32), {0: "batch"})
TOKENS = Given(lambda rng: rng.integers(5, 1000, (1, 96)), {0: "batch", 1: "length"})
SOUND = Given(lambda rng: rng.standard_normal((1, 48000), np.float32), {0: "batch", 1: "length"})

SMALL_TEXT = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}
SMALL_TEXT |= {"intermediate_size": 1536}
SMALL_SOUND = SMALL_TEXT | {"conv_dim": (128,) * 7}
RELATIVE = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}

ARCHITECTURES = {
    "BitModel": (IMAGE, {"depths": [2, 2, 2, 2]}),
    "ConvNextV2Model": (IMAGE, {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2]}),
    "CvtModel": (IMAGE, {"depth": [1, 2, 4]}),
    "EfficientNetModel": (IMAGE, B0),
    "FocalNetModel": (IMAGE, {}),
    "GLPNForDepthEstimation": (IMAGE, {}),
    "LevitModel": (IMAGE, {}),
    "MobileNetV1Model": (IMAGE, {}),
    "MobileViTModel": (IMAGE, {}),
    "PoolFormerModel": (IMAGE, {}),
    "RegNetModel": (IMAGE, {"groups_width": 8, "hidden_sizes": [48, 104, 208, 440]}),
    "SegformerForSemanticSegmentation": (IMAGE, {}),
    "SwiftFormerModel": (IMAGE, {}),
    "SwinModel": (IMAGE, {}),
    "AlbertModel": (TOKENS, SMALL_TEXT),
    "ConvBertModel": (TOKENS, SMALL_TEXT | {"embedding_size": 384}),
    "DebertaV2Model": (TOKENS, SMALL_TEXT | RELATIVE | {"vocab_size": 1000}),
    "MobileBertModel": (TOKENS, {"num_hidden_layers": 8}),
    "ModernBertModel": (TOKENS, SMALL_TEXT),
    "SqueezeBertModel": (TOKENS, SMALL_TEXT | {"embedding_size": 384}),
    "Wav2Vec2ConformerModel": (SOUND, SMALL_SOUND),
    "WavLMModel": (SOUND, SMALL_SOUND),
}


def write_model(name: str, x: np.ndarray, path: Path) -> None:
    import torch
    import transformers

    from benchmarks.export_networks import Fields

    given, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    module, example = Fields(kind(kind.config_class(**settings)), (0,)), torch.from_numpy(x)
    module.eval()
    # Untrained batch norms learn from the example, or values would fade away through the layers.
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.train().momentum = 1
    names = {"input_names": ["x"], "dynamic_axes": {"x": given.varying}}
    with torch.no_grad():
        module(torch.cat([example, example.flip(-1)]))
        torch.onnx.export(module.eval(), (example,), path, dynamo=False, **names)


def measure(name: str, threads: int, rounds: int) -> float:
    path, x = FOLDER / f"{name}.onnx", ARCHITECTURES[name][0].make(np.random.default_rng(0))
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write_model(name, x, draft := path.with_suffix(".draft"))
        draft.replace(path)
    calls = {engine: partial(start(path, threads), {"x": x}) for engine, start in ENGINES.items()}
    actual, expected = (calls[engine]()[0] for engine in ("kiln", "onnxruntime"))
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    ours, *theirs = timings = race(calls, rounds).values()
    ratio, times = max(map(ours.ratio_to, theirs)), (1e3 * median(x.calls) for x in timings)
    print(f"{name:34}", *(f"{ms:11.2f}" for ms in times), f"{ratio:7.2f}{error:8.0e}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=[""], help="pick the names that hold any")
    parser.add_argument("--threads", type=int, default=system.usable_cores())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(
        f"{'median ms':34}", *(f"{engine:>11}" for engine in ENGINES), f"{'ratio':>7}{'error':>8}"
    )
    names = [name for name in ARCHITECTURES if any(text in name for text in arguments.texts)]
    ratios = [measure(name, arguments.threads, arguments.rounds) for name in names]
    print(f"The geometric mean of {len(ratios)} is {geometric_mean(ratios):.2f}.")


if __name__ == "__main__":
    main()
