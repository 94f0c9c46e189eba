"""An edited graph is refused, or fails its run. It never strays outside its tensors."""

from dataclasses import replace

import numpy as np
import pytest
from harness import graph_of, random

import tensorkiln as kiln
from tensorkiln import dtypes, ops
from tensorkiln.graph import Graph, Measured
from tensorkiln.passes.rewriting import rewrite
from tensorkiln.signature import Port
from tensorkiln.symbolic import Symbol

HUGE = 1 << 26
N = Symbol("n")


def reloaded(graph):
    return kiln.load_buffer(kiln.save_buffer(kiln.Program(graph)))


def assert_run_fails(graph, fault, **inputs):
    executable = kiln.compile(reloaded(graph))
    with pytest.raises(kiln.InputError, match=fault):
        executable.run(inputs)


def with_attributes(graph, op, edit):
    (old,) = (node for node in graph.nodes if node.op is op)
    return rewrite(graph, replacements={old: op(*old.inputs, **old.attrs | edit(old.attrs))})


def branching():
    def either(x, flag):
        return ops.branch(flag, lambda: [x + 1], lambda: [-x])

    return graph_of(either, x=(4,), flag=(dtypes.bool_,))


def looping():
    return graph_of(lambda x: ops.loop(lambda _, s: [s[0] + 1, -s[0]], [x], limit=3), x=(4,))


def test_a_requirement_is_checked_even_if_it_was_left_out_and_its_node_is_dropped():
    def pick(x):
        return ops.reshape(ops.reshape(ops.narrow(x, 0, HUGE, 1), (1, 1)), ()) + 1

    graph = replace(graph_of(pick, x=("n",)), requirements=())
    assert_run_fails(graph, "a slice must lie inside", x=random(4))


def test_an_input_cannot_be_read_as_larger_than_it_is_declared():
    graph = replace(graph_of(lambda x: x + 1, x=(HUGE,)), inputs=(Port("x", dtypes.float32, (N,)),))
    assert_run_fails(graph, "the uses of 'x'", x=random(4))


def test_a_symbol_is_held_to_the_range_that_it_claims():
    graph = graph_of(lambda x: ops.narrow(x, 0, HUGE, 1) + 1, x=(Symbol("n", low=2 * HUGE),))
    assert_run_fails(graph, "the range of n", x=random(4))


def test_a_dimension_cannot_pass_for_one_of_the_compilers():
    graph = graph_of(lambda x: x + 1, x=(Symbol("\0threads", low=1),))
    with pytest.raises(kiln.ModelError, match="no dimension can be named"):
        kiln.compile(reloaded(graph))


def test_a_branch_must_give_the_sizes_that_it_declares():
    graph = with_attributes(branching(), ops.IF, lambda _: {"shapes": ((HUGE,),)})
    assert_run_fails(graph, "the results of", x=random(4), flag=np.array(True))


def test_a_loop_must_stack_the_sizes_that_it_declares():
    graph = with_attributes(looping(), ops.LOOP, lambda _: {"shapes": ((4,), (3, HUGE))})
    assert_run_fails(graph, "the results of", x=random(4))


def with_a_size_that_claims_to_be_huge(_):
    size = Measured.fresh(HUGE)
    return {"shapes": ((size,),), "defines": (size,)}


def with_inputs_of_an_unset_size(attrs):
    ports = (Port("0", dtypes.float32, (N,)),)
    return {name: replace(attrs[name], inputs=ports) for name in ("then", "otherwise")}


@pytest.mark.parametrize(
    ("graph", "op", "edit"),
    [
        (branching, ops.IF, with_a_size_that_claims_to_be_huge),
        (branching, ops.IF, with_inputs_of_an_unset_size),
        (looping, ops.LOOP, lambda _: {"shapes": ((HUGE,), (3, 4))}),
        (looping, ops.LOOP, lambda _: {"shapes": ((4,), (HUGE, 4))}),
        (looping, ops.LOOP, lambda _: {"limit": -1, "shapes": ((4,), (-1, 4))}),
        (looping, ops.LOOP, lambda _: {"carried": 2}),
    ],
)
def test_control_flow_that_does_not_add_up_is_refused(graph, op, edit):
    with pytest.raises(kiln.FormatError, match="is not valid"):
        reloaded(with_attributes(graph(), op, edit))


def test_a_host_call_cannot_write_wider_elements_than_its_result_has():
    seed = ops.host_call("random_seed", dtype=dtypes.int8, shape=())
    graph = Graph.of([], {"y": seed})
    with pytest.raises(kiln.FormatError, match="don't fit"):
        reloaded(with_attributes(graph, ops.HOST_CALL, lambda _: {"signature": (dtypes.int64,)}))


def test_a_branch_itself_is_no_output():
    graph = branching()
    with pytest.raises(kiln.FormatError, match="an output is not a tensor"):
        reloaded(replace(graph, outputs={"y": graph.outputs["y0"].inputs[0]}))
