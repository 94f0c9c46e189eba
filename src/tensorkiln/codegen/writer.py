"""Writes the text of one LLVM function.

llvmlite's own IR builder produces the same text in the end, at several times the cost.
"""

import re
import struct
from functools import cache

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.loops import Value, ValueType
from tensorkiln.targets import CACHE_LINE, Target


@cache
def element_name(dtype: DType) -> str:
    if dtypes.is_float(dtype):
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype == dtypes.bool_ else f"i{8 * dtype.itemsize}"


@cache
def type_name(type: ValueType) -> str:
    if type.space:
        return "ptr"
    element = element_name(type.dtype)
    return element if type.lanes == 1 else f"<{type.lanes} x {element}>"


def suffix(type: ValueType) -> str:
    """How the name of an intrinsic spells a type: `v8f32`."""
    element = f"f{8 * type.dtype.itemsize}" if type.dtype.kind == "f" else element_name(type.dtype)
    return element if type.lanes == 1 else f"v{type.lanes}{element}"


def literal(number: float | tuple[float, ...], type: ValueType) -> str:
    element = element_name(type.dtype)
    if isinstance(number, tuple):
        return (
            f"<{', '.join(f'{element} {literal(item, ValueType(type.dtype))}' for item in number)}>"
        )
    if dtypes.is_float(type.dtype):
        text = "0x" + struct.pack(">d", number).hex()  # exact, for float as well as double
    else:
        text = str(number).lower()
    return text if type.lanes == 1 else f"splat ({element} {text})"


def quoted(text: str) -> str:
    """Any text as a string of LLVM's."""
    escaped = (chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:02X}" for x in text.encode())
    return f'"{"".join(escaped)}"'


class Writer:
    array_alignment = CACHE_LINE

    def __init__(self, target: Target, declarations: dict[str, None]) -> None:
        self.target = target
        self.declarations = declarations
        self.entry: list[str] = []  # stack slots must be made in the first block
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self._count = 0

    def fresh(self, stem: str = "v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def variable_name(self, wanted: str) -> str:
        """A new name that recalls the source's, which may have letters that LLVM doesn't take."""
        return "%" + self.fresh(re.sub(r"^(?=\d)|[^\w.]", "_", wanted, flags=re.ASCII) + ".")

    def name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = literal(value.detail, value.type)
        return self.names[value]

    def typed(self, value: Value) -> str:
        return f"{type_name(value.type)} {self.name(value)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def make(self, instruction: str) -> str:
        """Add an instruction that has a result, and give the result's name."""
        name = "%" + self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def alignment(self, type: ValueType) -> int:
        """What an access of this type may assume of its address. A CPU needs nothing."""
        return 1

    def stack_slot(self, what: str) -> str:
        name = "%" + self.fresh("slot")
        self.entry.append(f"  {name} = alloca {what}")
        return name

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        """Call `llvm.<name>`. Each argument is a type and a value."""
        types = ", ".join(type for type, _ in arguments)
        self.declarations[f"declare {result} @llvm.{name}({types})"] = None
        call = f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"
        if result == "void":
            self.do(call)
            return ""
        return self.make(call)
