"""Train the bundled digit classifier, and write it with some images that it has never seen.

pip install torch onnxscript scikit-learn
python examples/digits/train.py
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

HERE = Path(__file__).parent
EPOCHS, BATCH, LEARNING_RATE = 30, 64, 1e-2
SAMPLES_KEPT = 40
FULL_INK = 16


def convolution(channels_in: int, channels_out: int) -> nn.Module:
    layer = nn.Conv2d(channels_in, channels_out, kernel_size=3, padding=1)
    return nn.Sequential(layer, nn.BatchNorm2d(channels_out), nn.ReLU())


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    network = nn.Sequential(
        convolution(1, 16),
        convolution(16, 32),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 4 * 4, 10),
    )
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return nn.Sequential(network, nn.Softmax(dim=1)).eval()


def export(classifier: nn.Module, example: torch.Tensor, path: Path) -> None:
    model = torch.onnx.export(
        classifier,
        (example,),
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    ).model_proto
    graph = model.graph
    # The exporter's notes hold stack traces, with the paths of the machine that ran it.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    onnx.save(model, path)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    images = (digits.images[:, None] / FULL_INK).astype(np.float32)
    split = train_test_split(images, digits.target, test_size=0.2, random_state=0)
    seen, unseen, seen_labels, unseen_labels = map(torch.from_numpy, split)

    classifier = train(seen, seen_labels)
    right = int((classifier(unseen).argmax(1) == unseen_labels).sum())
    print(f"{right} of {len(unseen)} held-out images are classified correctly")

    export(classifier, unseen[:2], HERE / "digits.onnx")
    np.save(HERE / "images.npy", unseen[:SAMPLES_KEPT].numpy())
    np.save(HERE / "labels.npy", unseen_labels[:SAMPLES_KEPT].numpy())


if __name__ == "__main__":
    main()
