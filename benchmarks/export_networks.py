"""Exports the suite's networks, some with each of PyTorch's two exporters."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

from benchmarks import suite

WHISPER, DETR = "openai/whisper-tiny", "facebook/detr-resnet-50"
BATCH, SEQUENCE = {0: "batch"}, {0: "batch", 1: "length"}
IMAGES = {0: "batch", 2: "height", 3: "width"}
HIDDEN = ("last_hidden_state",)


class Fields(nn.Module):
    """A transformers model that takes its inputs by position and gives a tuple."""

    def __init__(self, model: nn.Module, fields: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, *inputs):
        results = self.model(*inputs)
        return tuple(results[field] for field in self.fields)


class WhisperDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, ids, audio):
        states = self.decoder(ids, encoder_hidden_states=audio, use_cache=False)
        return {"logits": self.head(states.last_hidden_state)}


class Tagger(nn.Module):
    """Untrained: two recurrent layers that give each word a tag."""

    def __init__(self, layer: type[nn.RNNBase], bidirectional: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(5000, 128)
        self.layers = layer(128, 256, 2, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(256 * (1 + bidirectional), 17)

    def forward(self, words):
        return {"tags": self.head(self.layers(self.embedding(words))[0])}


def detr() -> nn.Module:
    """Its checkpoint names the backbone's weights as timm does, which would need torchvision."""
    renames = {
        r"model\.conv1": "model.embedder.embedder.convolution",
        r"model\.bn1": "model.embedder.embedder.normalization",
        r"\.layer(\d)": lambda found: f".encoder.stages.{int(found[1]) - 1}.layers",
        r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
        r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    weights = safetensors.torch.load_file(hf_hub_download(DETR, "model.safetensors"))
    for old, new in renames.items():
        weights = {re.sub(old, new, name): weight for name, weight in weights.items()}
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    settings = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None, config=settings, state_dict=weights, output_loading_info=True
    )
    if report["missing_keys"]:
        raise RuntimeError(f"{DETR} lacks {sorted(report['missing_keys'])}")
    return model


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    varying: list[dict[int, str]]  # the named axes of each input
    outputs: tuple[str, ...]
    dynamo: bool


def pretrained(kind: str, repo: str, **options: str) -> Callable[[], nn.Module]:
    return lambda: getattr(transformers, kind).from_pretrained(repo, **options)


MODELS = {
    "whisper-encoder": Network(
        lambda: transformers.WhisperModel.from_pretrained(WHISPER).encoder, [BATCH], HIDDEN, False
    ),
    "whisper-decoder": Network(WhisperDecoder, [SEQUENCE, BATCH], ("logits",), True),
    "detr": Network(detr, [IMAGES], ("logits", "pred_boxes"), False),
    "lstm": Network(lambda: Tagger(nn.LSTM, True), [SEQUENCE], ("tags",), False),
    "gru": Network(lambda: Tagger(nn.GRU, False), [SEQUENCE], ("tags",), False),
    "distilbert": Network(
        pretrained("AutoModel", "distilbert/distilbert-base-uncased"), [SEQUENCE] * 2, HIDDEN, False
    ),
    "t5-encoder": Network(
        pretrained("T5EncoderModel", "google-t5/t5-small", attn_implementation="eager"),
        [SEQUENCE] * 2,
        HIDDEN,
        True,
    ),
    "dinov2": Network(pretrained("AutoModel", "facebook/dinov2-small"), [IMAGES], HIDDEN, True),
    "wav2vec2": Network(
        pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"), [SEQUENCE], ("logits",), False
    ),
}


def write_model(name: str, path: Path) -> None:
    network = MODELS[name]
    module = Fields(network.build(), network.outputs).eval()
    *_, (_, feeds) = suite.cases_of(name)  # the last case has no size of 1 to be taken as fixed
    example = tuple(map(torch.from_numpy, feeds.values()))
    names = {"input_names": list(feeds), "output_names": list(network.outputs)}
    if network.dynamo:
        axes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in network.varying)
        program = torch.onnx.export(module, example, dynamic_shapes=(axes,), verbose=False, **names)
        program.save(path, external_data=False)
    else:
        named = dict(zip(feeds, network.varying, strict=True))
        with torch.no_grad():
            torch.onnx.export(module, example, path, dynamo=False, dynamic_axes=named, **names)
