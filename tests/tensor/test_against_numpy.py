"""Plays random views, writes, reads and realizations on tensors and on NumPy's arrays alike."""

import operator
import random

import numpy as np
import pytest

from tensorkiln import Tensor, jit

IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.ixor, operator.ior]


class Game:
    """Each tensor has a twin. Integers wrap alike on both sides, so results must be equal."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.pairs, self.log, self.mix = [], [], jit(mix)
        self.create()

    def play(self, count, moves):
        for move in self.random.choices(list(moves), list(moves.values()), k=count):
            number = self.random.randrange(len(self.pairs))
            self.log.append(f"{move.__name__} {number} {self.pairs[number][1].shape}")
            move(self, *self.pairs[number])
            while len(self.pairs) > 7:
                del self.pairs[self.random.randrange(len(self.pairs))]

    def keep(self, tensor, array):
        assert tensor.shape == array.shape, self.log
        self.pairs.append((tensor, array))

    def keep_new(self, tensor, array):
        self.keep(tensor, np.array(array, np.int32, order="C"))

    def values(self, shape):
        return np.asarray(self.numbers.integers(-9, 9, shape), np.int32)

    def create(self, *_):
        shape = [self.random.randint(1, 5) for _ in range(self.random.randint(1, 3))]
        array = self.values(shape)
        if self.random.random() < 0.3:
            self.keep_new(
                Tensor.arange(array.size).reshape(shape), np.arange(array.size).reshape(shape)
            )
        else:
            self.keep(Tensor(array), array)

    def slice(self, size):
        ends = [self.random.choice([None, self.random.randint(-size - 1, size + 1)]) for _ in "ab"]
        return slice(*ends, self.random.choice([None, 1, -1, 2, -2, 3]))

    def key(self, shape, advanced):
        """One for NumPy, and the same with some of its arrays as tensors."""
        key, axis = [], 0
        picked = self.random.choice([(), (3,), (2, 3)])
        while axis < len(shape) and self.random.random() < 0.85:
            size, kind = shape[axis], self.random.random()
            axis += 1
            if kind < 0.1:
                key += [None, slice(None)]
            elif kind < 0.2 and not any(item is ... for item in key):
                key.append(...)
                axis = self.random.randint(axis - 1, len(shape))
                key += [self.slice(size) for size in shape[axis:]]
                break
            elif kind < 0.4 and size:
                key.append(self.random.randrange(-size, size))
            elif kind < 0.7 and size and advanced == "integers":
                dims = [self.random.choice([n, n, 1]) for n in picked]
                key.append(np.asarray(self.numbers.integers(-size, size, dims)))
            elif kind < 0.7 and advanced == "mask":
                axis, first = self.random.randint(axis, len(shape)), axis - 1
                key.append(self.numbers.random(shape[first:axis]) < 0.5)
                advanced = None
            else:
                key.append(self.random.choice([slice(None), self.slice(size)]))
        return tuple(map(self.disguise, key)), tuple(key)

    def any_key(self, shape):
        return self.key(shape, self.random.choice([None, None, "integers", "integers", "mask"]))

    def disguise(self, item):
        if not isinstance(item, np.ndarray):
            return item
        return self.random.choice([item, Tensor(item), Tensor(item).clone()])

    def source(self, shape):
        """Something that broadcasts to the shape. It may well overlap the target."""
        fitting = [
            pair for pair in self.pairs if pair[1].shape == shape[len(shape) - pair[1].ndim :]
        ]
        kind = self.random.random()
        if kind < 0.5 and fitting:
            return self.random.choice(fitting)
        if kind < 0.7:
            return (self.random.randint(-9, 9),) * 2
        array = self.values([self.random.choice([n, n, 1]) for n in shape])
        return Tensor(array), array

    def get(self, tensor, array):
        ours, theirs = self.any_key(array.shape)
        self.log.append(theirs)
        result = array[theirs]
        if isinstance(result, np.generic):
            self.keep_new(tensor[ours].clone(), result)
        elif any(isinstance(item, np.ndarray) for item in theirs):
            self.keep_new(tensor[ours], result)
        else:
            self.keep(tensor[ours], result)

    def rearrange(self, tensor, array):
        order = self.random.sample(range(array.ndim), array.ndim)
        shape = self.random.choice([(-1,), array.shape[::-1], (1, *array.shape), (2, -1)])
        kind = self.random.randrange(5)
        self.log.append((kind, order, shape))
        if kind == 0:
            self.keep(tensor.permute(order), array.transpose(order))
        elif kind == 1 and array.ndim:
            self.keep(tensor.flip(order[0]), np.flip(array, order[0]))
        elif (
            kind == 2
            and array.size
            and array.ndim < 4
            and (shape != (2, -1) or array.size % 2 == 0)
        ):
            self.keep(tensor.reshape(shape), array.reshape(shape))
        elif kind == 3:
            self.keep(tensor.contiguous(), np.asarray(array, order="C"))
        else:
            self.keep(tensor.bitcast("uint32").detach().bitcast("int32"), array)

    def compute(self, tensor, array):
        ours, theirs = self.source(array.shape)
        self.keep_new(tensor * 3 - ours, np.subtract(np.multiply(array, 3), theirs))

    def total(self, tensor, array):
        axis = self.random.choice([None, *range(array.ndim)])
        self.keep_new(tensor.sum(axis, dtype="int"), array.sum(axis, np.int32))

    def set(self, tensor, array):
        key, their_key = self.any_key(array.shape)
        self.log.append(their_key)
        ours, theirs = self.source(array[their_key].shape)
        tensor[key], array[their_key] = ours, np.copy(theirs)

    def update(self, tensor, array):
        key, their_key = self.any_key(array.shape)
        self.log.append(their_key)
        ours, theirs = self.source(array[their_key].shape)
        function = self.random.choice(IN_PLACE)
        tensor[key] = function(tensor[key], ours)
        array[their_key] = function(np.array(array[their_key]), theirs)

    def assign(self, tensor, array):
        ours, theirs = self.source(array.shape)
        assert tensor.assign(ours) is tensor
        array[...] = np.copy(theirs)

    def jitted(self, tensor, array):
        ours, theirs = self.source(array.shape)
        self.keep_new(self.mix(tensor, ours), np.add(array, theirs))
        array[...] = np.subtract(theirs, array)

    def realize(self, tensor, _):
        tensor.realize(*(other for other, _ in self.pairs if self.random.random() < 0.2))

    def read(self, tensor, array):
        np.testing.assert_array_equal(tensor.numpy(), array, str(self.log), strict=True)

    def finish(self):
        for pair in self.random.sample(self.pairs, len(self.pairs)):
            self.read(*pair)


def mix(a, b):
    total = a + b
    a.assign(b - a)
    return total


MOVES = {
    Game.create: 1,
    Game.get: 4,
    Game.rearrange: 3,
    Game.compute: 2,
    Game.total: 1,
    Game.set: 4,
    Game.update: 2,
    Game.assign: 1,
    Game.jitted: 1,
    Game.realize: 1,
    Game.read: 2,
}


def play(seed, count):
    game = Game(seed)
    game.play(count, MOVES)
    game.finish()


@pytest.mark.parametrize("series", [0, 100])
@pytest.mark.parametrize("seed", range(30))
def test_the_bookkeeping_agrees_with_numpy(seed, series, interpreted):
    play(seed + series, 60)


@pytest.mark.parametrize("seed", range(1000, 1005))
def test_compiled_code_agrees_with_numpy(seed):
    play(seed, 40)
