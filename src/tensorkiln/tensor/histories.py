"""Lets gradients pass back through a replay, as if it had been one operation."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.tensor.devices import placed
from tensorkiln.tensor.lowering import expand
from tensorkiln.tensor.recipes import Renaming, Written, renamed, write_recipe
from tensorkiln.tensor.values import Call, History, Value, behind, is_pending


class ReplayHistory:
    """`sources` are the trace's values that a replay has counterparts for."""

    def __init__(self, results: Sequence[Value], is_source: Callable[[Value], bool]) -> None:
        self._results = list(results)
        values = behind(results, lambda value: is_pending(value) and not is_source(value))
        self.sources = list(filter(is_source, values))
        self._others = [value for value in values if not is_source(value)]

    @cached_property
    def _written(self) -> Written:
        def whole(*operands: Node) -> list[Node]:
            nodes = dict(zip(self.sources, operands, strict=True))
            for value in self._others:
                if value.call is None:
                    nodes[value] = ops.constant(placed(value.data, None))
                else:
                    expand([value], nodes, {size: size for size in value.call.sizes})
                    if not value.history and dtypes.is_float(value.type.dtype):
                        nodes[value] = ops.detach(nodes[value])
            return [nodes[result] for result in self._results]

        return write_recipe(whole, [value.type for value in self.sources])

    def attach(self, results: Sequence[Value], operands: Sequence[Value], sizes: Renaming) -> None:
        used = tuple(operands[n] for n in self._written.used)
        call = Call(self._written.recipe, used, renamed(self._written.sizes, sizes))
        for position, result in enumerate(results):
            result.link(call, position)
            result.history = History.UNTIL_BACKWARD


class LostHistory:
    """Marks the outputs that should have history but can't, so that `backward` fails there."""

    def __init__(self, inputs: Iterable[Value], outputs: dict[int, Value]) -> None:
        reach = {value: 1 << n for n, value in enumerate(inputs)}  # a bit for each input
        for value in behind(outputs.values(), lambda value: value.history):
            for operand in value.operands if value.history else ():
                reach[value] = reach.get(value, 0) | reach.get(operand, 0)
        self._outputs = [
            (n, value.history is History.UNTIL_BACKWARD, reach.get(value, 0))
            for n, value in outputs.items()
            if value.history
        ]

    def positions(self, inputs: Iterable[Value]) -> list[int]:
        """Of the outputs to mark in a replay with these inputs."""
        if not self._outputs:
            return []
        lasting = sum(1 << n for n, x in enumerate(inputs) if x.history is History.UNTIL_BACKWARD)
        return [n for n, is_flagged, reach in self._outputs if is_flagged or reach & lasting]
