"""A gradient is whole, or it is an error."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import Tensor, jit, lang

pytestmark = pytest.mark.usefixtures("interpreted")


def written(h):
    z = Tensor.zeros(3)
    z[:2] = h
    z.realize()[2] = 1
    return z[:2]


def shared(h):
    np.from_dlpack(h)
    return h


ENDINGS = {
    "read": lambda h: h.realize(),
    "twice removed": lambda h: (h.realize() + 1).realize(),
    "opted out": lambda h: h.realize().requires_grad_(False),
    "written": written,
    "shared": shared,
    "replayed": jit(lambda h: h * 3),
    "replayed view": lambda h: jit(lambda y: y * 3)(h[::-1]),
}


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
def test_a_part_that_went_through_ended_history_is_missed(end):
    x = Tensor([1.0, 2.0])
    for _ in range(2):
        h = end(x * 2)
        with pytest.raises(RuntimeError, match="passes through"):
            (h * x).sum().backward()
        with pytest.raises(RuntimeError, match="passes through"):
            (h * x).sum().gradient(x)
    assert x.grad is None
    (h.detach() * x).sum().backward()
    assert x.grad.tolist() == h.tolist()


def test_with_flags_another_tensors_gradient_fails_only_when_it_is_looked_at():
    x, w = Tensor([1.0, 3.0]), Tensor([1.0, 1.0], requires_grad=True)
    ((x - x.mean().realize()) * w).sum().backward()
    assert w.grad.tolist() == [-1, 1]
    with pytest.raises(RuntimeError, match="realized or read"):
        x.grad.tolist()


def test_a_second_backward_is_whole_or_refused():
    w = Tensor([1.0, 2.0], requires_grad=True)
    square = w * w
    square.sum().realize().backward(retain_graph=True)
    (square + w).sum().realize().backward()
    assert w.grad.tolist() == [5, 9]
    with pytest.raises(RuntimeError, match="retain_graph"):
        (square + w).sum().backward()
    assert w.grad.tolist() == [5, 9]


def test_sharing_a_leaf_keeps_the_uses_before_and_after():
    w = Tensor([3.0], requires_grad=True)
    (w * 2 + shared(w) * 5).backward()
    assert w.grad.item() == 7


def test_a_tensor_that_is_flagged_after_it_was_computed_is_a_leaf():
    a = Tensor([1.0])
    b = (a * 2).realize().requires_grad_()
    (a.requires_grad_() * b).backward()
    assert (a.grad.item(), b.grad.item()) == (2, 1)


@pytest.mark.parametrize("is_captured", [False, True])
def test_backward_in_a_jitted_function_doesnt_stop_short_of_a_parameter(is_captured):
    w = Tensor([3.0], requires_grad=True)
    h = w * 2
    step = jit(lambda given: ((h if is_captured else given) * w).sum().backward())
    with pytest.raises(RuntimeError, match="outside the jitted function"):
        step(h)
    assert w.grad is None
    jit(lambda given: (given * w).sum().backward())(h.detach())
    assert w.grad.item() == 6


def test_a_kernel_has_no_gradient_and_leaves_that_of_its_operand():
    @lang.kernel
    def double(x, y):
        y[lang.global_id(0)] = 2 * x[lang.global_id(0)]

    w, y = Tensor([1.0, 2.0], requires_grad=True), Tensor.zeros(2)
    h, before = w * 3, y + 1
    double[1, 2](h, y)
    assert (y.tolist(), before.tolist()) == ([6, 12], [1, 1])
    with pytest.raises(kiln.UnsupportedError, match="kernel"):
        (y + w).sum().backward()
    (y.detach() * h).sum().backward()
    assert w.grad.tolist() == [18, 36]


def test_a_program_with_sizes_from_data_doesnt_drop_a_gradient():
    program = kiln.trace(lambda x: x[x > 0].sum(), {"x": Tensor([1.0])})
    w = Tensor([2.0], requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kiln.compiler, "compile_graph", kiln.compiler.pipeline.compile_graph)
        total = program(w)
    with pytest.raises(RuntimeError, match="depend on data"):
        (total + w).sum().backward()


@pytest.mark.parametrize("flag", [None, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda y: Tensor([[0.0, y]]),
        lambda y: Tensor.zeros(1) + [y],  # noqa: RUF005
        lambda y: Tensor.zeros(1, dtype="float64") + [y],  # noqa: RUF005
        lambda y: Tensor.zeros(1).assign([y]),
    ],
)
def test_a_gradient_isnt_lost_in_a_list(use, flag):
    x = Tensor(1.0, requires_grad=flag)
    with pytest.raises(RuntimeError, match="the gradient"):
        (use(x * 3).sum() + x).backward()
    (use((x * 3).detach()).sum() + x).backward()
    assert x.grad.item() == 1


@pytest.mark.parametrize(
    "fill", [lambda y: Tensor.full((2,), y), lambda y: Tensor.zeros(1).pad((1, 1), value=y)]
)
def test_a_filler_gets_its_gradient(fill):
    x = Tensor(1.0, requires_grad=True)
    (total := fill(x * 3).sum() + x).backward()
    assert (total.item(), x.grad.item()) == (7, 7)


def test_a_setting_that_needs_a_gradient_is_refused():
    x, slope = Tensor([-1.0]), Tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match="no gradient"):
        x.leaky_relu(slope)
    assert x.leaky_relu(slope.detach()).item() == -0.5
