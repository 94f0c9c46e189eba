"""Derives the constants of the vector math library, and writes its `coefficients.py`.

Run it as `python tools/fit_polynomials.py`. It needs mpmath, and takes a few seconds.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from mpmath import mp, mpf

OUTPUT = Path(__file__).parents[1] / "src/tensorkiln/kernels/math/coefficients.py"
GRID_POINTS = 600
EXCHANGES = 10
WORKING_BITS = 200

Curve = Callable[[mpf], mpf]


def horner(coefficients: Sequence[mpf], x: mpf) -> mpf:
    return mp.fsum(c * x**k for k, c in enumerate(coefficients))


def minimax(
    target: Curve, weight: Curve, span: tuple[float, float], degree: int, lower_degree: int = 0
) -> tuple[list[mpf], list[mpf], mpf]:
    """The `P` and `Q` for which `weight * (P/Q - target)` is least, and that error.

    This is Remez's exchange: make the error alternate evenly at some points, then move the points
    to the peaks of the error. The grid is densest at the ends, and never touches them or 0.
    """
    low, high = span
    angles = (mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS))
    grid = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    targets, weights = {x: target(x) for x in grid}, {x: weight(x) for x in grid}
    count = degree + lower_degree + 2
    points = [grid[(2 * i + 1) * GRID_POINTS // (2 * count)] for i in range(count)]
    q = [mpf(1)]
    for _ in range(EXCHANGES):
        # P - target * Q = ±error * Q / weight is linear once the last Q stands in on the right.
        rows = [
            [x**k for k in range(degree + 1)]
            + [-targets[x] * x**k for k in range(1, lower_degree + 1)]
            + [(-1) ** i * horner(q, x) / weights[x]]
            for i, x in enumerate(points)
        ]
        solution = list(mp.lu_solve(rows, [targets[x] for x in points]))
        p, q = solution[: degree + 1], [mpf(1), *solution[degree + 1 : -1]]
        errors = {x: weights[x] * (horner(p, x) / horner(q, x) - targets[x]) for x in grid}
        runs = groupby(grid, key=lambda x: errors[x] > 0)
        points = [max(run, key=lambda x: abs(errors[x])) for _, run in runs]
        assert len(points) == count, "the error does not alternate: try other degrees"
    return p, q, max(map(abs, errors.values()))


def assignment(name: str, numbers: Sequence[object]) -> str:
    return f"{name} = (\n" + "".join(f"    {number!s},\n" for number in numbers) + ")"


def fit(
    name: str, form: str, target: Curve, weight: Curve, span: tuple[float, float], *degrees: int
) -> str:
    """The source of one fit. Each weight turns the error of `P/Q` into a relative one of `form`."""
    p, q, error = minimax(target, weight, span, *degrees)
    rounded = np.float32 if name.endswith("32") else np.float64
    parts = {name: p} if len(q) == 1 else {f"{name}_P": p, f"{name}_Q": q}
    lines = [assignment(key, [rounded(float(c)) for c in part]) for key, part in parts.items()]
    return "\n".join([f"# {form}, within {float(error):.1e}.", *lines])


def fit_odd(name: str, form: str, function: Curve, limit: float, degree: int) -> str:
    """Fits `x + x^3 P(x^2)`, which leaves the largest term exact."""
    return fit(
        name,
        form,
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (0, limit**2),
        degree,
    )


def fit_ratio(name: str, form: str, function: Curve, limit: float, *degrees: int) -> str:
    """Fits `x P(x^2) / Q(x^2)`."""

    def slope(z: mpf) -> mpf:
        return function(mp.sqrt(z)) / mp.sqrt(z)

    return fit(name, form, slope, lambda z: 1 / slope(z), (0, limit**2), *degrees)


def pieces(number: mpf, bits: int, count: int) -> Iterator[mpf]:
    """Cuts a number below 1 into `count` whole numbers of `bits` bits: its digits in that base."""
    for _ in range(count):
        number *= 2**bits
        yield mp.floor(number)
        number -= mp.floor(number)


def fits() -> Iterator[str]:
    half_ln2, eighth_turn = mp.ln2 / 2, mp.pi / 4
    for name, degree in (("EXP_32", 4), ("EXP_64", 10)):
        yield fit(
            name,
            "exp(x) = 1 + x P(x) for |x| <= ln(2)/2",
            lambda x: mp.expm1(x) / x,
            lambda x: abs(x) / mp.exp(x),
            (-half_ln2, half_ln2),
            degree,
        )
    for name, degree in (("EXPM1_32", 4), ("EXPM1_64", 10)):
        yield fit(
            name,
            "expm1(x) = x + x^2 P(x) for |x| <= ln(2)/2",
            lambda x: (mp.expm1(x) - x) / x**2,
            lambda x: x**2 / abs(mp.expm1(x)),
            (-half_ln2, half_ln2),
            degree,
        )
    for name, degree in (("ATANH_32", 2), ("ATANH_64", 6)):
        form = "atanh(x) = x + x^3 P(x^2) for |x| <= 3 - 2 sqrt(2)"
        yield fit_odd(name, form, mp.atanh, 3 - 2 * mp.sqrt(2), degree)
    for name, degree in (("ATAN_32", 7), ("ATAN_64", 19)):
        yield fit_odd(name, "atan(x) = x + x^3 P(x^2) for |x| <= 1", mp.atan, 1, degree)
    for name, degree in (("SIN_32", 2), ("SIN_64", 5)):
        yield fit_odd(name, "sin(x) = x + x^3 P(x^2) for |x| <= pi/4", mp.sin, eighth_turn, degree)
    for name, degree in (("COS_32", 3), ("COS_64", 6)):
        yield fit(
            name,
            "cos(x) = 1 + x^2 P(x^2) for |x| <= pi/4",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            (0, eighth_turn**2),
            degree,
        )
    yield fit_ratio("TANH_32", "tanh(x) = x P(x^2) / Q(x^2) for |x| <= 9", mp.tanh, 9, 4, 4)
    yield fit_ratio("ERF_32", "erf(x) = x P(x^2) for |x| <= 1", mp.erf, 1, 6)
    yield fit(
        "ERF_TAIL_32",
        "erf(1 + x) = 1 - P(x)^8 for 0 <= x <= 3",
        lambda x: mp.root(mp.erfc(1 + x), 8),
        lambda x: 8 * mp.root(mp.erfc(1 + x), 8) ** 7 / mp.erf(1 + x),
        (0, 3),
        7,
    )
    yield fit_ratio("ERF_64", "erf(x) = x P(x^2) for |x| <= 1", mp.erf, 1, 11)
    yield fit(
        "ERF_TAIL_64",
        "erf(x) = 1 - exp(-x^2) P(x) / Q(x) for 1 <= x <= 6",
        lambda x: mp.erfc(x) * mp.exp(x**2),
        lambda x: mp.exp(-(x**2)) / mp.erf(x),
        (1, 6),
        6,
        6,
    )


def expansions() -> Iterator[str]:
    with mp.workprec(2000):
        parts = [float(d / 2 ** (33 * k + 32)) for k, d in enumerate(pieces(mp.pi / 4, 33, 3))]
        parts.append(float(mp.pi / 2 - mp.fsum(parts)))
        digits = [int(digit) for digit in pieces(2 / mp.pi, 26, 45)]
    yield "# pi/2 as a sum. All but the last part have 33 bits.\n" + assignment("HALF_PI", parts)
    yield "# The digits of 2/pi in base 2^26.\n" + assignment("TWO_OVER_PI", digits)


def main() -> None:
    mp.prec = WORKING_BITS
    header = (
        '"""Written by `tools/fit_polynomials.py`: change that, and run it again.\n\n'
        "Coefficients start from the constant term. Each error is relative, and before rounding.\n"
        '"""'
    )
    OUTPUT.write_text("\n\n".join([header, *fits(), *expansions()]) + "\n")


if __name__ == "__main__":
    main()
