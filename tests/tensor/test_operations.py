import pickle

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import Tensor, dtypes

X = np.array([[0.5, -1.5, 2.25], [3.0, -0.75, 0.5]], np.float32)
N = np.array([[7, -7, 0], [3, -2, 9]], np.int32)

SAME_AS_NUMPY = """
    x+n x-1 2-x x*n x/2 1/x x//0.5 x%-2 n//-2 n%4 x**2 2**x abs(x)**1.5 n**3 -n +x ~n
    n&3 n|4 n^n n<<2 n>>1 x<n x<=.5 x>0 x>=.5 x==.5 n!=3 n<1<<40 x@x.T x[0]@x.T
    x.sum() x.sum(0) n.prod(1) x.max((0,1)) n.min(-1) x.mean(1) x.round() x.clip(0,1)
    x.argmax() n.argmin(1) (x>0).any(0) (x>0).all() (x>0).sum() x.cumsum(1) n.cumprod(0)
    x.sum(1,keepdims=True) x.flatten() x[None].squeeze() x[True] x[False] x[[]] x[:,[]]
    x[x>0] x[n[:,0]>4,1:] x[n%2,-1] x[[[0],[1]],[0,2]] x[()] x[0,0][...] x[0,0][None]
"""
SPELLED_OTHERWISE = {
    "x.var(1)": lambda: X.var(1, ddof=1),
    "x.std(correction=0)": X.std,
    "x.logsumexp(dim=0)": lambda: np.log(np.exp(X).sum(0)),
    "x.sort(descending=True).values": lambda: -np.sort(-X),
    "x.topk(1, 0, largest=False).indices": lambda: X.argmin(0)[None],
    "x.argsort()": X.argsort,
    "(x > 0).where(x, 0)": lambda: np.maximum(X, 0),
    "x.masked_fill(n > 3, 1)": lambda: np.where(N > 3, 1, X),
    "x.cat(n, dim=1)": lambda: np.hstack([X, N]),
    "Tensor.stack([x, x], -1)": lambda: np.stack([X, X], -1),
    "x.repeat(2, 1, 2)": lambda: np.tile(X, (2, 1, 2)),
    "x.pad((1, 0), 4)": lambda: np.pad(X, ((0, 0), (1, 0)), constant_values=4),
    "x.gather(1, n % 3)": lambda: np.take_along_axis(X, N % 3, 1),
    "x.split(2, 1)[1]": lambda: X[:, 2:],
    "x.shrink((None, (1, 3))).flip(1)": lambda: X[:, :0:-1],
    "x[0].expand(2, -1)": lambda: X[[0, 0]],
    "x.tril() + x.triu(1) * 2": lambda: np.tril(X) + np.triu(X, 1) * 2,
    "n.nonzero()": lambda: np.argwhere(N),
    "x.sign() + x.trunc() + x.exp2() + x.tan()": lambda: (
        np.sign(X) + np.trunc(X) + 2**X + np.tan(X)
    ),
    "(x.half() * 2).sum().float()": lambda: 2 * X.sum(),
    "Tensor.arange(5, -2, -3)": lambda: np.arange(5, -2, -3),
    "Tensor.arange(0, 1, 0.25)": lambda: np.linspace(0, 0.75, 4),
    "Tensor.linspace(0, 1, 3) + Tensor.eye(2, 3)": lambda: np.linspace(0, 1, 3) + np.eye(2, 3),
    "Tensor.full((2,), fill_value=4) * X[:, 0]": lambda: 4 * X[:, 0],
}


@pytest.mark.parametrize("text", [*SAME_AS_NUMPY.split(), *SPELLED_OTHERWISE])
def test_an_operation_means_what_numpys_does(text, interpreted):
    result = eval(text, globals(), {"x": Tensor(X), "n": Tensor(N)})
    expected = SPELLED_OTHERWISE.get(text, lambda: eval(text, {"x": X, "n": N}))()
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "dtype"),
    {
        "Tensor(1.5)": "float32",
        "Tensor([1, 2])": "int32",
        "Tensor([1 << 40])": "int64",
        "Tensor([True])": "bool",
        "Tensor([])": "float32",
        "Tensor(np.zeros(1))": "float64",
        "Tensor([1], dtype='float')": "float32",
        "Tensor.zeros(1, dtype=dtypes.int)": "int32",
        "Tensor.zeros(1, dtype=dtypes.bfloat16) * 2": "bfloat16",
        "Tensor.full((1,), fill_value=True)": "bool",
        "Tensor.arange(3)": "int32",
        "of('int32') * 1.5": "float32",
        "of('int32') / of('int64')": "float32",
        "of('int64') + of('float16')": "float16",
        "of('uint8') + of('int8')": "int16",
        "of('uint8') + 1": "uint8",
        "of('bool') + 1": "int32",
        "of('float32') + of('float64')[0]": "float32",
        "of('int8') + of('float64')[0]": "float64",
        "of('int32').sum()": "int64",
        "of('float16').argmax()": "int64",
        "of('int32').exp()": "float32",
    }.items(),
)
def test_dtypes_follow_pytorch(text, dtype):
    result = eval(text, globals(), {"of": lambda name: Tensor([1], dtype=name)})
    assert result.dtype.name == dtype


