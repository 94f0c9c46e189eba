"""The LLVM for instructions that touch memory. A bool is a bit in registers and a byte there."""

from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.codegen.instructions import emits, spread
from tensorkiln.codegen.writer import Writer, literal, suffix, type_name
from tensorkiln.dtypes import DType
from tensorkiln.loops import Value, ValueType


def _stored(type: ValueType) -> ValueType:
    return ValueType(dtypes.uint8 if type.dtype == dtypes.bool_ else type.dtype, type.lanes)


def _element(pointer: Value) -> str:
    return type_name(_stored(ValueType(pointer.dtype)))


def _from_memory(w: Writer, loaded: str, type: ValueType) -> str:
    if type.dtype != dtypes.bool_:
        return loaded
    return w.make(f"icmp ne {type_name(_stored(type))} {loaded}, zeroinitializer")


def _to_memory(w: Writer, value: Value) -> str:
    if value.dtype != dtypes.bool_:
        return w.name(value)
    return w.make(f"zext {w.typed(value)} to {type_name(_stored(value.type))}")


def _aligned(w: Writer, pointer: Value, lanes: int = 1) -> str:
    return f"align {w.alignment(ValueType(pointer.dtype, lanes))}"


def _mask(w: Writer, mask: Sequence[Value], lanes: int) -> tuple[str, str]:
    type = ValueType(dtypes.bool_, lanes)
    return type_name(type), w.name(mask[0]) if mask else literal(True, type)


def _lane_pointer(w: Writer, pointer: Value, spacing: Value, lane: int) -> str:
    """`spacing` is the stride between lanes, or a vector of their offsets."""
    if spacing.lanes == 1:
        offset = w.make(f"mul {w.typed(spacing)}, {lane}")
    else:
        offset = w.make(f"extractelement {w.typed(spacing)}, i32 {lane}")
    return w.make(f"getelementptr {_element(pointer)}, {w.typed(pointer)}, i64 {offset}")


def _lane_pointers(w: Writer, pointer: Value, spacing: Value, lanes: int) -> tuple[str, str]:
    type, offsets = ValueType(dtypes.int64, lanes), w.name(spacing)
    if spacing.lanes == 1:
        strides = spread(w, w.typed(spacing), type)
        offsets = w.make(f"mul {type_name(type)} {strides}, {literal(tuple(range(lanes)), type)}")
    base = f"{_element(pointer)}, {w.typed(pointer)}"
    pointers = w.make(f"getelementptr {base}, {type_name(type)} {offsets}")
    return f"<{lanes} x ptr>", f"{_aligned(w, pointer)} {pointers}"


@emits("offset")
def offset(w: Writer, value: Value) -> str:
    pointer, index = value.operands
    return w.make(f"getelementptr {_element(pointer)}, {w.typed(pointer)}, {w.typed(index)}")


@emits("local")
def local(w: Writer, value: Value) -> str:
    return w.stack_slot(f"{_element(value)}, i64 {value.detail}, align {w.array_alignment}")


@emits("load")
def load(w: Writer, value: Value) -> str:
    pointer, *mask = value.operands
    stored = _stored(value.type)
    type = type_name(stored)
    if not mask:
        loaded = w.make(f"load {type}, {w.typed(pointer)}, {_aligned(w, pointer, value.lanes)}")
        return _from_memory(w, loaded, value.type)
    source = "ptr", f"{_aligned(w, pointer)} {w.name(pointer)}"
    arguments = source, _mask(w, mask, value.lanes), (type, "zeroinitializer")
    loaded = w.intrinsic(f"masked.load.{suffix(stored)}.p0", type, *arguments)
    return _from_memory(w, loaded, value.type)


@emits("store")
def store(w: Writer, value: Value) -> str:
    data, pointer, *mask = value.operands
    stored = _stored(data.type)
    type, name = type_name(stored), _to_memory(w, data)
    if not mask:
        w.do(f"store {type} {name}, {w.typed(pointer)}, {_aligned(w, pointer, data.lanes)}")
        return ""
    target = "ptr", f"{_aligned(w, pointer)} {w.name(pointer)}"
    arguments = (type, name), target, _mask(w, mask, data.lanes)
    return w.intrinsic(f"masked.store.{suffix(stored)}.p0", "void", *arguments)


@emits("gather")
def gather(w: Writer, value: Value) -> str:
    """Without a mask, a load for each lane is as fast as any gather instruction, or faster."""
    pointer, spacing, *mask = value.operands
    stored = _stored(value.type)
    type, element, lanes = type_name(stored), _element(pointer), value.lanes
    if mask:
        pointers = _lane_pointers(w, pointer, spacing, lanes)
        arguments = pointers, _mask(w, mask, lanes), (type, "zeroinitializer")
        loaded = w.intrinsic(f"masked.gather.{suffix(stored)}.v{lanes}p0", type, *arguments)
        return _from_memory(w, loaded, value.type)
    vector = "poison"
    for lane in range(lanes):
        source = _lane_pointer(w, pointer, spacing, lane)
        item = w.make(f"load {element}, ptr {source}, {_aligned(w, pointer)}")
        vector = w.make(f"insertelement {type} {vector}, {element} {item}, i32 {lane}")
    return _from_memory(w, vector, value.type)


@emits("scatter")
def scatter(w: Writer, value: Value) -> str:
    data, pointer, spacing, *mask = value.operands
    stored = _stored(data.type)
    type, name, lanes = type_name(stored), _to_memory(w, data), data.lanes
    if mask:
        arguments = (type, name), _lane_pointers(w, pointer, spacing, lanes), _mask(w, mask, lanes)
        return w.intrinsic(f"masked.scatter.{suffix(stored)}.v{lanes}p0", "void", *arguments)
    for lane in range(lanes):
        item = w.make(f"extractelement {type} {name}, i32 {lane}")
        target = _lane_pointer(w, pointer, spacing, lane)
        w.do(f"store {_element(pointer)} {item}, ptr {target}, {_aligned(w, pointer)}")
    return ""


@emits("prefetch")
def prefetch(w: Writer, value: Value) -> str:
    for_reading, into_l2, as_data = ("i32", "0"), ("i32", "2"), ("i32", "1")
    pointer = ("ptr", w.name(value.operands[0]))
    return w.intrinsic("prefetch.p0", "void", pointer, for_reading, into_l2, as_data)


@emits("keep_order")
def keep_order(w: Writer, _: Value) -> str:
    w.do('fence syncscope("singlethread") seq_cst')
    return ""


@emits("atomic_load")
def atomic_load(w: Writer, value: Value) -> str:
    return w.make(f"load atomic i64, {w.typed(value.operands[0])} seq_cst, align 8")


@emits("atomic_add", "atomic_swap")
def add_or_swap(w: Writer, value: Value) -> str:
    operation = "add" if value.op == "atomic_add" else "xchg"
    return w.make(f"atomicrmw {operation} {', '.join(map(w.typed, value.operands))} seq_cst")


@emits("compare_swap")
def compare_swap(w: Writer, value: Value) -> str:
    pair = w.make(f"cmpxchg {', '.join(map(w.typed, value.operands))} seq_cst seq_cst")
    return w.make(f"extractvalue {{i64, i1}} {pair}, 1")


# A simulated GPU's atomics, for floats, for signed integers and for unsigned ones.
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
