import numpy as np
import pytest

from tensorkiln.graph import Layout, flatten, reshape_groups, unflatten
from tensorkiln.graph.layout import Panels
from tensorkiln.symbolic import Symbol

n = Symbol("n")


def test_flatten_and_unflatten_count_as_numpy_does():
    shape = (2, 1, 3, 4)
    for position, index in enumerate(np.ndindex(shape)):
        assert (flatten(index, shape), unflatten(position, shape)) == (position, index)


def test_channels_last_puts_the_channels_innermost():
    layout = Layout.channels_last(4)
    assert layout.stored_shape((n, 3, 5, 7)) == (n, 5, 7, 3)
    assert layout.offset((n, 3, 5, 7), (1, 2, 0, 1)) == 105 + 2 + 3


def test_a_last_panel_is_filled_up():
    layout = Layout((1, 0), Panels(1, 16))
    assert layout.stored_shape((5, 17)) == (2, 5, 16, 1)
    assert layout.offset((5, 17), (2, 16)) == 80 + 32


def test_axes_of_size_one_make_no_difference():
    assert Layout.channels_last(3).agrees_with(Layout.row_major(3), (n, 8, 1))
    assert not Layout.channels_last(3).agrees_with(Layout.row_major(3), (1, 8, n))


@pytest.mark.parametrize(
    ("old", "new", "groups"),
    [
        ((n, 12, 64), (n, 1, 768), [([0], [0]), ([1, 2], [2])]),
        ((n, 6), (2, 3 * n), [([0, 1], [0, 1])]),
        ((2, 3, 5), (3, 2, 5), [([0, 1], [0, 1]), ([2], [2])]),
        ((1, 1), (), []),
    ],
)
def test_reshape_groups(old, new, groups):
    assert reshape_groups(old, new) == groups
