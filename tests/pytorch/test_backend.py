"""The back end of `torch.compile`."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensorkiln as kiln
from tensorkiln.compat import torch_backend


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """Grows by each executable that is compiled."""
    torch.compiler.reset()
    torch.manual_seed(0)
    made, original = [], torch_backend.compile_on

    def counting(*arguments, **options):
        made.append(original(*arguments, **options))
        return made[-1]

    monkeypatch.setattr(torch_backend, "compile_on", counting)
    return made


def compiled(function, **options):
    return torch.compile(function, backend=torch_backend.backend, **options)


def test_it_is_found_with_no_import():
    script = """if True:
        import torch
        print(torch.compile(lambda x: x * 2 + 1, backend="tensorkiln")(torch.ones(2)).tolist())"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"[3.0, 3.0]\n"


def test_weights_are_frozen_and_sizes_stay_symbolic(compiles):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten()).eval()
    fast = compiled(model, dynamic=True)
    with torch.inference_mode():
        for shape in [(2, 3, 8, 9), (5, 3, 6, 11)]:
            assert_close(fast(x := torch.randn(shape)), model(x))
    assert [len(executable.inputs) for executable in compiles] == [1]


def test_it_works_with_inductors_freezing_on():
    script = """if True:
        import torch
        from torch import nn
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
        fast, x = torch.compile(model, backend="tensorkiln"), torch.randn(2, 4)
        with torch.no_grad():
            for _ in range(2):
                torch.testing.assert_close(fast(x), model(x))
                model[0].weight += 1"""
    variables = os.environ | {"TORCHINDUCTOR_FREEZING": "1"}
    assert subprocess.run([sys.executable, "-c", script], env=variables).returncode == 0


def test_modules_of_one_class_keep_their_own_weights(compiles):
    models, x = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.randn(2, 4)
    for model in models * 2:
        assert_close(compiled(model)(x), model(x))
    assert len(compiles) == 2


def test_weights_that_change_are_followed_and_then_become_inputs(compiles):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(model)
    for _ in range(5):
        assert_close(fast(x), model(x))
        nn.init.normal_(model.weight)
    assert [len(executable.inputs) for executable in compiles] == [1, 1, 2]


def test_a_gradient_is_refused():
    y = compiled(nn.Linear(4, 4))(torch.randn(2, 4))
    with pytest.raises(kiln.UnsupportedError, match="computes no gradients"):
        y.relu_().sum().backward()


def test_statistics_that_would_go_stale_are_refused():
    with pytest.raises(kiln.UnsupportedError, match=r"model\.eval\(\)"):
        compiled(nn.Sequential(nn.BatchNorm1d(4)))(torch.randn(3, 4))


def test_writes_reach_inputs_and_buffers():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            x[0] = 5
            return self.total * 2

    eager, fast = Accumulator(), compiled(Accumulator())
    for _ in range(4):
        ours, theirs = torch.ones(3), torch.ones(3)
        assert_close((fast(ours), ours, fast.total), (eager(theirs), theirs, eager.total))


def test_a_write_that_another_input_would_miss_is_refused():
    fast, x = compiled(lambda a, b: a.add_(1).sum() + b), torch.ones(4)
    assert fast(x[:2], x[2:]).tolist() == [5, 5]
    with pytest.raises(kiln.UnsupportedError, match="shares memory"):
        fast(x[:2], x[1:3])
    assert x.tolist() == [2, 2, 1, 1]


def test_complex_tensors_go_in_and_come_out():
    def function(x, z):
        return torch.fft.rfft(x) * z

    x, z = torch.randn(4), torch.randn(3, dtype=torch.complex64)
    assert_close(compiled(function)(x, z), function(x, z))


def test_numbers_may_vary_and_cross_a_graph_break():
    def function(x, count, scale):
        y, rows = x[:count] * scale, x.shape[0] + 1
        if y.sum() > 0:
            y = y + rows
        return y, rows

    fast = compiled(function, dynamic=True)
    for rows, count, scale in [(9, 3, 0.5), (8, 4, 1.5), (7, 2, 2.5), (7, -2, 3.5)]:
        x = torch.rand(rows, 2)
        assert_close(fast(x, count, scale), function(x, count, scale))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_other_dtypes_and_strides(dtype):
    def function(x):
        return x + x, x > 2

    x = torch.arange(6).reshape(2, 3).to(dtype).T
    assert_close(compiled(function)(x), function(x))


def test_graphs_without_inputs_or_without_results():
    def function(x):
        with torch.no_grad():
            torch.compiler.disable(lambda: None)()
            x.sum()
        torch.compiler.disable(lambda: None)()
        counts = torch.arange(3)
        torch.compiler.disable(lambda: None)()
        return x[counts > 0], x

    x = torch.randn(3)
    assert_close(compiled(function)(x), function(x))
    assert torch.is_grad_enabled()
