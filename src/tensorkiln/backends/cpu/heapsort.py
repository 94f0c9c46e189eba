"""The template that sorts each row, or picks its first few, with a heap."""

from functools import partial

from tensorkiln import dtypes
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.elementwise import Walk
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import as_index
from tensorkiln.backends.kernels.row_operations import Entry, is_before, sort_entry
from tensorkiln.loops import Builder, Value
from tensorkiln.symbolic import Dim

STEPS_PER_ELEMENT = 16  # roughly, to size the tasks


def argsort(k: CpuContext) -> Schedule:
    b, node = k.b, k.anchor
    (x,), axis, count = node.inputs, node.attrs["axis"], node.attrs["count"]
    outer = [other for other in range(x.rank) if other != axis]
    walk = Walk(x.shape, outer, [], 1, x.shape[axis] * STEPS_PER_ELEMENT)
    heap = _Heap(b, k.scratch(dtypes.int64, 2 * count))
    for positions in walk.steps(k):
        entry = partial(sort_entry, k, positions)
        with b.when(b.below(0, count)):
            # The heap's top is the last of the best so far, so most later elements lose to it.
            with k.long_range(count) as i:
                heap.put(i, entry(i))
            with k.long_range(count // 2, cost=STEPS_PER_ELEMENT) as i:
                heap.sink(count // 2 - 1 - i, heap.get(count // 2 - 1 - i), count)
            with k.long_range(x.shape[axis], start=count, cost=STEPS_PER_ELEMENT) as i:
                candidate = entry(i)
                with b.when(candidate[0] < heap.get(0)[0]):
                    heap.sink(0, candidate, count)
            with k.long_range(count, cost=STEPS_PER_ELEMENT) as i:
                last = count - 1 - i
                k.finish(as_index(x.rank, positions | {axis: last}), heap.get(0)[1])
                heap.sink(0, heap.get(last), last)
    return Schedule(walk.tasks, cost=x.size * STEPS_PER_ELEMENT)


class _Heap:
    def __init__(self, b: Builder, memory: Value) -> None:
        self.b, self.memory = b, memory

    def get(self, i: Dim) -> Entry:
        return self.b.load(self.memory, 2 * i), self.b.load(self.memory, 2 * i + 1)

    def put(self, i: Dim, entry: Entry) -> None:
        self.b.store(self.memory, 2 * i, entry[0])
        self.b.store(self.memory, 2 * i + 1, entry[1])

    def sink(self, start: Dim, entry: Entry, size: Dim) -> None:
        """Put an entry in the place of the one at `start`, and move it down to where it belongs."""
        b = self.b
        hole = b.variable(b.index(start))
        with b.repeat():
            here = b.let("hole", hole.get())
            b.break_if(~b.below(2 * here + 1, size))
            left = 2 * here + 1
            right = b.let("right", b.apply("min", left + 1, size - 1))
            child = b.let(
                "child", b.select(is_before(self.get(left), self.get(right)), right, left)
            )
            b.break_if(is_before(self.get(child), entry))
            self.put(here, self.get(child))
            hole.set(child)
        self.put(b.let("hole", hole.get()), entry)
