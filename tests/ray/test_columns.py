import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

import tensorkiln as kiln
import tensorkiln.ray
from tensorkiln.ray.datasets import as_array, as_column, rows_by_shape
from tensorkiln.signature import TensorSpec


def spec(dtype, *shape):
    return TensorSpec("x", np.dtype(dtype), ("batch", *shape))


def test_the_exports():
    assert tensorkiln.ray.__all__ == ["deployment", "infer"]


@pytest.mark.parametrize("shape", [(), (3,), ("n",), (2, "n"), ("n", 2), (0,)])
@pytest.mark.parametrize("dtype", [np.bool_, np.int32, np.float16, ml_dtypes.bfloat16, object])
def test_a_tensor_survives_as_a_column(dtype, shape):
    sizes = (4, *(5 if size == "n" else size for size in shape))
    numbers = np.arange(np.prod(sizes)).reshape(sizes)
    array = (numbers.astype(str) if dtype is object else numbers).astype(dtype)
    column = as_column(spec(dtype, *shape), array)
    np.testing.assert_array_equal(as_array(spec(dtype, *shape), column[1:]), array[1:], strict=True)


def test_columns_are_fitted_to_their_inputs():
    assert as_array(spec("float32", 1), pa.array([1, 2])).tolist() == [[1.0], [2.0]]
    assert as_array(spec("int8", 2, 2), pa.array([[1, 2, 3, 4]])).tolist() == [[[1, 2], [3, 4]]]
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2)))
    assert as_array(spec("float32", "n", 2), tensors).shape == (3, 2, 2)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [([[1], None], "nulls"), ([[1, None]], "nulls"), ([[[1], []]], "unequal"), ([300], "beyond")],
)
def test_a_column_that_cannot_be_an_input_says_why(rows, reason):
    with pytest.raises(kiln.InputError, match=reason):
        as_array(spec("int8", "n"), pa.array(rows))


def test_rows_are_grouped_by_their_shapes():
    nested = pa.array([[[1, 2]], [], [[1]], [[3, 4]], [[5, 6]]])
    flat = pa.array([[1], [1], [1], [2], [1, 2]])
    assert [rows.tolist() for rows in rows_by_shape([nested, flat])] == [[0, 3], [1], [2], [4]]
