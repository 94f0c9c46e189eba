"""The template that walks decision trees, in a time that follows the paths taken."""

from tensorkiln import dtypes
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.loops import Value
from tensorkiln.symbolic import ceil_div, minimum

# A step waits for three loads, so several trees are walked together, each without a branch.
TREES_AT_ONCE = 8
STEPS_BETWEEN_CHECKS = 2
# A task's rows, and the trees that they are passing through, stay in L1.
TASK_ROWS, TASK_TREES = 64, 32 * TREES_AT_ONCE
WALK_COST = 32


def find_leaves(k: CpuContext) -> Schedule:
    b, node = k.b, k.anchor
    (rows, trees), (x, *tables), bits = node.shape, node.inputs, node.attrs["column_bits"]
    links, thresholds = (k.locate(table, (0,)) for table in tables)
    grid = ceil_div(rows, TASK_ROWS), ceil_div(trees, TASK_TREES)
    row_block, tree_block = split(b, k.task, grid)
    top, left = row_block * TASK_ROWS, tree_block * TASK_TREES

    def step(features: Value, place: Value) -> Value:
        at = b.let("place", place)
        link = b.load(links, at)
        value = b.load(features, b.let("column", b.convert(link & (1 << bits) - 1, dtypes.int64)))
        holds = b.convert(value <= b.load(thresholds, at), dtypes.int64)
        return b.convert(link >> bits, dtypes.int64) + holds

    with b.range(minimum(left + TASK_TREES, trees), start=left, step=TREES_AT_ONCE) as first:
        picks = (minimum(first + n, trees - 1) for n in range(TREES_AT_ONCE))
        roots = [b.let("tree", pick, limit=trees) for pick in picks]
        with b.range(minimum(top + TASK_ROWS, rows), start=top, name="row") as number:
            row = b.let("row", number, limit=rows)
            features, places = k.locate(x, (row, 0)), [b.variable(b.index(n)) for n in roots]
            with b.repeat():
                moved = b.index(0)
                for count in range(STEPS_BETWEEN_CHECKS, 0, -1):
                    for place in places:
                        old = place.get()
                        place.set(new := step(features, old))
                        moved = moved | (new ^ old) if count == 1 else moved
                b.break_if(moved.equals(0))
            for root, place in zip(roots, places, strict=True):
                k.finish((row, root), b.convert(place.get(), node.dtype))
    return Schedule(grid[0] * grid[1], cost=node.size * WALK_COST)
