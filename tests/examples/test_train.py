"""The example's training loop, on images whose class is the place of a bright square."""

import runpy
from pathlib import Path

import numpy as np
from harness import random

from tensorkiln import Tensor

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train" / "train.py"))


def test_the_network_learns():
    labels = np.arange(320) % 4
    squares = np.kron(np.eye(4)[labels].reshape(-1, 1, 2, 2), np.ones((4, 4)))
    images = (squares + 0.3 * random(*squares.shape)).astype(np.float32)
    Tensor.manual_seed(0)
    network = EXAMPLE["make_network"](8, channels=4)
    first, *_, last = EXAMPLE["train"](network, images[:256], labels[:256], epochs=12, lr=0.02)
    assert last < first / 10
    assert EXAMPLE["accuracy"](network, images[256:], labels[256:]) > 0.95
