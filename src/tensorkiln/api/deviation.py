"""Adds up how far one output strays from a reference, over many runs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array


@dataclass(frozen=True)
class OutputError:
    """`largest` is the largest difference of any element.

    For floats, `relative` is the norm of the differences over the norm of the reference. Labels and
    other exact values differ by 1 or not at all, and `relative` is the share of them that do.
    Both are infinite if a shape differs, or if a NaN or an infinity appears or goes.
    """

    largest: float
    relative: float


class Deviation:
    def __init__(self) -> None:
        self._largest = self._squared_errors = self._squared_reference = 0.0
        self._are_labels = False

    def add(self, actual: Any, expected: Any) -> None:
        """Each may be a tensor, a sequence, a map or an empty optional."""
        ours, theirs = _tensors(actual), _tensors(expected)
        if [x.shape for x in ours] != [x.shape for x in theirs]:
            self._largest = self._squared_errors = math.inf
            return
        for x, reference in zip(ours, theirs, strict=True):
            self._are_labels = not dtypes.is_float(reference.dtype)
            if self._are_labels:
                errors, sizes = np.asarray(x != reference, float), np.ones(x.shape)
            else:
                errors, sizes = _float_errors(x.astype(float), reference.astype(float))
            self._largest = max(self._largest, float(errors.max(initial=0)))
            self._squared_errors += float(np.square(errors).sum())
            self._squared_reference += float(np.square(sizes).sum())

    def total(self) -> OutputError:
        if not self._squared_reference:
            return OutputError(self._largest, math.inf if self._squared_errors else 0.0)
        ratio = self._squared_errors / self._squared_reference
        return OutputError(self._largest, ratio if self._are_labels else math.sqrt(ratio))


def _tensors(value: Any) -> list[Array]:
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    if isinstance(value, dict):
        return [np.array(list(value.values()))]
    return [] if value is None else [np.asarray(value)]


def _float_errors(x: Array, reference: Array) -> tuple[Array, Array]:
    """The differences, and the finite elements of the reference."""
    are_same = (x == reference) | (np.isnan(x) & np.isnan(reference))
    with np.errstate(invalid="ignore"):
        errors = np.where(are_same, 0.0, np.abs(x - reference))
    return np.where(np.isnan(errors), math.inf, errors), reference[np.isfinite(reference)]
