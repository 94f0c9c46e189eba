"""Measures how far a result is from a reference."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.cli.files.inputs import tensors_in
from tensorkiln.dtypes import Array


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference over the reference's largest finite magnitude.

    It is infinite for what rounding can't explain: another shape, a stray NaN, an unequal integer.
    """

    error: float
    detail: str = ""


def difference(ours: Any, reference: Any) -> Difference:
    """Each may be a tensor, a sequence, a map or an empty optional."""
    mine, theirs = tensors_in([("", ours)]), tensors_in([("", reference)])
    if mine.keys() != theirs.keys():
        return Difference(math.inf, f"{len(mine)} tensors instead of {len(theirs)}")
    each = (_tensor_difference(mine[key], theirs[key]) for key in mine)
    return max(each, key=lambda found: found.error, default=Difference(0.0))


def _tensor_difference(ours: Array, reference: Array) -> Difference:
    if (ours.dtype, ours.shape) != (reference.dtype, reference.shape):
        types = (f"{x.dtype} {x.shape}" for x in (ours, reference))
        return Difference(math.inf, " instead of ".join(types))
    errors = _errors(ours, reference)
    if not errors.any():
        return Difference(0.0)
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    detail = f"{ours[worst]!s} instead of {reference[worst]!s} at {list(worst)}"
    return Difference(float(errors[worst]), detail)


def _errors(ours: Array, reference: Array) -> Array:
    if reference.dtype.kind in "biuO":
        return np.where(ours == reference, 0.0, math.inf)
    ours, reference = ours.astype(float), reference.astype(float)
    scale = np.abs(reference[np.isfinite(reference)]).max(initial=0) or 1.0
    are_same = (ours == reference) | (np.isnan(ours) & np.isnan(reference))
    with np.errstate(all="ignore"):
        errors = np.abs(ours - reference) / scale
    return np.where(are_same, 0.0, np.where(np.isnan(errors), math.inf, errors))
