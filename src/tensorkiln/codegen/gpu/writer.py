"""Writes the LLVM of a kernel, apart from what each vendor spells in its own way.

A kernel's body uses generic pointers, as a CPU's does, so the same emitters serve both. Each
pointer is cast from its address space where it is made, and LLVM follows it to the accesses.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from tensorkiln import dtypes
from tensorkiln.codegen.accesses import update_name
from tensorkiln.codegen.gpu.limits import ARRAY_ALIGNMENT
from tensorkiln.codegen.module import FunctionWriter
from tensorkiln.codegen.writer import element_name, type_name
from tensorkiln.loops import Function, Value, ValueType
from tensorkiln.targets import Target

GLOBAL, SHARED = "addrspace(1)", "addrspace(3)"
MAX_ACCESS_BYTES = 16


class KernelWriter(FunctionWriter, ABC):
    array_alignment = ARRAY_ALIGNMENT

    convention: ClassVar[str]
    device_scope: ClassVar[str]
    atomic_hints: ClassVar[str] = ""
    module_flags: ClassVar[tuple[str, ...]] = ()

    def __init__(self, kernel: Function, target: Target, declarations: dict[str, None]) -> None:
        super().__init__(target, declarations)
        assert kernel.group
        self.kernel, self.group = kernel, kernel.group

    @abstractmethod
    def attributes(self) -> str:
        """What follows the parameters: the size of a group, at least."""

    @abstractmethod
    def position(self, op: str, axis: int) -> str:
        """A `local_id`, `group_id` or `group_count`, as an i32."""

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def exchange_word(self, word: str, lane: str) -> str:
        """An i32, from a lane of the wave."""

    def definition(self) -> str:
        parameters = ", ".join(map(self.parameter, self.kernel.parameters))
        self.block(self.kernel.body)
        # Without "no-builtins", LLVM could turn loops into calls of a C library.
        attributes = f'convergent nounwind "no-builtins" {self.attributes()}'
        opening = f"define {self.convention} void @{self.kernel.name}({parameters}) {attributes} {{"
        return "\n".join([opening, *self.entry, *self.lines, "  ret void", "}"])

    def parameter(self, value: Value) -> str:
        name = self.variable_name(value.detail)
        if value.type.space:
            self.names[value] = self.generic(GLOBAL, name)
            return f"ptr {GLOBAL} {name}"
        if value.dtype == dtypes.bool_:
            self.names[value] = self.make(f"icmp ne i8 {name}, 0")
            return f"i8 {name}"
        self.names[value] = name
        return self.typed(value)

    def generic(self, space: str, pointer: str) -> str:
        return self.make(f"addrspacecast ptr {space} {pointer} to ptr")

    def alignment(self, type: ValueType) -> int:
        size = type.lanes * type.dtype.itemsize
        return min(size & -size, MAX_ACCESS_BYTES)

    def leave(self, result: Value) -> None:
        self.jump("ret void")

    def instruction(self, value: Value) -> str:
        match value.op:
            case "local_id" | "group_id" | "group_count":
                return self.make(f"zext nneg i32 {self.position(value.op, value.detail)} to i64")
            case "shared":
                return self.shared_array(value)
            case "pointer":
                return self.pointer(value)
            case "barrier":
                self.barrier()
            case "exchange":
                return self.exchange(*value.operands)
            case "atomic_update":
                return self.update(value.detail, value, "monotonic")
            case "atomic_add" | "atomic_swap":
                return self.update(value.op.removeprefix("atomic_"), value, "seq_cst")
            case "atomic_replace":
                return self.make(f"extractvalue {self.replace(value, 'monotonic')}, 0")
            case "compare_swap":
                return self.make(f"extractvalue {self.replace(value, 'seq_cst')}, 1")
            case "extent" | "prefetch" | "pause":
                pass
            case _:
                return super().instruction(value)
        return ""

    def shared_array(self, value: Value) -> str:
        name = f"@{self.kernel.name}.{self.fresh('shared')}"
        array = f"[{max(value.detail, 1) * value.dtype.itemsize} x i8]"
        definition = f"{name} = internal {SHARED} global {array} undef, align {ARRAY_ALIGNMENT}"
        self.declarations[definition] = None
        return self.generic(SHARED, name)

    def pointer(self, value: Value) -> str:
        """Where the address comes from tells its space, which LLVM can't see through an integer."""
        (address,) = value.operands
        if address.op == "address":
            return self.name(address.operands[0])
        if address.op == "parameter":
            cast = self.make(f"inttoptr {self.typed(address)} to ptr {GLOBAL}")
            return self.generic(GLOBAL, cast)
        return super().instruction(value)

    def exchange(self, value: Value, lane: Value) -> str:
        """The hardware moves 32 bits at a time, so a value is padded or split."""
        wrapped = self.make(f"and {self.typed(lane)}, {self.target.wave - 1}")
        source = self.make(f"trunc i64 {wrapped} to i32")
        type = type_name(value.type)
        if value.dtype.itemsize == 8:
            words = self.make(f"bitcast {self.typed(value)} to <2 x i32>")
            for half in range(2):
                word = self.make(f"extractelement <2 x i32> {words}, i32 {half}")
                word = self.exchange_word(word, source)
                words = self.make(f"insertelement <2 x i32> {words}, i32 {word}, i32 {half}")
            return self.make(f"bitcast <2 x i32> {words} to {type}")
        bits = "i1" if value.dtype == dtypes.bool_ else f"i{8 * value.dtype.itemsize}"
        widen, narrow = ("bitcast", "bitcast") if bits == "i32" else ("zext", "trunc")
        word = self.make(f"bitcast {self.typed(value)} to {bits}")
        word = self.exchange_word(self.make(f"{widen} {bits} {word} to i32"), source)
        return self.make(f"bitcast {bits} {self.make(f'{narrow} i32 {word} to {bits}')} to {type}")

    def update(self, update: str, value: Value, ordering: str) -> str:
        operation = update_name(update, value.dtype)
        operands = ", ".join(map(self.typed, value.operands))
        scope = f'syncscope("{self.device_scope}")'
        return self.make(f"atomicrmw {operation} {operands} {scope} {ordering}{self.atomic_hints}")

    def replace(self, value: Value, ordering: str) -> str:
        """Gives the old value and whether it matched, as a typed pair."""
        operands = ", ".join(map(self.typed, value.operands))
        scope = f'syncscope("{self.device_scope}")'
        pair = self.make(f"cmpxchg {operands} {scope} {ordering} {ordering}")
        return f"{{{element_name(value.operands[1].dtype)}, i1}} {pair}"
