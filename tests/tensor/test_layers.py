"""Each layer against its definition, written out in NumPy."""

import math

import numpy as np
import pytest
from harness import random
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

from tensorkiln import Tensor

X = np.array([-200, -7, -2.5, -0.5, 0, 0.5, 2.5, 7, 200], np.float32)


def close(tensor, expected):
    assert tensor.shape == np.shape(expected)
    assert_allclose(tensor.numpy(), expected, rtol=2e-5, atol=2e-5)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


ACTIVATIONS = {
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "hardtanh": lambda x: x.clip(-1, 1),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * np.expm1(x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "sigmoid": sigmoid,
    "logsigmoid": lambda x: -np.logaddexp(0, -x),
    "hardsigmoid": lambda x: (x + 3).clip(0, 6) / 6,
    "silu": lambda x: x * sigmoid(x),
    "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "softplus": lambda x: np.logaddexp(0, x),
    "softsign": lambda x: x / (1 + abs(x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "softmax": lambda x: np.exp(log_softmax(x, -1)),
    "log_softmax": lambda x: log_softmax(x, -1),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_gradient(name):
    x, meaning, weights = Tensor(X, requires_grad=True), ACTIVATIONS[name], random(len(X))
    y = getattr(x, name)()
    (y * Tensor(weights)).sum().backward()
    y.realize(x.grad)
    exact = X.astype(np.float64)
    close(y, meaning(exact))
    # Each corner at 0 takes the slope on its left.
    slopes = [(meaning(exact) - meaning(exact - 1e-7 * e)) @ weights / 1e-7 for e in np.eye(len(X))]
    close(x.grad, slopes)


def test_dtypes():
    assert Tensor([-1, 2]).relu().tolist() == [0, 2]
    assert Tensor([1]).sigmoid().dtype == np.float32
    half = Tensor([1, 2], "float16").softmax()
    assert half.numpy().tolist() == np.exp(log_softmax(np.array([1, 2]), 0)).astype("f2").tolist()


def windows(x, size, stride, padding, fill=0.0):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(padding, padding)] * 2, constant_values=fill)
    return sliding_window_view(padded, (size, size), (-2, -1))[..., ::stride, ::stride, :, :]


def test_convolutions():
    x, w, b = random(2, 3, 7, 6), random(4, 3, 3, 3), random(4)
    expected = np.einsum("ncyxij,ocij->noyx", windows(x, 3, 2, 1), w) + b[:, None, None]
    close(Tensor(x).conv2d(Tensor(w), Tensor(b), stride=2, padding=1), expected)
    close(Tensor(x[0]).conv2d(Tensor(w), Tensor(b), stride=2, padding=[(1, 1)] * 2), expected[0])
    line, taps = Tensor([[[1.0, 2, 3]]]), Tensor([[[1.0, 10]]])
    assert line.conv1d(taps, padding="same").tolist() == [[[21, 32, 3]]]
    assert line.conv1d(taps, padding=(1, -1)).tolist() == [[[10, 21]]]


def test_a_transposed_convolution_is_the_adjoint():
    x, w, y = random(2, 4, 8, 7), random(6, 2, 3, 2), random(2, 6, 4, 4)
    settings = {"stride": 2, "padding": 1, "groups": 2}
    back = Tensor(y).conv_transpose2d(Tensor(w), output_padding=1, **settings)
    close((back * Tensor(x)).sum(), (Tensor(x).conv2d(Tensor(w), **settings).numpy() * y).sum())


def test_pools():
    x = random(3, 7, 6)
    close(Tensor(x).max_pool2d(), windows(x, 2, 2, 0).max((-2, -1)))
    close(Tensor(x).avg_pool2d(3, 2, padding=1), windows(x, 3, 2, 1).mean((-2, -1)))
    inside = np.nanmean(windows(x, 3, 2, 1, np.nan), (-2, -1))
    close(Tensor(x).avg_pool2d(3, 2, padding=1, count_include_pad=False), inside)
    assert Tensor([1, 5, -2]).max_pool1d(2, ceil_mode=True).tolist() == [5, -2]


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_norms():
    x, w, b = random(2, 4, 4), random(4), random(4, seed=1)
    t, weight, bias = map(Tensor, (x, w, b))
    close(t.layernorm((0, 2)), standardized(x, (0, 2)))
    close(t.layer_norm(4, weight, bias), standardized(x, -1) * w + b)
    close(t.rms_norm(4, weight), x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w)
    grouped = standardized(x.reshape(2, 2, 8), -1).reshape(x.shape)
    close(t.group_norm(2, weight, bias), grouped * w[:, None] + b[:, None])
    close(t.batchnorm(weight, None, bias, weight, axis=-1), (x - b) * w * w)


def test_the_gradients_of_batch_norm():
    arrays = [random(*shape, dtype=np.float64) for shape in [(4, 3, 2), (3,), (3,)]]
    tensors = [Tensor(x, "float64", requires_grad=True) for x in arrays]
    tensors[0].batch_norm(None, None, *tensors[1:], training=True).sin().sum().backward()

    def loss(x, w, b):
        return np.sin(standardized(x, (0, 2)) * w[:, None] + b[:, None]).sum()

    for number, x in enumerate(arrays):
        way = random(*x.shape, seed=1)
        moved = [*arrays[:number], x + 1e-7 * way.astype(float), *arrays[number + 1 :]]
        close((tensors[number].grad * Tensor(way)).sum(), (loss(*moved) - loss(*arrays)) / 1e-7)


def attention(q, k, v, bias=0):
    return np.exp(log_softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]) + bias, -1)) @ v


