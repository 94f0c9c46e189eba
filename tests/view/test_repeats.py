import pytest

from tensorkiln.view.repeats import find_repeats


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ("", []),
        ("abcabd", []),
        ("xababab", [(1, 2, 3)]),
        ("aaaabaaaabaaaab", [(0, 5, 3)]),
        ("abcabc-dddddd", [(0, 3, 2), (7, 1, 6)]),
        ("abcabcabcccccc", [(0, 3, 3), (9, 1, 5)]),
    ],
)
def test_the_repeats_that_hide_most_are_taken(items, expected):
    assert find_repeats(items) == expected
