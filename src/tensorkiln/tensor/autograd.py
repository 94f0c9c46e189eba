"""Walks a result's history, and gives the tensors on the way their gradients."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops.gradients import gradients
from tensorkiln.tensor import modes, promotion
from tensorkiln.tensor.errors import UsageError
from tensorkiln.tensor.lazy_values import (
    History,
    LazyValue,
    apply,
    apply_many,
    behind,
    copy_of,
    moved,
)
from tensorkiln.tensor.places import Place


def gradients_of(
    result: LazyValue, seed: LazyValue, *, keep_history: bool
) -> dict[Place, LazyValue]:
    """For each live float tensor behind the result, the gradient of the latest version used."""
    values = behind([result], lambda value: value.history)
    _check_history(result, values)
    versions = _latest_versions(values)
    wanted = {value for group in versions.values() for value in group}
    leading = set(wanted)
    for value in values:
        if value.history and not leading.isdisjoint(value.operands):
            leading.add(value)

    parts: dict[LazyValue, list[LazyValue]] = defaultdict(list, {result: [seed]})
    totals: dict[LazyValue, LazyValue] = {}
    with modes.no_grad():
        for value in reversed(values):
            if value in parts:
                totals[value] = _sum(parts.pop(value))
                for operand, part in _passed_back(value, totals[value], leading):
                    parts[operand].append(moved(part, operand.gpu))
        reached = {place: [totals[x] for x in xs if x in totals] for place, xs in versions.items()}
        found = {place: copy_of(_sum(each)) for place, each in reached.items() if each}
    if not keep_history:
        _end_lasting_history(result, values)
    return found


def _check_history(result: LazyValue, values: Sequence[LazyValue]) -> None:
    if any(value.history and value.call is None for value in values):
        raise UsageError(
            "gradients can't pass back through a jitted call to what it wrote, to results that come"
            " from a tensor that it wrote, or if its sizes depend on data.\n  RecipeCall backward()"
            " inside the function, call the function without jit, or detach() what it gave."
        )
    if not result.history and result.passed_history is not History.UNTIL_BACKWARD:
        raise UsageError(
            "this tensor has no history to pass gradients back through. History ends when a value"
            " is realized or read, and isn't kept inside no_grad.\n  To keep it until backward(),"
            " set requires_grad=True on the tensors that need gradients."
        )


def _latest_versions(values: Sequence[LazyValue]) -> dict[Place, list[LazyValue]]:
    """A view has a value for each time that it was read."""
    found: dict[Place, list[LazyValue]] = {}
    for value in values:
        place = value.owner
        if place and place.is_live and place.requires_grad is not False:
            latest = found.setdefault(place, [value])
            if value.version > latest[0].version:
                found[place] = [value]
            elif value.version == latest[0].version and value is not latest[0]:
                latest.append(value)
    return {place: xs for place, xs in found.items() if dtypes.is_float(place.type.dtype)}


def _sum(parts: Sequence[LazyValue]) -> LazyValue:
    add = promotion.in_dtype(ops.add, parts[0].type.dtype)
    return reduce(lambda a, b: apply(add, a, b), parts)


def _passed_back(
    value: LazyValue, gradient: LazyValue, leading: set[LazyValue]
) -> list[tuple[LazyValue, LazyValue]]:
    call = value.call
    if call is None or not value.history:
        return []
    positions = [n for n, operand in enumerate(call.operands) if operand in leading]
    reached: list[LazyValue] = []

    def back(seed: Node, *operands: Node) -> list[Node]:
        result = call.recipe.expand(operands, call.sizes)[value.position]
        found = gradients([result], [seed], [operands[n] for n in positions])
        reached.extend(call.operands[n] for n, x in zip(positions, found, strict=True) if x)
        return [x for x in found if x]

    operands = [moved(x, gradient.gpu) if x.gpu and gradient.gpu else x for x in call.operands]
    parts = apply_many(back, gradient, *operands) if positions else []
    return list(zip(reached, parts, strict=True))


def _end_lasting_history(result: LazyValue, values: Sequence[LazyValue]) -> None:
    """What is still pending has ordinary history from now on, for other results that share it."""
    for value in values:
        if value.history is History.UNTIL_BACKWARD:
            value.history = History.UNTIL_REALIZED
            if value is result or value.data is not None:
                value.end_history()
