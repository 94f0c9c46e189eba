"""Getting and setting items, `assign`, and the in-place operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

from tensorkiln import dtypes, ops
from tensorkiln.errors import InputError
from tensorkiln.graph import Node, map_dims
from tensorkiln.tensor import indexing, modes, promotion, sizes, strictness
from tensorkiln.tensor.core import SCALARS, Core, scalar_value
from tensorkiln.tensor.errors import DTypeError
from tensorkiln.tensor.places import Place, Storage
from tensorkiln.tensor.values import Value, apply, copy_of
from tensorkiln.tensor.writes import check_writable, fitted, write

T = TypeVar("T", bound="Items")


def _in_place(
    function: Callable[[Any, Any], Any], *, is_operator: bool = True
) -> Callable[[T, Any], T]:
    def method(self: T, other: Any) -> T:
        place = self._place
        check_writable(place)
        if place.parent:
            assigned = other._place if isinstance(other, Core) else None
            strictness.check_write(place.parent, assigned, through=place)
        result: T = function(self, other)
        is_number = (self._source or self._is_number) and isinstance(other, SCALARS)
        if is_operator and is_number and result.dtype != self.dtype:
            result._is_number = True
            return result
        if promotion.category(result.dtype) != promotion.category(self.dtype) or (
            isinstance(other, Core) and result.dtype != self.dtype
        ):
            raise DTypeError(f"dtype mismatch: the result is {result.dtype}, not {self.dtype}")
        if result.ndim != self.ndim:
            raise InputError(f"a result of shape {result.shape} doesn't fit into {self.shape}")
        value = result._read()
        write(
            place,
            value
            if result.dtype == self.dtype
            else apply(lambda x: ops.cast(x, self.dtype), value),
        )
        if not is_operator:
            self._write_back()
        return self

    return method


class Items(Core):
    _source: Place | None = None  # where an element was copied from
    _is_number = False  # it takes a target's dtype, so that `t[0] /= 2` works on integers

    def __getitem__(self, key: Any) -> Self:
        """As in NumPy: a view, unless arrays pick the elements or numbers pick just one."""
        selection = indexing.select(self._place, _places_in(key))
        view = selection.view
        if selection.pickers:
            return self._of(selection.read())
        if not selection.is_element:
            return self._at(view)
        with modes.lock:
            is_at_hand = not modes.tracing.get() and view.storage.current().data is not None
            value = view.snapshot(view.read()) if is_at_hand else copy_of(view.read())
        element = self._at(Storage(value, is_result=False))
        element._source = view
        return element

    def __setitem__(self, key: Any, value: Any) -> None:
        place, items = self._place, _places_in(key)
        check_writable(place)
        assigned = value._place if isinstance(value, Core) else None
        if len(items) == 1 and self._fills_mask(items[0], value):
            strictness.check_write(place, assigned, items)
            write(place, apply(_masked, place.read(), items[0].read(), self._updates(value)))
        else:
            selection = indexing.select(place, items)
            # `t[i] += 1` has already written through its view when it assigns that to itself.
            if assigned and not selection.pickers and _coincide(assigned, selection.view):
                return
            updates = self._updates(value)
            strictness.check_write(place, assigned, items)
            write(selection.view, updates, selection.pickers, selection.axis)
        self._write_back()

    def __delitem__(self, key: Any) -> None:
        raise InputError("cannot delete a tensor's elements")

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def assign(self, value: Any) -> Self:
        """Overwrite it with a number or a tensor, which broadcasts. Its views see the change."""
        write(self._place, self._updates(value))
        self._write_back()
        return self

    copy_ = fill_ = assign

    def zero_(self) -> Self:
        return self.assign(0)

    def _write_back(self) -> None:
        """An element is a copy, like NumPy's scalars. Yet `t[0].assign(1)` can only mean `t`."""
        if self._source:
            write(self._source, self._read())

    def _updates(self, value: Any) -> Value:
        if isinstance(value, Items) and value._is_number:
            return apply(lambda x: ops.cast(x, self.dtype), value._read())
        if isinstance(value, Core):
            if value.dtype != self.dtype:
                raise DTypeError(
                    f"dtype mismatch: can't write {value.dtype} into a tensor of {self.dtype}.\n"
                    f"  Convert it with .cast('{self.dtype}')."
                )
            return value._read()
        if isinstance(value, SCALARS):
            return scalar_value(value, self.dtype)
        return Value.of(promotion.as_array(value, self.dtype))

    def _fills_mask(self, item: Any, value: Any) -> bool:
        """One number for a mask over all of the axes needs no list of positions."""
        is_mask = isinstance(item, Place) and item.type.dtype == dtypes.bool_
        is_number = isinstance(value, SCALARS) or (isinstance(value, Core) and not value.ndim)
        return is_mask and is_number and len(item.type.shape) == self.ndim

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __ipow__, __imatmul__ = _in_place(operator.pow), _in_place(operator.matmul)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)
    add_ = _in_place(operator.add, is_operator=False)
    sub_ = _in_place(operator.sub, is_operator=False)
    mul_ = _in_place(operator.mul, is_operator=False)
    div_ = _in_place(operator.truediv, is_operator=False)


def _places_in(key: Any) -> Sequence[Any]:
    items = key if isinstance(key, tuple) else (key,)
    return [item._place if isinstance(item, Core) else item for item in items]


def _masked(data: Node, mask: Node, number: Node) -> Node:
    indexing.check_mask(mask.shape, data.shape)
    return ops.where(mask, fitted(number, data.shape), data)


def _coincide(a: Place, b: Place) -> bool:
    """Whether they show the same elements in the same order."""

    def described(place: Place) -> list[Any]:
        if modes.tracing.get():
            return place.path
        return [(op, map_dims(attrs, sizes.actual)) for op, attrs in place.path]

    return a.storage is b.storage and described(a) == described(b)
