import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import Tensor


def through_a_slice(a, b):
    z = a * 2
    z[1:, ::-1] = b * a[0]
    return z


def through_repeated_indices(a, b):
    z = a.exp()
    z[[0, 2, 0], [1, 1, 1]] = b
    return z[[0, 0, 2]]


def through_masks(a, b):
    z = a * b
    z[a > 0.5] *= b[0]
    z[a < 0.2] = b[1]
    return z[z > 0.1]


def through_views(a, b):
    z = a.clone()
    before = z.sum(0)
    z.T.flip(0)[1] *= b
    z.reshape(9)[2:5] += before
    z[0, 0], z[1, 1] = z[1, 1], z[0, 0]
    return z


def through_arithmetic(a, b):
    values, _ = (a @ a.T / b).sort()
    return values.cumsum(1).logsumexp(0) + a.var(1) * a.max() + b.clamp(0.3, 0.6) ** 3


@pytest.mark.parametrize(
    "function",
    [through_a_slice, through_repeated_indices, through_masks, through_views, through_arithmetic],
)
def test_gradients_match_finite_differences(function):
    def loss(*tensors):
        return function(*tensors).sin().sum()

    generator = np.random.default_rng(0)
    arrays = [generator.random((3, 3)), generator.random(3) + 0.25]
    tensors = [Tensor(x) for x in arrays]
    loss(*tensors).backward()
    for n, tensor in enumerate(tensors):
        expected = np.zeros_like(arrays[n])
        for index in np.ndindex(expected.shape):
            for sign in (1, -1):
                nudged = [x.copy() for x in arrays]
                nudged[n][index] += sign * 1e-6
                expected[index] += sign * loss(*map(Tensor, nudged)).item() / 2e-6
        np.testing.assert_allclose(tensor.grad.numpy(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.usefixtures("interpreted")
class TestBookkeeping:
    def test_grad_refers_to_the_latest_version_that_the_result_used(self):
        z, x = Tensor([1.0, 2, 3]), Tensor([10.0, 20])
        z[:2] += x
        loss = (z * z).sum()
        z[0] = 0
        loss.backward()
        assert (z.grad.tolist(), x.grad.tolist()) == ([22, 44, 6], [22, 44])

    def test_live_views_and_intermediates_get_gradients_and_others_dont(self):
        x = Tensor.arange(4.0).reshape(2, 2)
        row, unused, whole = x[1], x[0], Tensor([1, 2])
        fixed = Tensor([1.0, 1.0], requires_grad=False)
        middle = row * whole * fixed
        (middle + row + x.detach()[0]).sum().backward()
        assert x.grad.tolist() == [[0, 0], [2, 3]]
        assert (row.grad.tolist(), middle.grad.tolist()) == ([2, 3], [1, 1])
        assert unused.grad is whole.grad is fixed.grad is None

    def test_gradients_accumulate_until_they_are_cleared(self):
        x = Tensor([1.0])
        shared = x * 2
        for expected in (2, 4, 6):
            shared.sum().backward()
            assert x.grad.item() == expected
        x.grad = None
        shared.backward([5.0])
        assert x.grad.item() == 10

    def test_history_ends_when_a_value_is_read(self):
        x = Tensor([1.0])
        middle = x * 2
        loss, other = middle.sum(), (middle * 3).sum()
        loss.item()
        with pytest.raises(RuntimeError, match="requires_grad=True"):
            loss.backward()
        other.backward()
        assert x.grad.item() == 6

    def test_flagged_history_lasts_until_backward(self):
        w = Tensor([3.0], requires_grad=True)
        loss = ((w * w).realize() * 2).sum()
        loss.item()
        with kiln.no_grad():
            w[0] = 0
        w.realize()
        loss.backward()
        assert w.grad.item() == 12
        with pytest.raises(RuntimeError, match="requires_grad=True"):
            loss.backward()

    def test_no_grad_and_detach_opt_out(self):
        w, z = Tensor([3.0], requires_grad=True), Tensor([0.0, 0.0])
        with Tensor.no_grad():
            cut = w * 2
            z[:1] = w
        z.detach()[1:] = w
        (cut * w + z).sum().backward()
        assert w.grad.item() == 12
        for result in (cut, (w * 2).detach()):
            with pytest.raises(RuntimeError, match="no history"):
                result.backward()

    def test_a_loop_of_writes_keeps_its_history(self):
        x, z = Tensor([1.0, 2.0]), Tensor.zeros(50, 2)
        for i in range(50):
            z[i] = x * i
        z.sum().backward()
        assert x.grad.tolist() == [1225, 1225]

    def test_descent_needs_no_flag_and_few_compiles(self, compiles):
        w, target = Tensor([0.0, 0.0]), Tensor([1.0, -2.0])
        for _ in range(40):
            w.grad = None
            loss = ((w - target) ** 2).sum()
            loss.backward()
            w -= 0.25 * w.grad
            w.realize()
        np.testing.assert_allclose(w.numpy(), [1, -2])
        assert len(compiles) < 8

    def test_history_can_serve_more_than_once(self):
        w, unused = Tensor([3.0], requires_grad=True), Tensor([1.0])
        loss = (w * w).sum().realize()
        assert [x.item() for x in loss.gradient(w, loss)] == [6, 1]
        with pytest.raises(RuntimeError, match="no gradient"):
            loss.gradient(unused)
        assert w.grad is None
        loss.backward(retain_graph=True).backward()
        assert w.grad.item() == 12

    def test_equal_elements_get_no_gradient_from_their_deviation(self):
        x = Tensor([[1.0, 1, 1], [1, 2, 3]])
        x.std(1).sum().backward()
        assert x.grad.tolist() == [[0, 0, 0], [-0.5, 0, 0.5]]
