"""Seeded random graphs with symbolic sizes.

Data are small whole numbers, and every step keeps them so. Any order of summation then gives the
same bits, and a comparison or a cast can't flip on a rounding error. Steps that do round come last.
"""

import itertools
import random
from functools import partial

import numpy as np
from harness import graph_of

from tensorkiln import ModelError, dtypes, ops
from tensorkiln.symbolic import Expr, Symbol, evaluate, hint, minimum, product

SYMBOLS = ("n", "m")
FIXED_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17)
RUN_TIME_SIZES = (0, 1, 1, 2, 3, 7, 8, 9, 17)
DTYPES = (
    *[dtypes.float32] * 6,
    *(dtypes.float64, dtypes.int64, dtypes.int32, dtypes.int8, dtypes.uint8, dtypes.uint16),
)
COMBINERS = ("add", "maximum", "minimum")
MAX_ELEMENTS = 300_000  # with each symbol at its hint, which is far above its run-time sizes
LIMIT = 50  # products of values this small add up exactly in float32


def random_graph(seed, *, intricate=False):
    """An `intricate` one also has control flow, sizes from data and the specialized kernels."""
    grower = (_IntricateGrower if intricate else _Grower)(seed)
    inputs = {f"x{n}": grower.description() for n in range(grower.between(1, 3))}
    return graph_of(grower.grow, **inputs)


def random_runs(graph, seed, count=4):
    """Inputs at random sizes, of which the graph may refuse the first."""
    chooser, generator = random.Random(seed), np.random.default_rng(seed)
    choices = list(itertools.product(RUN_TIME_SIZES, repeat=len(SYMBOLS)))
    chooser.shuffle(choices)
    runs = [dict(zip(map(Symbol, SYMBOLS), sizes, strict=True)) for sizes in choices]
    needs = graph.input_requirements
    suitable = (run for run in runs[1:] if all(need.holds(run) for need in needs))
    for sizes in (runs[0], *itertools.islice(suitable, count - 1)):
        yield {
            port.name: _whole(generator, [evaluate(n, sizes) for n in port.shape], port.dtype)
            for port in graph.inputs
        }


def _whole(generator, shape, dtype):
    return np.asarray(generator.integers(0 if dtype.kind == "u" else -4, 5, shape), dtype)


def _tamed(x):
    return ops.clip(x, -LIMIT, LIMIT) if dtypes.is_float(x.dtype) else x


