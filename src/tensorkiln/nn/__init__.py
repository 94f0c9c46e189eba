"""Layers with parameters, optimizers, and weights in safetensors files. All work under `jit`."""

from tensorkiln.nn.layers import (
    BatchNorm2d,
    Conv2d,
    Dropout,
    Embedding,
    LayerNorm,
    Linear,
    RMSNorm,
    Sequential,
)
from tensorkiln.nn.modules import Module
from tensorkiln.nn.optimizers import SGD, Adam, AdamW
from tensorkiln.nn.weights import load_safetensors, save_safetensors

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "RMSNorm",
    "Sequential",
    "load_safetensors",
    "save_safetensors",
]
