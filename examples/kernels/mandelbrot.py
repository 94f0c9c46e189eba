"""A function of scalars, with a loop, that is applied to a row and a column."""

import sys

import numpy as np

from tensorkiln import lang

SHADES = " .:-=+*#%@"


@lang.vectorize
def escape_time(real, imaginary, most):
    x = y = 0.0
    for steps in range(most):
        x, y = x * x - y * y + real, 2 * x * y + imaginary
        if x * x + y * y > 4:
            return steps
    return most


def main(target="cpu"):
    across, down = np.linspace(-2.1, 0.7, 72), np.linspace(-1.2, 1.2, 25)[:, None]
    for row in escape_time(across, down, 3 * (len(SHADES) - 1), target=target):
        print("".join(SHADES[steps // 3] for steps in row))


if __name__ == "__main__":
    main(*sys.argv[1:])
