"""Describes a compiled graph in the user's terms, for error messages and for profiles."""

from collections.abc import Iterable

from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.graph import Measured, Node, origins_of
from tensorkiln.runtime.image import LaunchInfo
from tensorkiln.signature import Port
from tensorkiln.symbolic import Shape, Symbol, symbols_of


def describe(launch: Launch) -> LaunchInfo:
    group, kernel = launch.group, launch.kernel
    leader = group.anchor or group.root
    return LaunchInfo(
        kernel=kernel.function.name,
        origins=origins_of((leader, *group.nodes)) or (leader.op.name,),
        shape=_portable(group.root.shape),
        checks=tuple(_origin(group.nodes[position]) + more for position, more in kernel.checks),
    )


def output_ports(ports: Iterable[Port]) -> tuple[Port, ...]:
    return tuple(Port(port.name, port.dtype, _portable(port.shape)) for port in ports)


def _origin(node: Node) -> str:
    return node.origin or node.op.name


def _portable(shape: Shape) -> Shape:
    """A size that comes from data is only named, because its symbol would keep the graph alive."""
    return tuple(
        Symbol(str(size)) if any(isinstance(s, Measured) for s in symbols_of(size)) else size
        for size in shape
    )
