"""What the functions that build nodes see to, and so the type rules take for granted.

A file's graph didn't come from those functions. Whatever depends on the sizes of a run is left to
`passes.restate_requirements`. Between them, an edited graph can't stray outside its tensors.
"""

from collections.abc import Callable, Iterable, Sequence

from tensorkiln import ops
from tensorkiln.dtypes import carrier
from tensorkiln.graph import Graph, Measured, Node, Op, Region, bodies_of
from tensorkiln.ops.control import is_joined
from tensorkiln.signature import Port
from tensorkiln.symbolic import Shape, Symbol, prove_at_most, symbols_of


def check_soundness(graph: Graph) -> None:
    if any(isinstance(symbol, Measured) for symbol in graph.input_symbols):
        raise ValueError("an input's size is one that comes from data")
    bodies = [body for node in graph.all_nodes() for body in bodies_of(node)]
    if any(x.op in _TENSORLESS for each in (graph, *bodies) for x in each.outputs.values()):
        raise ValueError("an output is not a tensor")
    for node in graph.all_nodes():
        if not (_fits_in_general(node) and _RULES.get(node.op, lambda _: True)(node)):
            raise ValueError(f"the attributes of {node} don't fit its operands")


def _fits_in_general(node: Node) -> bool:
    axes = [node.attrs["axis"]] if "axis" in node.attrs else list(node.attrs.get("axes", ()))
    regions = [value for value in node.attrs.values() if isinstance(value, Region)]
    return (
        axes == sorted(set(axes))
        and all(axis < node.inputs[0].rank for axis in axes)
        and all(x.rank == 0 for region in regions for x in (*region.parameters, *region.nodes))
        and (node.op in _TENSORLESS or not (node.defines or bodies_of(node)))
        and all((x.op in _TENSORLESS) == (node.op is ops.RESULT) for x in node.inputs)
    )


def _result_fits(node: Node) -> bool:
    position = node.attrs["position"]
    return all(x.output_ports[position].dtype == node.dtype for x in bodies_of(node.inputs[0]))


def _host_call_fits(node: Node) -> bool:
    actual = [carrier(x.dtype) for x in (*node.inputs, node)]
    return actual == list(map(carrier, node.attrs["signature"]))


def _branch_fits(node: Node) -> bool:
    then, otherwise, shapes = (node.attrs[name] for name in ("then", "otherwise", "shapes"))
    return (
        then.inputs == otherwise.inputs
        and _are_alike(then.inputs, node.inputs[1:])
        and _are_alike(then.output_ports, otherwise.output_ports)
        and [x.rank for x in then.outputs.values()] == list(map(len, shapes))
        and _sets_each_once(node.defines, shapes)
        and (then.free_symbols | otherwise.free_symbols).isdisjoint(node.defines)
    )


def _loop_fits(node: Node) -> bool:
    body, carried, limit, shapes = (node.attrs[x] for x in ("body", "carried", "limit", "shapes"))
    trip, *sizes = node.defines
    if len(shapes) != len(body.outputs):
        return False
    state, is_conditional = shapes[:carried], node.attrs["conditional"]
    results = [(shapes[n], is_joined(node, n)) for n in range(carried, len(shapes))]
    stacks = [shape for shape, joined in results if not joined]
    pieces = [shape if joined else shape[1:] for shape, joined in results]
    unchanging = [size for port in body.inputs[carried:] for size in port.shape]
    unchanging += [] if limit is None else [limit]
    return (
        bool(is_conditional) <= carried <= len(shapes)
        and (limit is None or prove_at_most(0, limit))
        and _are_alike(body.inputs, node.inputs)
        and _are_alike(body.inputs[:carried], body.output_ports[:carried])
        and tuple(port.shape for port in body.inputs[:carried]) == state
        and [x.rank for x in body.outputs.values()] == list(map(len, (*state, *pieces)))
        and all(shape[0] == trip or (shape[0] == limit and not is_conditional) for shape in stacks)
        and all(shape[0] in sizes for shape, joined in results if joined)
        and _sets_each_once(node.defines, [(trip,), *state, *pieces])
        and symbols_of(*unchanging).isdisjoint(node.defines)
        and body.free_symbols.isdisjoint(n for piece in pieces for n in piece if n in sizes)
    )


def _are_alike(ports: Sequence[Port], others: Sequence[Port | Node]) -> bool:
    firsts, seconds = ([(carrier(x.dtype), len(x.shape)) for x in xs] for xs in (ports, others))
    return firsts == seconds


def _sets_each_once(symbols: Sequence[Symbol], shapes: Iterable[Shape]) -> bool:
    """Each symbol is one whole size. Nothing checks its bounds, so it can claim none."""
    uses = [size for shape in shapes for size in shape if symbols_of(size) & {*symbols}]
    is_once = len(uses) == len(symbols) == len({*uses} & {*symbols})
    return is_once and all(symbol.bounds[0] <= 0 for symbol in symbols)


_TENSORLESS = (ops.MEASURE, ops.IF, ops.LOOP)

_RULES: dict[Op, Callable[[Node], bool]] = {
    ops.DIMS: lambda node: len(node.attrs["values"]) == node.size,
    ops.IOTA: lambda node: node.rank == 1,
    ops.MEASURE: lambda node: len({*node.defines}) == len(node.defines),
    ops.RESULT: _result_fits,
    ops.HOST_CALL: _host_call_fits,
    ops.IF: _branch_fits,
    ops.LOOP: _loop_fits,
}
