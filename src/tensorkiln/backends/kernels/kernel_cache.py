"""Makes each group's kernel. Groups of one structure share a kernel, whatever their weights."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tensorkiln.backends.kernels.context import Kernel, symbols_of_group
from tensorkiln.graph import Group, Layout, Node, attribute_key, map_dims
from tensorkiln.symbolic import Atom, Dim, Substitution, Symbol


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


class KernelCache:
    def __init__(self, write: Callable[[int, Group, Mapping[Node, Layout]], Kernel]) -> None:
        self._write = write
        self._kernels: dict[Hashable, Kernel] = {}

    def launch(self, group: Group, layouts: Mapping[Node, Layout]) -> Launch:
        symbols = symbols_of_group(group, layouts)
        key = _structure(group, layouts, symbols)
        if key not in self._kernels:
            self._kernels[key] = self._write(len(self._kernels), group, layouts)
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
            plain((node.shape, layouts[node].capacity)),
            replace(layouts[node], capacity=None),
        )

    return (
        *map(stored, (group.root, *group.inputs)),
        *((x.op, plain(x.attrs), *map(numbers.get, x.inputs)) for x in group.nodes),
    )