@pytest.mark.parametrize(
    "text", ["x + x.T", "x @ x", "x.reshape(4)", "x.sum(2)", "x[:0].max()", "x.item()", "bool(x)"]
)
def test_a_bad_operation_raises_at_once_what_numpy_raises(text):
    with pytest.raises((ValueError, IndexError)) as theirs:
        eval(text, {"x": X})
    with pytest.raises(ValueError) as ours:
        eval(text, {"x": Tensor(X)})
    assert isinstance(ours.value, IndexError) == isinstance(theirs.value, IndexError)


def test_numbers_and_offsets_that_vary_need_no_compile(compiles):
    t = Tensor(X)
    for row, factor in enumerate([2.0, 3.0]):
        np.testing.assert_array_equal((t[row] * factor).numpy(), X[row] * factor)
    assert len(compiles) == 1


def test_draws_follow_from_the_seed_in_whatever_order_they_are_computed():
    def draws(order):
        Tensor.manual_seed(7)
        tensors = [Tensor.rand(4000), Tensor.rand(4000), Tensor.randn(4000)]
        return [x.numpy() for x in tensors[::order]][::order]

    a, b, normal = draws(1)
    np.testing.assert_array_equal([a, b, normal], draws(-1))
    assert 0 <= a.min() < a.max() < 1
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.1
    np.testing.assert_allclose([a.mean(), normal.mean(), normal.std()], [0.5, 0, 1], atol=0.06)
    assert Tensor.rand(4000, seed=7).tolist() == a.tolist()


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_in_proportion(replacement):
    Tensor.manual_seed(0)
    draws = Tensor([1.0, 0.0, 3.0]).expand(4000, 3).multinomial(2, replacement).numpy()
    np.testing.assert_allclose(np.bincount(draws[:, 0]) / 4000, [0.25, 0, 0.75], atol=0.03)
    assert (draws[:, 0] == draws[:, 1]).any() == replacement


def test_contiguous_copies_only_when_it_must(interpreted):
    t = Tensor(X)
    t[1:].contiguous()[0, 0] = 1
    t.T.contiguous()[0, 0] = t.clone()[0, 0] = t.T.reshape(6)[0] = 9
    assert t[:, 0].tolist() == [0.5, 1]


def test_a_tensor_is_on_the_cpu():
    t = Tensor(X, device="cpu")
    assert (t.to("cpu") is t, t.device, t.to("int").dtype) == (True, "cpu", dtypes.int32)
    with pytest.raises(kiln.DeviceError):
        t.to("tpu:0")


def test_a_tensor_survives_pickling():
    t = pickle.loads(pickle.dumps(Tensor(X, requires_grad=True)))
    assert (t.tolist(), t.requires_grad) == (X.tolist(), True)


def test_scatter_writes_a_copy_where_gather_reads():
    t, index = Tensor.zeros(2, 3, dtype="int"), Tensor([[2, 0], [1, 1]])
    assert t.scatter(1, index, Tensor([[1, 2, 9], [3, 4, 9]])).tolist() == [[2, 0, 1], [0, 4, 0]]
    assert t.scatter(-2, index[1:], 7).tolist() == [[0, 0, 0], [7, 7, 0]]
    assert not t.any()


def test_one_hot_and_negative_padding():
    assert Tensor([[2], [0]]).one_hot(3).tolist() == [[[0, 0, 1]], [[1, 0, 0]]]
    assert Tensor([1, 2, 3]).pad((-1, 1), 9).tolist() == [2, 3, 9]


def test_an_integer_that_int32_cannot_hold_gets_int64():
    big = 2**31
    assert Tensor.arange(big - 1, big + 1).tolist() == [big - 1, big]
    assert Tensor.full((1,), -big - 1).tolist() == [-big - 1]
    assert Tensor.randint(1, low=big, high=big + 1).tolist() == [big]
    assert Tensor.randint(1, low=big - 1, high=big).dtype == np.int32