def test_attention():
    q, k, v = random(4, 3, 8), random(2, 5, 8), random(2, 5, 6)
    causal = np.where(np.tri(3, 5), 0, -np.inf)
    y = Tensor(q).scaled_dot_product_attention(
        Tensor(k), Tensor(v), is_causal=True, enable_gqa=True
    )
    close(y, attention(q, k.repeat(2, 0), v.repeat(2, 0), causal))


def test_a_query_that_sees_nothing_gives_zeros_and_no_nan():
    q, mask = Tensor(random(2, 4), requires_grad=True), Tensor([[True, False], [False, False]])
    y = q.scaled_dot_product_attention(q, q, mask)
    y.sum().backward()
    close(y, [random(2, 4)[0], np.zeros(4)])
    close(q.grad, [np.ones(4), np.zeros(4)])


def test_dropout_keeps_the_mean_and_passes_gradients_where_it_kept():
    Tensor.manual_seed(0)
    x = Tensor.ones(4000, requires_grad=True)
    y = x.dropout(0.75)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4}
    assert y.numpy().mean() == pytest.approx(1, abs=0.1)
    assert x.grad.tolist() == y.tolist()
    assert x.dropout(0.75, training=False) is x
    assert not x.dropout(1).numpy().any()


def test_cross_entropy():
    x, labels, w = random(3, 4), [2, -100, 0], np.array([1, 2, 3, 4], np.float32)
    logs, logits = log_softmax(x, 1), Tensor(x, requires_grad=True)
    picked = -logs[[0, 2], [2, 0]]
    close(logits.cross_entropy(Tensor(labels), reduction="none"), [picked[0], 0, picked[1]])
    close(logits.cross_entropy(Tensor(labels), Tensor(w)), picked @ [3, 1] / 4)
    smooth = 0.9 * picked.mean() - 0.1 * logs[::2].mean()
    close(logits.sparse_categorical_crossentropy(Tensor([2, -1, 0]), label_smoothing=0.1), smooth)
    close(logits.cross_entropy(Tensor(np.exp(logs))), -(np.exp(logs) * logs).sum(1).mean())
    close(Tensor(logs).nll_loss(Tensor(labels), reduction="sum"), picked.sum())
    logits.cross_entropy(Tensor(labels)).backward()
    close(logits.grad, (np.exp(logs) - np.eye(4)[[2, 0, 0]]) * [[0.5], [0], [0.5]])


@pytest.mark.parametrize("label", [4, -1])
def test_a_class_that_doesnt_exist_is_an_error(label):
    with pytest.raises(IndexError):
        Tensor(random(1, 4)).cross_entropy(Tensor([label])).item()


def test_other_losses():
    x, y = 2 * random(9), sigmoid(random(9, seed=1))
    t, target, size = Tensor(x), Tensor(y), abs(x - y)
    close(t.mse_loss(target), (size**2).mean())
    close(t.l1_loss(target, "sum"), size.sum())
    close(t.smooth_l1_loss(target, "none", 2), np.where(size < 2, size**2 / 4, size - 1))
    entropy = -(y * np.log(sigmoid(x)) + (1 - y) * np.log(sigmoid(-x))).mean()
    close(t.binary_cross_entropy_with_logits(target), entropy)
    close(t.sigmoid().binary_cross_entropy(target), entropy)
    assert Tensor([0.0, 1]).binary_cross_entropy(Tensor([1.0, 1]), "none").tolist() == [100, 0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.conv2d(Tensor.ones(4, 2, 3, 3)), "channels must match"),
        (lambda x: x.conv2d(Tensor.ones(4, 3, 3, 3), padding="full"), "'same' or 'valid'"),
        (lambda x: x.conv2d(Tensor.ones(4, 3, 3, 3), stride=(1, 1, 1)), "don't fit 2 axes"),
        (lambda x: x.max_pool2d(9), "must fit in the padded input"),
        (lambda x: x.layer_norm(4), r"must end in \(4,\)"),
        (lambda x: x.mse_loss(x[:1]), "must have the shape"),
        (lambda x: x.mse_loss(x, "average"), "reduction must be"),
        (lambda x: x.dropout(2), "from 0 to 1"),
        (lambda x: x.batch_norm(None, None), "are needed"),
    ],
)
def test_mistakes_are_named_at_once(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(Tensor.ones(2, 3, 5, 5))
