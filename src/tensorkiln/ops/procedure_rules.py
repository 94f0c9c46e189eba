"""The type rules of a user's kernel. One from a file that obeys them stays inside its arrays."""

import math
from collections.abc import Iterable, Sequence

from tensorkiln import dtypes
from tensorkiln.dtypes import DType, bool_, int64
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node, topological
from tensorkiln.graph.procedures import ACCESSES, ATOMICS, Block, Procedure, Step, Storage
from tensorkiln.ops.elementwise import SCALAR_OPS
from tensorkiln.ops.sources import CONSTANT, PARAMETER
from tensorkiln.ops.type_rules import check
from tensorkiln.targets import MAX_GROUP_DEPTH, MAX_GROUP_THREADS, MAX_LOCAL_BYTES, MAX_SHARED_BYTES

WAVE = 32  # every target can run waves of this width, so a graph's kernels all have it


def check_procedure(procedure: Procedure) -> None:
    _Checker(procedure).check_all()


class _Checker:
    def __init__(self, procedure: Procedure) -> None:
        self.procedure, self.storage = procedure, procedure.storage
        self.defined: set[Node] = set()

    def require(self, holds: object, what: str) -> None:
        check(bool(holds), f"the kernel {self.procedure.name} has a bad {what}")

    def check_all(self) -> None:
        procedure, group = self.procedure, self.procedure.group
        ids = procedure.local_ids, procedure.group_ids, procedure.group_counts
        self.require(len(group) == 3 and min(group) > 0 and procedure.wave == WAVE, "group")
        self.require(math.prod(group) <= MAX_GROUP_THREADS and group[2] <= MAX_GROUP_DEPTH, "group")
        self.require(all(_dtypes(axes) == [int64] * 3 for axes in ids), "id")
        self.require(len(self.storage) == len(procedure.arrays), "array")
        for array in procedure.arrays:
            self.check_array(array)
        for space, most in (("shared", MAX_SHARED_BYTES), ("local", MAX_LOCAL_BYTES)):
            if (total := sum(x.nbytes for x in procedure.arrays if x.space == space)) > most:
                raise UnsupportedError(
                    f"a kernel with {total} bytes of {space} arrays, of at most {most}"
                )
        own = (array.handle for array in procedure.arrays if array.space != "global")
        given = self.define(
            [*procedure.arguments, *own, *procedure.local_ids, *procedure.group_ids]
        )
        self.check_block(procedure.body, given - self.storage.keys(), [])

    def check_array(self, array: Storage) -> None:
        self.require(
            (array.space == "global") == (array.handle in self.procedure.parameters), "array"
        )
        self.require(array.space in ("global", "shared", "local"), "array")
        for size in array.shape:
            self.require(size.type == (int64, ()), "size")
            self.require(
                array.space == "global" or (size.op is CONSTANT and size.attrs["value"] >= 0),
                "size",
            )

    def define(self, nodes: Sequence[Node]) -> set[Node]:
        for node in nodes:
            is_scalar = node.op is PARAMETER and node.rank == 0 and node.dtype in dtypes.NATIVE
            self.require(is_scalar and node not in self.defined, "variable")
            self.defined.add(node)
        return set(nodes)

    def use(self, roots: Iterable[Node], visible: set[Node]) -> None:
        for node in topological(roots, known=visible):
            is_arithmetic = node.op is CONSTANT or SCALAR_OPS.get(node.op.name) is node.op
            is_plain = (
                node.rank == 0 and node.dtype in dtypes.NATIVE and "implied" not in node.attrs
            )
            self.require(is_arithmetic and is_plain, "value")
            visible.add(node)

    def check_block(self, block: Block, visible: set[Node], gives: list[DType]) -> None:
        visible = set(visible)
        for step in block.steps:
            self.use(step.operands[step.action in ACCESSES :], visible)
            self.require(self.is_well_typed(step), f"{step.action} step")
            results = self.define(step.results)
            for inner in step.blocks:
                seen = visible | results if step.action == "while" else visible
                self.check_block(inner, seen, _dtypes(step.results))
            visible |= results
        self.use(block.results, visible)
        self.require(_dtypes(block.results) == gives, "block")

    def is_well_typed(self, step: Step) -> bool:
        takes, gives = _dtypes(step.operands), _dtypes(step.results)
        if len(step.blocks) != {"if": 2, "while": 1}.get(step.action, 0):
            return False
        match step.action:
            case "if":
                return takes == [bool_]
            case "while":
                return takes == gives and takes[:1] == [bool_]
            case "barrier" | "return":
                return not takes and not gives
            case "shuffle":
                return len(gives) == 1 and takes == [*gives, int64]
        if step.action not in ACCESSES or not takes or step.operands[0] not in self.storage:
            return False
        array, dtype = self.storage[step.operands[0]], takes[0]
        if step.action in ATOMICS:
            kinds = "fiu" if step.action in ("add", "min", "max", "swap") else "iu"
            if dtype.itemsize < 4 or dtype.kind not in kinds or array.space == "local":
                return False
        expected = [dtype] + [int64] * len(array.shape) + [dtype] * ACCESSES[step.action]
        return takes == expected and gives == [dtype] * (step.action != "store")


def _dtypes(nodes: Iterable[Node]) -> list[DType]:
    return [node.dtype for node in nodes]
