"""Random kernels must do what an interpreter says, which gives each thread its own generator."""

import math
import operator
import os
import random
from dataclasses import replace

import numpy as np
import pytest
from simulated import at, build, new_kernel, thread_of, wave_of

from tensorkiln import codegen, dtypes
from tensorkiln.backends.gpu.simulation import native_module, simulated_module
from tensorkiln.errors import DeviceError
from tensorkiln.loops import For, If, Repeat
from tensorkiln.runtime.linker import ObjectFile
from tensorkiln.targets import AVX512, NEON, SSE

GROUPS, INPUTS = 2, 256
SHAPES = [(64,), (70,), (96,), (5, 3, 5), (16, 5), (1, 66), (3,)]
GROUP, WAVE, THREAD = range(3)  # what is sure to agree on a value, or on being somewhere


class Author:
    def __init__(self, seed, wave, arrays):
        self.rng = rng = random.Random(seed)
        self.b, self.x, self.y, self.total = new_kernel(rng.choice(SHAPES), **arrays)
        b = self.b
        self.count, self.thread = math.prod(b.function.group), thread_of(b)
        self.carelessness = rng.choice([0, 0, 0, 0.3])  # it may then put a meeting anywhere
        self.exits = rng.choice([GROUP, GROUP, WAVE, THREAD])  # who leaves together
        self.shared, self.local = b.shared(dtypes.int64, self.count), b.local(dtypes.int64, 4)
        for index in range(4):
            b.store(self.local, index, index)
        thread = b.index(self.thread)
        self.mine = b.group_id() * self.count + thread
        values = [(b.group_id(), GROUP), (b.index(3), GROUP), (thread / wave, WAVE)]
        values += [(thread, THREAD), (b.local_id(0), THREAD), (b.local_id(1), THREAD)]
        variables = [(b.variable(value), level) for value, level in values[1:4]]
        self.block(values, variables, GROUP, depth=0, loop=None)

    def value(self, values, level=THREAD):
        a, b = (self.rng.choice([x for x, known in values if known <= level]) for _ in range(2))
        return self.rng.choice([a, a + b, a - b, a * 3 + 1, (a ^ b >> 1) + 2])

    def meets(self, level, needed):
        return level <= needed or self.rng.random() < self.carelessness

    def block(self, values, variables, level, depth, loop):
        b, rng, values, variables = self.b, self.rng, list(values), list(variables)
        for _ in range(rng.randint(2, 4) if depth else 7):
            among = rng.choice([GROUP, WAVE, THREAD])
            value, inner = self.value(values, among), max(level, among)
            kinds = ["set", "get", "load", "local", "barrier", "exchange", "exit", "atomic", "new"]
            match rng.choice(kinds + ["if", "if", "for", "repeat"] * (depth < 2)):
                case "new":
                    variables.append((b.variable(value), inner))
                case "set":
                    variable, known = rng.choice(variables)
                    if level <= known:
                        variable.set(variable.get() + self.value(values, known))
                case "get":
                    variable, known = rng.choice(variables)
                    values.append((variable.get(), known))
                case "load":
                    index = rng.choice([value & INPUTS - 1, b.index(self.thread) + (value & 7)])
                    values.append((b.load(self.x, at(index)), THREAD))
                case "local":
                    b.store(self.local, at(value & 3), self.value(values))
                    values.append((b.load(self.local, at(self.value(values) & 3)), THREAD))
                case "atomic":
                    b.atomic_update("add", self.total, at(value & 1), self.value(values))
                case "barrier" if self.meets(level, GROUP):
                    b.store(self.shared, self.thread, self.value(values))
                    b.barrier()
                    source = b.apply("rem", self.value(values) & 255, self.count)
                    values.append((b.load(self.shared, at(source)), THREAD))
                    b.barrier()
                case "exchange" if self.meets(level, WAVE):
                    lane = self.value(values) & (1 if self.count % 32 else 31)  # one that exists
                    values.append((b.exchange(value, lane + 64), THREAD))
                case "exit" if inner <= self.exits or (loop is not None and inner <= loop):
                    if loop is not None and inner <= loop:
                        b.break_if((value & 3).equals(1))
                    else:
                        with b.when((value & 7).equals(5)):
                            b.return_()
                        level = inner
                case "if":
                    with b.when((value & 3) < 2):
                        self.block(values, variables, inner, depth + 1, loop)
                    if rng.random() < 0.5:
                        with b.otherwise():
                            self.block(values, variables, inner, depth + 1, loop)
                case "for":
                    with b.range(at(value & 3)) as i:
                        self.block(
                            [*values, (b.index(i), GROUP)], variables, inner, depth + 1, loop
                        )
                case "repeat":
                    trips = b.variable(value & 3)
                    with b.repeat():
                        left = trips.get()
                        b.break_if(left <= 0)
                        trips.set(left - 1)
                        self.block([*values, (left, inner)], variables, inner, depth + 1, inner)
        result = b.load(self.y, at(self.mine)) * 7 + values[-1][0] + rng.choice(variables)[0].get()
        b.store(self.y, at(self.mine), result)


