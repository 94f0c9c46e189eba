"""The template that rounds a product's left operand to codes, and packs them for a microkernel."""

from tensorkiln import dtypes
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.elementwise import MOVING_COST
from tensorkiln.backends.cpu.partitions import count_tasks, rows_of_task
from tensorkiln.backends.cpu.simd import fold
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.loops import Value
from tensorkiln.ops.dynamic_quantization import LARGEST_CODE, LEAST_PEAK
from tensorkiln.symbolic import Dim

PIECE = 32  # elements of a block that are held in registers at a time


def quantize_rows(k: CpuContext) -> Schedule:
    """Each pass goes through a whole row, since within one block each step waits for the last."""
    b, (x,), packing = k.b, k.anchor.inputs, k.anchor.attrs["packing"]
    (*rows, length), block = x.shape, packing.block
    piece = next(n for n in (PIECE, 16, 8, 4) if block % n == 0)
    values, peaks = k.scratch(x.dtype, length), k.scratch(x.dtype, length // block)

    with rows_of_task(b, k.task, tuple(rows), length) as row:
        with b.range(length // block, name="block") as number:
            # As integers, magnitudes keep their order, and a NaN is the largest.
            least = b.bitcast(b.constant(LEAST_PEAK, x.dtype), dtypes.int32)
            peak = b.variable(b.splat(least, piece))
            with b.range(block, step=piece, name="piece") as first:
                place = b.lanes(number * block + first, piece, length)
                value = b.splat(k.load(x, (*row, place)), piece)
                b.store(values, place, value)
                peak.set(b.apply("max", peak.get(), b.bitcast(abs(value), dtypes.int32)))
            largest = fold(peak.get(), lambda p, q: b.apply("max", p, q))
            b.store(peaks, number, b.bitcast(largest, x.dtype))

        with b.range(length // block, name="block") as number:

            def write(word: Dim, value: Value) -> None:
                place = b.lanes(number * packing.words + word, value.lanes, k.anchor.shape[-1])
                k.finish((*row, place), b.bitcast(value, dtypes.int32))

            largest, sums = b.load(peaks, number), b.variable(b.constant(0, dtypes.int32, piece))
            with b.range(block, step=piece, name="piece") as first:
                steps = b.load(values, b.lanes(number * block + first, piece))
                steps *= LARGEST_CODE / largest
                # Only a NaN is out of range, and its block's scale is NaN too.
                steps = b.apply("max", steps, -LARGEST_CODE)
                codes = b.convert(b.apply("rint", steps), dtypes.int32)
                sums.set(sums.get() + codes)
                narrow = b.convert(codes, packing.dtype)
                ordered = b.shuffle(narrow, narrow, packing.order(piece))
                write(first // packing.terms, b.bitcast(ordered, dtypes.int32))
            total = fold(sums.get(), Value.__add__)
            notes = largest / LARGEST_CODE, total * -packing.zero, b.convert(total, x.dtype)
            for position, note in enumerate(notes, block // packing.terms):
                write(position, note)

    cost = x.size * (len(k.group.nodes) + 3 * MOVING_COST) // k.target.lanes(x.dtype)
    return Schedule(count_tasks(tuple(rows), length), cost)
