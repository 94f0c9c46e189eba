"""The LLVM for a GPU kernel's atomic instructions, when it runs on a processor."""

from tensorkiln.codegen.instructions import emits
from tensorkiln.codegen.writer import Writer, type_name
from tensorkiln.dtypes import DType
from tensorkiln.loops import Value

# The operation for floats, for signed integers, and for unsigned ones.
UPDATES = {
    "add": ("fadd", "add", "add"),
    "min": ("fmin", "min", "umin"),
    "max": ("fmax", "max", "umax"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "swap": ("xchg", "xchg", "xchg"),
}


def update_name(update: str, dtype: DType) -> str:
    return UPDATES[update]["fiu".index(dtype.kind)]


@emits("atomic_update")
def atomic_update(w: Writer, value: Value) -> str:
    operation = update_name(value.detail, value.dtype)
    return w.make(f"atomicrmw {operation} {', '.join(map(w.typed, value.operands))} monotonic")


@emits("atomic_replace")
def atomic_replace(w: Writer, value: Value) -> str:
    pair = w.make(f"cmpxchg {', '.join(map(w.typed, value.operands))} monotonic monotonic")
    return w.make(f"extractvalue {{{type_name(value.type)}, i1}} {pair}, 0")