FUNCTIONS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq")}
FUNCTIONS |= {"and": operator.and_, "xor": operator.xor, "shr": operator.rshift}
FUNCTIONS |= {"div": operator.floordiv, "rem": operator.mod}


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


def run_block(block, known, shared, ids, trips=()):
    """Yields at each meeting, with the trips of the loops around it. Returns how it was left."""

    def get(value):
        return value.detail if value.op == "constant" else known[value]

    for step in block:
        left = None
        if isinstance(step, If):
            side = step.body if get(step.condition) else step.otherwise
            left = yield from run_block(side, known, shared, ids, trips)
        elif isinstance(step, For | Repeat):
            for trip in range(get(step.count) if isinstance(step, For) else 99):
                known[getattr(step, "index", None)] = trip
                if left := (yield from run_block(step.body, known, shared, ids, (*trips, trip))):
                    break
            left = None if left == "break" and isinstance(step, Repeat) else left
        elif step.op in ("break", "return"):
            left = step.op
        elif step.op in ("barrier", "exchange"):
            known[step] = yield (step, trips), list(map(get, step.operands))
        else:
            known[step] = evaluate(step, list(map(get, step.operands)), shared, ids)
        if left:
            return left
    return None


def evaluate(step, operands, shared, ids):
    match step.op, *operands:
        case ("local_id" | "group_id",):
            return ids[step.op][step.detail]
        case ("shared",):
            return shared, 0
        case ("local" | "variable",):
            return {}, 0
        case "offset", (array, index), more:
            return array, index + more
        case "load" | "get", (array, index):
            return int(array[index])
        case ("store", new, (array, index)) | ("set", (array, index), new):
            array[index] = new
        case "atomic_update", (array, index), more:
            array[index] = wrapped(int(array[index]) + more)
        case op, a, b if op != "extent":
            return wrapped(FUNCTIONS[op](a, b))
    return None


def interpret(kernel, wave, arrays):
    """Whether every meeting is attended by all who must."""
    for group in range(GROUPS):
        shared, threads = {}, []
        for z, y, x in np.ndindex(*reversed(kernel.group)):
            known = {p: (array, 0) for p, array in zip(kernel.parameters, arrays, strict=True)}
            ids = {"local_id": (x, y, z), "group_id": (group,)}
            threads.append(run_block(kernel.body, known, shared, ids))
        waits = [next(thread, None) for thread in threads]
        while any(waits):
            teams = [("exchange", range(len(waits))[n : n + wave]) for n in range(0, 96, wave)]
            for op, team in [*teams, ("barrier", range(len(waits)))]:
                places = {waits[n] and waits[n][0] for n in team}
                if len(places) == 1 and (place := places.pop()) and place[0].op == op:
                    break
            else:
                return False
            offers = [waits[n][1] for n in team]
            for n, offer in zip(team, offers, strict=True):
                try:
                    waits[n] = threads[n].send(offers[offer[1] % wave][0] if offer else None)
                except StopIteration:
                    waits[n] = None
    return True


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILN_RANDOM_KERNELS", "24"))))
def test_a_random_kernel_does_what_the_interpreter_says(seed):
    target = ["sim:32", "cpu:32", "sim:64", "cpu:64", "cpu:16", "cpu:4"][seed % 6]
    x = np.random.default_rng(seed).integers(0, 1000, INPUTS)
    arrays = {"x": x, "y": np.zeros(GROUPS * 96, np.int64), "total": np.zeros(2, np.int64)}
    expected = [array.copy() for array in arrays.values()]
    kernel = Author(seed, wave_of(target), arrays).b.function
    if interpret(kernel, wave_of(target), expected):
        build(kernel, target)(GROUPS, *arrays.values())
        np.testing.assert_equal(list(arrays.values()), expected)
    else:
        # Like the interpreter, only the simulator misses a thread that has returned.
        returns = any(x.op == "return" for x in kernel.instructions())
        launch = build(kernel, f"sim:{wave_of(target)}" if returns else target)
        with pytest.raises(DeviceError, match="divergent"):
            launch(GROUPS, *arrays.values())


@pytest.mark.parametrize("target", [SSE, AVX512, NEON], ids=lambda target: target.name)
def test_it_compiles_for_other_processors_too(target):
    arrays = dict.fromkeys(["x", "y", "total"], np.zeros(INPUTS, np.int64))
    kernels = [Author(3, 32, arrays).b.function]
    for module in (
        native_module(kernels, target),
        simulated_module(kernels, replace(target, wave=32)),
    ):
        assert "kernel" in ObjectFile(codegen.object_code(module, target)).exports
