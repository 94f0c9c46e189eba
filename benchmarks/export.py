"""Export or download the big models. A file that is already there is kept."""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from torch import nn

from benchmarks import export_classical, export_networks, zoo
from tensorkiln.api.hub import local_path

CLASSIFIERS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
DECODERS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PUBLISHED = {
    "minilm": "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
    "minilm-int8": "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx",
    "piper": "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
}
IMAGE = (3, 224, 224)


class Logits(nn.Module):
    """A transformers classifier, from a tensor to a tensor."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels):
        return self.classifier(pixels).logits


class DecodingStep(nn.Module):
    """A language model with its cache as a flat list: each layer's keys, then its values."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, ids, mask, past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.decoder(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(tensor for x in cache.layers for tensor in (x.keys, x.values))


def write_model(name: str, path: Path) -> None:
    torch.manual_seed(0)
    if name in PUBLISHED:
        shutil.copyfile(local_path(PUBLISHED[name]), path)
    elif name in export_networks.MODELS:
        export_networks.write_model(name, path)
    elif name in export_classical.MODELS:
        export_classical.write_model(name, path)
    elif name in DECODERS:
        write_decoder(DECODERS[name], path)
    elif name == "mlp":
        write_batched(scorer(), (32,), "features", "scores", path)
    else:
        write_batched(Logits(classifier(name)), IMAGE, "pixels", "logits", path)


def scorer() -> nn.Module:
    """So small that a run is mostly the cost of the call."""
    hidden = [layer for width in (32, 64) for layer in (nn.Linear(width, 64), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(64, 4), nn.Softmax(dim=1))


def classifier(name: str) -> nn.Module:
    if name in CLASSIFIERS:
        return transformers.AutoModelForImageClassification.from_pretrained(CLASSIFIERS[name])
    settings = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    untrained = transformers.MobileNetV2ForImageClassification(settings)
    # Without statistics to normalize by, random weights shrink the activations to nothing.
    torch.optim.swa_utils.update_bn([torch.randn(8, *IMAGE)], untrained)
    return untrained


def write_batched(
    module: nn.Module, shape: tuple[int, ...], takes: str, gives: str, path: Path
) -> None:
    _write(module, (torch.randn(2, *shape),), ({0: "batch"},), [takes], [gives], path)


def write_decoder(repo: str, path: Path) -> None:
    decoder = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    # The exporter would take sizes of 1, or equal sizes, for part of the model.
    batch, cached, new = 2, 5, 3
    mask = torch.ones(batch, cached + new, dtype=torch.int64)
    with torch.no_grad():
        layers = decoder(mask[:, :cached], use_cache=True).past_key_values.layers
    past = [tensor.contiguous() for x in layers for tensor in (x.keys, x.values)]
    slots = [f"{layer}.{part}" for layer in range(len(layers)) for part in ("key", "value")]

    def varying(*axes: int) -> dict[int, object]:
        return dict.fromkeys(axes, torch.export.Dim.DYNAMIC)

    _write(
        DecodingStep(decoder),
        (torch.ones(batch, new, dtype=torch.int64), mask, past),
        (varying(0, 1), varying(0, 1), [varying(0, 2) for _ in past]),
        ["input_ids", "attention_mask", *(zoo.CACHE_PREFIX + slot for slot in slots)],
        ["logits", *(f"present.{slot}" for slot in slots)],
        path,
    )


def _write(
    module: nn.Module, example: tuple, axes: tuple, takes: list[str], gives: list[str], path: Path
) -> None:
    program = torch.onnx.export(
        module.eval(),
        example,
        dynamic_shapes=axes,
        input_names=takes,
        output_names=gives,
        verbose=False,
    )
    program.save(path, external_data=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    zoo.FOLDER.mkdir(parents=True, exist_ok=True)
    for name in zoo.chosen_models(parser, parser.parse_args().models):
        path = zoo.path_of(name)
        if not path.exists():
            print(f"Writing {path}", flush=True)
            # An export that is interrupted must leave nothing that passes for a model.
            with tempfile.TemporaryDirectory(dir=zoo.FOLDER) as drafts:
                write_model(name, Path(drafts, path.name))
                Path(drafts, path.name).replace(path)


if __name__ == "__main__":
    main()
