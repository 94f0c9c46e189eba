"""Finds outputs that only append to an input, as a decoder's key/value cache does.

A caller may keep both in one buffer that has room to spare. Only the new part is then written.
"""

from dataclasses import replace

from tensorkiln import dtypes, ops
from tensorkiln.abi import Append
from tensorkiln.backends.scheduling.layout_assignment import LaidOut
from tensorkiln.graph import Layout
from tensorkiln.graph.layout import Capacity
from tensorkiln.symbolic import minimum, symbols_of


def alias_kv_cache(laid_out: LaidOut) -> LaidOut:
    graph, pinned = laid_out.graph, dict(laid_out.pinned)
    ports = {port.name: port for port in graph.inputs}
    appends: dict[str, Append] = {}
    for name, output in graph.outputs.items():
        if output.op is not ops.CONCAT or output.inputs[0].op is not ops.INPUT:
            continue
        start, axis = output.inputs[0], output.attrs["axis"]
        port = ports[start.attrs["name"]]
        if port.name in appends or port.dtype == dtypes.string:
            continue
        # Whatever reads a tensor by address, as a matmul does, counts on its having no gaps.
        may_have_gaps = laid_out.addressed.isdisjoint((start, output))
        is_sized = symbols_of(*output.shape).issubset(graph.input_symbols)
        append = appends[port.name] = Append(port.name, name, axis, may_have_gaps and is_sized)
        if append.is_native:
            order, room = Layout.row_major(output.rank).order, append.room
            pinned[start] = Layout(order, room=Capacity(axis, room, filled=0))
            filled = start.shape[axis] * minimum(room, 1)
            pinned[output] = Layout(order, room=Capacity(axis, room, filled))
    return replace(laid_out, pinned=pinned, appends=tuple(appends.values()))
