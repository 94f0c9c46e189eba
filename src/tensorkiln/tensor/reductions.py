"""Operations along axes. `axis` may also be called `dim`, and `keepdim` also `keepdims`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.ops.reductions import Combiner
from tensorkiln.symbolic import product, require_at_most
from tensorkiln.tensor import modes, promotion, sizes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.errors import ArgumentError
from tensorkiln.tensor.variables import as_size

Axes = int | Iterable[int] | None
Reducer = Callable[[Node, Sequence[int], bool], Node]


class Sorted(NamedTuple):
    values: Any
    indices: Any


def _combining(combine: Combiner) -> Reducer:
    return lambda x, axes, keep: ops.reduce(x, combine, axes, keepdims=keep)


def _total_dtype(dtype: DType, given: Any) -> DType:
    if given is not None:
        return promotion.as_dtype(given)
    return dtype if dtypes.is_float(dtype) else dtypes.int64


def _deviation(variance: Node) -> Node:
    """Equal elements get a gradient of 0, as in PyTorch, where a plain root would give NaN."""
    return ops.sqrt(ops.where(ops.equal(variance, 0), 0, variance))


class Reductions(Core):
    def _reduce(
        self,
        reducer: Reducer,
        dtype: DType,
        axis: Axes,
        keepdim: bool,
        *,
        dim: Axes = None,
        keepdims: bool = False,
        needs_elements: bool = False,
    ) -> Self:
        axes = self._axes(axis if dim is None else dim)
        if needs_elements and any(sizes.peek(self._shape[n]) == 0 for n in axes):
            raise ArgumentError("an axis without elements has no maximum or minimum")
        if needs_elements and (trace := modes.tracing.get()):
            for n in axes:
                reason = "a maximum or minimum needs elements"
                trace.requirements += require_at_most(1, self._shape[n], reason)
        reduced = promotion.in_dtype(lambda x: reducer(x, axes, keepdim or keepdims), dtype)
        return self._apply(reduced, self)

    def sum(
        self, axis: Axes = None, keepdim: bool = False, dtype: Any = None, **names: Any
    ) -> Self:
        """Integers are added as int64."""
        dtype = _total_dtype(self.dtype, dtype)
        return self._reduce(_combining("add"), dtype, axis, keepdim, **names)

    def prod(
        self, axis: Axes = None, keepdim: bool = False, dtype: Any = None, **names: Any
    ) -> Self:
        dtype = _total_dtype(self.dtype, dtype)
        return self._reduce(_combining("mul"), dtype, axis, keepdim, **names)

    def max(self, axis: Axes = None, keepdim: bool = False, **names: Any) -> Self:
        reducer = _combining("maximum")
        return self._reduce(reducer, self.dtype, axis, keepdim, needs_elements=True, **names)

    def min(self, axis: Axes = None, keepdim: bool = False, **names: Any) -> Self:
        reducer = _combining("minimum")
        return self._reduce(reducer, self.dtype, axis, keepdim, needs_elements=True, **names)

    amax, amin = max, min

    def any(self, axis: Axes = None, keepdim: bool = False, **names: Any) -> Self:
        return self._reduce(_combining("maximum"), dtypes.bool_, axis, keepdim, **names)

    def all(self, axis: Axes = None, keepdim: bool = False, **names: Any) -> Self:
        return self._reduce(_combining("minimum"), dtypes.bool_, axis, keepdim, **names)

    def mean(self, axis: Axes = None, keepdim: bool = False, **names: Any) -> Self:
        def reducer(x: Node, axes: Sequence[int], keep: bool) -> Node:
            return ops.mean(x, axes, keepdims=keep)

        return self._reduce(reducer, promotion.floating(self.dtype), axis, keepdim, **names)

    def var(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1, **names: Any
    ) -> Self:
        """The sum of squares is divided by the count less `correction`, as in PyTorch."""

        def reducer(x: Node, axes: Sequence[int], keep: bool) -> Node:
            offset = x - ops.mean(x, axes)
            count = ops.cast(ops.dims(product(x.shape[n] for n in axes)), x.dtype)
            total = ops.reduce(offset * offset, "add", axes, keepdims=keep)
            return total / ops.maximum(count - correction, 0)

        return self._reduce(reducer, promotion.floating(self.dtype), axis, keepdim, **names)

    def std(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1, **names: Any
    ) -> Self:
        variance = self.var(axis, keepdim, correction, **names)
        return self._apply(promotion.in_dtype(_deviation, variance.dtype), variance)

    def logsumexp(self, axis: Axes = None, keepdim: bool = False, **names: Any) -> Self:
        def reducer(x: Node, axes: Sequence[int], keep: bool) -> Node:
            result = ops.log_sum_exp(x, axes, ops.detach(ops.reduce(x, "maximum", axes)))
            return result if keep else ops.squeeze(result, axes)

        return self._reduce(reducer, promotion.floating(self.dtype), axis, keepdim, **names)

    def argmax(self, axis: int | None = None, keepdim: bool = False, **names: Any) -> Self:
        """The first of equals, as int64. Without an axis, its position in the flattened tensor."""
        return self._find("maximum", axis, keepdim, **names)

    def argmin(self, axis: int | None = None, keepdim: bool = False, **names: Any) -> Self:
        return self._find("minimum", axis, keepdim, **names)

    def _find(self, extreme: Literal["maximum", "minimum"], *arguments: Any, **names: Any) -> Self:
        def reducer(x: Node, axes: Sequence[int], keep: bool) -> Node:
            if len(axes) == 1:
                found = ops.arg_extreme(x, extreme, axes[0])
            else:
                found = ops.arg_extreme(ops.reshape(x, [x.size]), extreme, 0)
                found = ops.reshape(found, [1] * x.rank)
            return found if keep else ops.squeeze(found, axes)

        wide = dtypes.widened(self.dtype)
        source = self if wide == self.dtype else self._apply(lambda x: ops.cast(x, wide), self)
        return source._reduce(reducer, wide, *arguments, needs_elements=True, **names)

    def cumsum(self, axis: int = 0, dtype: Any = None, *, dim: int | None = None) -> Self:
        return self._scan("add", axis if dim is None else dim, dtype)

    def cumprod(self, axis: int = 0, dtype: Any = None, *, dim: int | None = None) -> Self:
        return self._scan("mul", axis if dim is None else dim, dtype)

    def _scan(self, combine: Combiner, axis: int, dtype: Any) -> Self:
        axis = self._axis(axis)

        def scan(x: Node) -> Node:
            return ops.scan(x, combine, axis) if x.rank else x

        return self._apply(promotion.in_dtype(scan, _total_dtype(self.dtype, dtype)), self)

    def sort(
        self,
        dim: int = -1,
        descending: bool = False,
        *,
        axis: int | None = None,
        stable: bool = True,
    ) -> Sorted:
        """The values and their int64 positions. It is always stable, and NaN is the largest."""
        return self._ordered(dim if axis is None else axis, None, descending)

    def argsort(self, dim: int = -1, descending: bool = False, **names: Any) -> Any:
        return self.sort(dim, descending, **names).indices

    def topk(
        self,
        k: Any,
        dim: int = -1,
        largest: bool = True,
        sorted: bool = True,
        *,
        axis: int | None = None,
    ) -> Sorted:
        """The first `k` of `sort`, so they are always sorted."""
        return self._ordered(dim if axis is None else axis, as_size(k), largest)

    def _ordered(self, axis: int, count: Any, descending: bool) -> Sorted:
        axis = self._axis(axis)

        def order(x: Node) -> list[Node]:
            row = x if x.rank else ops.reshape(x, [1])
            keys = ops.cast(row, dtypes.widened(x.dtype))
            indices = ops.argsort(keys, axis, count=count, descending=descending)
            results = [ops.take_along_axis(row, indices, axis), indices]
            return results if x.rank else [ops.reshape(each, []) for each in results]

        return Sorted(*self._apply_many(order, self))