class _Grower:
    """Each step takes a node and gives a new one, or None if it doesn't apply."""

    def __init__(self, seed):
        chooser = random.Random(seed)
        self.pick, self.between, self.sample = chooser.choice, chooser.randint, chooser.sample
        self.generator = np.random.default_rng(seed)
        self.nodes = []

    def one_in(self, n):
        return self.between(1, n) == 1

    def description(self):
        rank = self.pick((0, 1, 2, 2, 3, 3, 3, 4, 4, 4))
        sizes = [self.pick(SYMBOLS if self.one_in(4) else FIXED_SIZES) for _ in range(rank)]
        return self.pick(DTYPES), *sizes

    def steps(self):
        return [
            *(self.reshape, self.transpose, self.narrow, self.broadcast, self.unary) * 2,
            *(self.binary,) * 4,
            *(self.where, self.cast, self.reduce, self.center, self.scan, self.matmul, self.matmul),
            *(self.conv, self.pool, self.concat, self.pad, self.gather, self.positions),
            self.equate,
        ]

    def extend(self, count):
        for _ in range(count):
            x = self.pick(self.nodes) if self.one_in(3) else self.nodes[-1]
            try:
                node = self.pick(self.steps())(x)
            except ModelError:
                continue
            if node is not None and node.rank <= 5 and hint(node.size) <= MAX_ELEMENTS:
                self.nodes.append(node)
        return self.nodes[-1]

    def grow(self, **inputs):
        self.nodes += inputs.values()
        last = self.extend(self.between(2, 18))
        others = [self.pick(self.nodes) for _ in range(self.between(0, 3))]
        return [self.rounding(x) if self.one_in(4) else x for x in (last, *others)]

    def axis(self, x):
        return self.between(0, max(x.rank - 1, 0))

    def axes(self, x):
        return self.sample(range(x.rank), self.between(min(x.rank, 1), x.rank))

    def constant(self, shape, dtype):
        """It is broadcast along the axes that are symbolic."""
        fixed = [n if isinstance(n, int) else 1 for n in shape]
        return ops.broadcast_to(ops.constant(_whole(self.generator, fixed, dtype)), shape)

    def partner(self, x):
        """Something that broadcasts against `x`, or now and then something that only may."""
        is_bold = self.one_in(4)

        def fits(node):
            pairs = zip(node.shape[::-1], x.shape[::-1], strict=False)
            return all(a in (1, b) or (is_bold and isinstance(a + b, Expr)) for a, b in pairs)

        if self.one_in(3):
            return self.constant([1 if self.one_in(2) else n for n in x.shape], x.dtype)
        return self.cast(self.pick(list(filter(fits, self.nodes))), x.dtype)

    def reshape(self, x):
        sizes, axis = list(x.shape), self.axis(x)
        factors = [f for f in (2, 3, 4) if sizes and sizes[axis] % f == 0]
        if factors and self.one_in(2):
            factor = self.pick(factors)
            sizes[axis : axis + 1] = self.sample([factor, sizes[axis] // factor], 2)
        elif self.one_in(4):
            sizes.insert(axis, 1)
        elif self.one_in(3):
            sizes = self.sample(sizes, x.rank)
        else:
            sizes[axis : axis + 2] = [product(sizes[axis : axis + 2])]
        return ops.reshape(x, sizes)

    def transpose(self, x):
        return ops.transpose(x, self.sample(range(x.rank), x.rank))

    def narrow(self, x):
        if x.rank == 0:
            return None
        axis, step = self.axis(x), self.pick((1, 1, 2, 3, -1, -2))
        size = x.shape[axis]
        skipped = minimum(self.between(0, 2), size)
        count = (size - skipped + abs(step) - 1) // abs(step)
        return ops.narrow(x, axis, skipped if step > 0 else size - 1 - skipped, count, step)

    def broadcast(self, x):
        axis = self.axis(x)
        size = self.pick([*FIXED_SIZES, *self.pick(self.nodes).shape])
        x = x if x.shape[axis : axis + 1] == (1,) else ops.unsqueeze(x, [axis])
        return ops.broadcast_to(x, ops.with_size(x.shape, axis, size))

    def equate(self, x):
        """Makes a symbolic size one that a run must match to another."""
        axis, sizes = self.axis(x), [n for y in self.nodes for n in y.shape if isinstance(n, Expr)]
        return ops.reshape(x, ops.with_size(x.shape, axis, self.pick(sizes))) if sizes else None

    def unary(self, x):
        return self.pick((ops.neg, ops.absolute, lambda x: ops.maximum(x, 0), lambda x: x + 1))(x)

    def binary(self, x):
        operator = self.pick((ops.add, ops.sub, ops.mul, ops.maximum, ops.minimum))
        result = operator(*self.sample([x, self.partner(x)], 2))
        return _tamed(result) if operator is ops.mul else result

    def where(self, x):
        self.nodes.append(condition := ops.less(x, self.partner(x)))
        return ops.where(condition, self.partner(x), x)

    def cast(self, x, dtype=None):
        dtype = self.pick(DTYPES) if dtype is None else dtype
        return x if dtype == x.dtype else _tamed(ops.cast(x, dtype))

    def positions(self, x):
        return x + self.cast(ops.positions(x.shape, self.axis(x)), x.dtype)

    def reduce(self, x):
        return _tamed(ops.reduce(x, self.pick(COMBINERS), self.axes(x), keepdims=self.one_in(2)))

    def center(self, x):
        return _tamed(x - ops.reduce(x, self.pick(COMBINERS), self.axes(x)))

    def scan(self, x):
        return _tamed(ops.scan(x, self.pick(COMBINERS), self.axis(x)))

    def matmul(self, x):
        if x.rank >= 2 and self.one_in(2):
            alike = self.pick([node for node in self.nodes if node.shape == x.shape])
            order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
            right = ops.transpose(self.cast(alike, x.dtype), order)
        else:
            right = self.constant((*x.shape[-1:], self.pick(FIXED_SIZES)), x.dtype)
        return _tamed(ops.matmul(*((right, x) if x.rank >= 2 and self.one_in(4) else (x, right))))

    def window(self, x):
        axes = range(x.rank - 2)
        return tuple(self.between(1, 3) for _ in axes), {
            "strides": tuple(self.pick((1, 1, 2, 3)) for _ in axes),
            "dilations": tuple(self.pick((1, 1, 2)) for _ in axes),
            "pads": tuple((self.between(0, 2), self.between(0, 2)) for _ in axes),
        }

    def conv(self, x):
        if x.rank < 3 or not isinstance(channels := x.shape[1], int):
            return None
        groups = self.pick([g for g in (1, 1, 2, 3, channels) if g and channels % g == 0])
        sizes, window = self.window(x)
        shape = (groups * self.pick(FIXED_SIZES), channels // groups, *sizes)
        return _tamed(ops.conv(x, self.constant(shape, x.dtype), groups=groups, **window))

    def pool(self, x):
        sizes, window = self.window(x)
        return _tamed(ops.pool(x, self.pick(COMBINERS), sizes=sizes, **window))

    def concat(self, x):
        axis = self.axis(x)
        rest = ops.with_size(x.shape, axis, 0)
        fitting = [
            y for y in self.nodes if y.rank == x.rank and ops.with_size(y.shape, axis, 0) == rest
        ]
        fitting.append(self.constant(ops.with_size(x.shape, axis, self.between(0, 3)), x.dtype))
        pieces = [x, *(self.cast(self.pick(fitting), x.dtype) for _ in range(self.between(1, 3)))]
        return ops.concat(self.sample(pieces, len(pieces)), axis)

    def pad(self, x):
        amounts = (0, 0, 0, 1, 2, 8)
        pads = [(self.pick(amounts), self.pick(amounts)) for _ in x.shape]
        return ops.pad(x, pads, self.between(0, 1))

    def gather(self, x):
        if x.rank == 0:
            return None
        axis = self.axis(x)
        source = self.pick([*self.nodes, self.constant(self.sample((1, 3, 8), 1), dtypes.int64)])
        size = ops.dims(x.shape[axis])
        indices = ops.mod(ops.cast(source, dtypes.int64), size)
        return ops.gather(x, [indices - size if self.one_in(3) else indices], axis)

    def rounding(self, x):
        x = self.cast(x, dtypes.float32)
        if x.rank == 0:
            return ops.tanh(x)
        if x.rank < 3 or self.one_in(2):
            return ops.softmax(x, self.axis(x))
        x = _tamed(x)
        keys = ops.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
        if hint(x.size * x.shape[-2]) > 8 * MAX_ELEMENTS:
            return ops.tanh(x)
        return ops.matmul(ops.softmax(ops.matmul(x, keys) * 0.125, -1), x)


class _IntricateGrower(_Grower):
    depth = 0  # how many bodies are being grown, one within another

    def steps(self):
        control = (self.branch, self.loop, self.loop) * (2 if self.depth < 2 else 0)
        others = (self.measure, self.select, self.scatter, self.argsort, self.quantized)
        return [*super().steps(), *control, *others * 2]

    def description(self):
        """Control flow multiplies sizes, so these start small."""
        dtype, *sizes = super().description()
        return dtype, *sizes[:3]

    def number(self, limit):
        """An int64 below `limit` that depends on data."""
        x = self.cast(self.pick(self.nodes), dtypes.int64)
        return ops.mod(ops.reduce(x, "add", range(x.rank), keepdims=False), limit)

    def flag(self):
        return ops.less(0, self.number(3))

    def body(self, seed, nodes):
        """A grower for a body, which must come out alike each time that it is traced."""
        grower = _IntricateGrower(seed)
        grower.nodes, grower.depth = [*self.nodes, *nodes], self.depth + 1
        return grower

    def like(self, x, model):
        """`x` in the dtype and rank of `model`, and often in its shape too."""
        x = _tamed(self.cast(x, model.dtype))
        if x.shape == model.shape:
            return x
        if model.rank and self.one_in(2):
            flat = ops.narrow(ops.reshape(x, [x.size]), 0, 0, minimum(x.size, 19))
            axis = self.axis(model)
            return ops.reshape(flat, ops.with_size((1,) * model.rank, axis, flat.size))
        total = ops.reduce(self.cast(x, dtypes.int64), "add", range(x.rank), keepdims=False)
        return _tamed(model + self.cast(ops.mod(total, 5), model.dtype))

    def results(self, models):
        self.extend(self.between(0, 4))
        return [self.like(self.pick(self.nodes[-3:]), model) for model in models]

    def numeric(self, x):
        return self.cast(x, dtypes.int8) if x.dtype == dtypes.bool_ else _tamed(x)

    def branch(self, x):
        models = [self.numeric(y) for y in (self.pick(self.nodes), x)[self.between(0, 1) :]]
        sides = [self.body(self.between(0, 1 << 30), models) for _ in range(2)]
        *others, last = ops.branch(self.flag(), *(partial(s.results, models) for s in sides))
        self.nodes += others
        return last

    def loop(self, x):
        initial = [self.numeric(y) for y in (self.pick(self.nodes), x)[self.between(0, 1) :]]
        seed, conditional, stacks = self.between(0, 1 << 30), self.one_in(3), self.one_in(2)
        limit = self.pick((0, 1, 2, 3, *ops.measure(self.number(5) - 1)))

        def trip(number, state):
            state = state[conditional:]
            body = self.body(seed, [ops.dims(number), *state])
            results = body.results(state + state[:stacks])
            return [body.flag(), *results] if conditional else results

        flags = [self.flag()] * conditional
        results = ops.loop(trip, flags + initial, limit=limit, conditional=conditional)
        self.nodes += (y for y in results[:-1] if hint(y.size) <= MAX_ELEMENTS)
        return results[-1]

    def measure(self, x):
        """Cuts or stretches an axis to a size from data."""
        (size,) = ops.measure(self.number(self.pick((3, 11))), low=0)
        if x.rank == 0 or self.one_in(3):
            return ops.broadcast_to(ops.unsqueeze(x, [x.rank]), (*x.shape, size))
        axis = self.axis(x)
        return ops.narrow(x, axis, 0, size if self.one_in(8) else minimum(size, x.shape[axis]))

    def select(self, x):
        flat = ops.reshape(x, [x.size])
        return ops.gather(flat, [ops.flat_nonzero(ops.less(1, self.numeric(flat)))])

    def scatter(self, x):
        if (picked := self.gather(x)) is None or picked.op is not ops.GATHER:
            return None
        updates = self.pick((picked + 1, self.constant(picked.shape, x.dtype)))
        combine = self.pick((None, *COMBINERS))
        return _tamed(ops.scatter(x, picked.inputs[1:], updates, picked.attrs["axis"], combine))

    def argsort(self, x):
        if x.rank == 0:
            return None
        axis = self.axis(x)
        count = self.pick((None, minimum(self.between(0, 4), x.shape[axis])))
        return ops.argsort(x, axis, count=count, descending=self.one_in(2))

    def quantized(self, x):
        """A product of small integers."""
        x = self.cast(self.cast(self.cast(x, dtypes.int64), dtypes.uint8), dtypes.int32)
        return self.pick((self.matmul, self.conv))(x - self.pick((0, 3, 128)))

    def filled(self, x, shape):
        """The elements of `x`, repeated or cut to fill a shape."""
        flat = ops.pad(ops.reshape(_tamed(self.cast(x, dtypes.float32)), [x.size]), [(0, 1)], 1)
        picks = ops.mod(ops.iota(product(shape)), ops.dims(flat.size))
        return ops.reshape(ops.gather(flat, [picks]), shape)

    def size(self):
        symbolic = [n for y in self.nodes for n in y.shape if isinstance(n, Expr)]
        return minimum(self.pick([*FIXED_SIZES, *symbolic[:8]]), 18)

    def rounding(self, x):
        return self.pick((super().rounding, self.wide_conv, self.grouped_attention))(x)

    def wide_conv(self, x):
        """With a residual that the result can be written over."""
        channels = self.pick((24, 25, 33, 70))
        image = self.filled(x, (self.between(1, 2), channels, self.size() + 2, self.size() + 2))
        pads = tuple((self.between(0, 2), self.between(0, 2)) for _ in range(2))

        def conv(x, size, pads=((0, 0), (0, 0))):
            weights = self.constant((channels, channels, size, size), x.dtype)
            return ops.conv(x, weights, strides=(1, 1), dilations=(1, 1), pads=pads)

        residual = conv(conv(image, 3, pads), 1)
        return conv(conv(image * 64, 3, pads) + residual, 1)

    def grouped_attention(self, x):
        batch, heads, sharing = (self.between(1, 3) for _ in range(3))
        length, memory, depth = self.size(), self.size() + 1, self.pick(FIXED_SIZES)

        def repeated(source):
            """Either each head several times in a row, or all of them over again."""
            axis = self.pick((1, 2, 2, 2))
            few = ops.unsqueeze(self.filled(source, (batch, heads, memory, depth)), [axis])
            many = ops.broadcast_to(few, ops.with_size(few.shape, axis, sharing))
            return ops.reshape(many, (batch, heads * sharing, memory, depth))

        queries = self.filled(x, (batch, heads * sharing, length, depth))
        keys = ops.transpose(ops.tanh(repeated(self.pick(self.nodes))), (0, 1, 3, 2))
        scores = ops.matmul(ops.tanh(queries), keys)
        return ops.matmul(ops.softmax(scores + self.filled(x, scores.shape) / 16, -1), repeated(x))
