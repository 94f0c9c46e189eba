"""Set KILN_TEST_GRAPHS to some thousands for a longer hunt."""

import os

import pytest
from harness import SCHEDULES, assert_matches_interpreter, compiled
from random_graphs import random_graph, random_runs

from tensorkiln import InputError, ModelError, ops
from tensorkiln.compiler import find_target

SEEDS = range(int(os.environ.get("KILN_TEST_GRAPHS", 32)))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_the_interpreter(seed):
    assert_runs_match(random_graph(seed), seed)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])  # these take longer to compile
def test_an_intricate_graph_matches_the_interpreter(seed):
    assert_runs_match(random_graph(seed, intricate=True), seed)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_a_random_graph_on_a_simulated_gpu(seed):
    target = find_target("sim:64" if seed % 2 else "sim:32")
    assert_runs_match(random_graph(seed, intricate=seed % 3 == 0), seed, target)


def assert_runs_match(graph, seed, target=None):
    try:
        model = compiled(graph, target or list(SCHEDULES.values())[seed % len(SCHEDULES)])
    except ModelError:  # right only if the requirements contradict each other
        for inputs in random_runs(graph, seed):
            with pytest.raises(InputError):
                ops.interpret(graph, inputs)
        return
    for inputs in random_runs(graph, seed):
        try:
            ops.interpret(graph, inputs)
        except InputError:
            with pytest.raises(InputError):
                model.run(**inputs)
        else:
            assert_matches_interpreter(model, **inputs)
