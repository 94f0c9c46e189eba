"""Makes each group's kernel. Groups of one structure share a kernel, whatever their weights."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tensorkiln import ops
from tensorkiln.graph import Group, Layout, Node, attribute_key, map_dims
from tensorkiln.kernels import cpu, gpu
from tensorkiln.kernels.bounds_checks import BoundsChecker
from tensorkiln.kernels.context import Context, Template, symbols_of_group
from tensorkiln.kernels.gpu.grid import GpuContext
from tensorkiln.kernels.kernel import Kernel, Schedule
from tensorkiln.symbolic import Atom, Dim, Substitution, Symbol
from tensorkiln.targets import Target


@dataclass(frozen=True)
class Launch:
    """A kernel, and a group that it is to compute. `symbols` stand in for the kernel's own."""

    kernel: Kernel
    group: Group
    symbols: tuple[Atom, ...]

    @property
    def scratch_bytes(self) -> Dim:
        return self.size(self.kernel.scratch_bytes)

    def size(self, dim: Dim) -> Dim:
        """One of the kernel's sizes, in this group's symbols."""
        return dim if self.symbols == self.kernel.symbols else self._renaming(dim)

    @cached_property
    def _renaming(self) -> Substitution:
        return Substitution(dict(zip(self.kernel.symbols, self.symbols, strict=True)))


def nothing(_: Context) -> Schedule:
    """The template for an empty result, so that no other has to divide its work by zero."""
    return Schedule(tasks=0)


def template_for(group: Group, target: Target) -> Template:
    anchor, templates = group.anchor, gpu.TEMPLATES if target.wave else cpu.TEMPLATES
    if group.root.size == 0:
        return nothing
    if anchor is None:
        return templates[
            "reduce" if any(x.op is ops.REDUCE for x in group.nodes) else "elementwise"
        ]
    if anchor.op is ops.CONV and ops.is_channelwise(anchor):
        return templates["depthwise"]
    return templates[anchor.op.name]


class Lowering:
    def __init__(self, target: Target, is_checked: bool = False) -> None:
        self._target, self._checker = target, BoundsChecker() if is_checked else None
        self._kernels: dict[Hashable, Kernel] = {}

    def launch(self, group: Group, layouts: Mapping[Node, Layout]) -> Launch:
        symbols = symbols_of_group(group, layouts)
        key = _structure(group, layouts, symbols)
        if key not in self._kernels:
            template = template_for(group, self._target)
            name = f"{template.__name__}_{len(self._kernels)}"
            context = (GpuContext if self._target.wave else Context)(
                name, group, layouts, self._target, bool(self._checker)
            )
            kernel = context.kernel(template(context))
            if self._checker:
                kernel = replace(kernel, function=self._checker.kernel(kernel.function))
            self._kernels[key] = kernel
        return Launch(self._kernels[key], group, symbols)


def _structure(group: Group, layouts: Mapping[Node, Layout], symbols: tuple[Atom, ...]) -> Hashable:
    """All that the code depends on, with nodes and symbols numbered in order of appearance."""
    numbered = Substitution({s: Symbol(str(n), *s.bounds) for n, s in enumerate(symbols)})
    numbers = {node: number for number, node in enumerate((*group.inputs, *group.nodes))}

    def plain(value: object) -> Hashable:
        return attribute_key(map_dims(value, numbered))

    def stored(node: Node) -> Hashable:
        return (
            node.dtype,
            plain((node.shape, layouts[node].room)),
            replace(layouts[node], room=None),
        )

    return (
        *map(stored, (group.root, *group.inputs)),
        *((x.op, plain(x.attrs), *map(numbers.get, x.inputs)) for x in group.nodes),
    )
