import pytest
from harness import assert_matches_at, build, graph_of, random

from tensorkiln import InputError, ops, passes
from tensorkiln.symbolic import minimum


def stacked(x, y):
    return ops.concat([ops.unsqueeze(x, [0]), ops.unsqueeze(y, [0])], 0)


def sizes_after(function, **inputs):
    graph = passes.unify_sizes(graph_of(function, **inputs))
    return [str(node.size) for node in graph.outputs.values()]


def test_sizes_that_must_be_equal_take_the_first_name():
    def three(x, y, z):
        return stacked(z, y), stacked(y, x), z

    assert sizes_after(three, x=("a",), y=("b",), z=("c",)) == ["2*a", "2*a", "a"]


def test_a_size_that_must_be_a_number_becomes_it():
    assert sizes_after(lambda x, y: (stacked(x, y), x), x=("n",), y=(5,)) == ["10", "5"]


def test_a_cap_that_must_not_bite_goes():
    def capped(x):
        head = ops.narrow(x, 0, 0, minimum(x.size, 512))
        return head, stacked(x, head)

    assert sizes_after(capped, x=("n",)) == ["n", "2*n"]


def test_sizes_that_only_broadcast_stay_apart():
    assert sizes_after(lambda x, y: (x + y, y), x=("n",), y=("m",)) == ["broadcast(m, n)", "m"]


def test_a_total_is_written_as_its_parts_and_still_checked():
    def masked(mask, past, new):
        return stacked(mask, ops.concat([past, new], 0))

    inputs = {"mask": ("total",), "past": ("past",), "new": ("new",)}
    assert sizes_after(masked, **inputs) == ["2*new + 2*past"]
    model = build(masked, **inputs)
    assert_matches_at(model, total=[9], past=[0], new=[9])
    with pytest.raises(InputError, match="'mask' set total to 3"):
        model.run(mask=random(3), past=random(2), new=random(2))
