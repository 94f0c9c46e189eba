"""Sizes that are fixed at zero, in the operators that loop or count."""

import numpy as np
import pytest
from frontend.comparing import Call
from frontend.models import normal

QUOTA = np.array([3])


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "shape"),
    [
        ("NonZero", [normal(3, 0)], {}, (2, 0)),
        ("Unique", [normal(3, 0)], {"axis": 0}, (1, 0)),
        ("NonMaxSuppression", [normal(1, 3, 4), normal(1, 0, 3), QUOTA], {}, (0, 3)),
        ("LSTM", [normal(0, 5, 3), normal(1, 8, 3), normal(1, 8, 2)], {}, (0, 1, 5, 2)),
        ("Det", [normal(2, 0, 0)], {}, (2,)),
        ("DFT", [normal(2, 0, 1)], {}, (2, 0, 2)),
        ("RoiAlign", [normal(1, 2, 4, 4), normal(0, 4), QUOTA[:0]], {}, (0, 2, 1, 1)),
        ("MaxRoiPool", [normal(1, 2, 4, 4), normal(0, 5)], {"pooled_shape": [2, 3]}, (0, 2, 2, 3)),
    ],
)
def test_the_result_has_its_shape(op_type, operands, attributes, shape):
    call = Call(op_type, *operands, fixed=range(len(operands)), **attributes)
    assert call.interpreted()[0].shape == shape


def test_a_batch_that_is_fixed_at_zero_compiles():
    assert Call("Det", normal(0, 2, 2), fixed=(0,)).native()[0].shape == (0,)
