"""Describes each launch in the user's terms, for error messages and for profiles."""

from tensorkiln import ops
from tensorkiln.graph import Node, topological
from tensorkiln.kernels.lowering import Launch
from tensorkiln.runtime.image import Step


def describe(launch: Launch) -> Step:
    group, kernel = launch.group, launch.kernel
    main = group.anchor or group.root
    return Step(
        kernel=kernel.function.name,
        origin=main.origin or main.op.name,
        shape=group.root.shape,
        flops=launch.size(kernel.schedule.flops),
        checks=tuple(_describe_gather(group.nodes[position]) for position in kernel.checks),
    )


def _describe_gather(node: Node) -> str:
    """Names the input that the indices came from too, if there is just one."""
    sources = [x.attrs["name"] for x in topological(node.inputs[1:]) if x.op is ops.INPUT]
    where = node.origin or node.op.name
    return f"{where}, whose indices come from '{sources[0]}'" if len(sources) == 1 else where
