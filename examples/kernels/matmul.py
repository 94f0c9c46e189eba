"""A matrix product, through tiles in shared memory."""

import sys

import numpy as np

from tensorkiln import lang

TILE = 16


@lang.kernel
def matmul(a, b, c):
    left, right = lang.shared((TILE, TILE), a.dtype), lang.shared((TILE, TILE), b.dtype)
    x, y = lang.local_id(0), lang.local_id(1)
    column, row = lang.global_id(0), lang.global_id(1)
    (rows, columns), depth = c.shape, a.shape[1]

    total = 0.0
    for start in range(0, depth, TILE):
        left[y, x] = a[row, start + x] if row < rows and start + x < depth else 0
        right[y, x] = b[start + y, column] if start + y < depth and column < columns else 0
        lang.barrier()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        lang.barrier()
    if row < rows and column < columns:
        c[row, column] = total


def main(target="cpu"):
    generator = np.random.default_rng(0)
    a, b = generator.random((100, 70), np.float32), generator.random((70, 50), np.float32)
    c = np.empty((100, 50), np.float32)
    grid = [(size + TILE - 1) // TILE for size in reversed(c.shape)]
    matmul[grid, (TILE, TILE)](a, b, c, target=target)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    print(f"The product on {target} agrees with NumPy's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
