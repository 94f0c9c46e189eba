"""Checks that a function is well formed. A failure is a fault in a kernel template."""

from tensorkiln import dtypes
from tensorkiln.loops import ir
from tensorkiln.loops.ir import Block, For, Function, If, Value, ValueType


def verify(function: Function) -> None:
    """Raise `AssertionError` naming the first thing that is wrong."""

    def check(holds: bool, fault: str) -> None:
        if not holds:
            raise AssertionError(f"invalid loops in {function.name}: {fault}")

    def check_visible(value: Value, visible: set[Value]) -> None:
        check(value.op == "constant" or value in visible, f"a {value.op} is used outside its block")

    def verify_block(block: Block, visible: set[Value], in_repeat: bool) -> None:
        visible = set(visible)
        for statement in block:
            if isinstance(statement, Value):
                for operand in statement.operands:
                    check_visible(operand, visible)
                if not _is_well_typed(statement):  # naming a dtype takes longer than the check
                    types = ", ".join(str(operand.type) for operand in statement.operands)
                    check(False, f"{statement.op}({types}) -> {statement.type}")
                check(statement.op != "break" or in_repeat, "a break is outside any repeat")
                visible.add(statement)
            elif isinstance(statement, For):
                check_visible(statement.count, visible)
                check(statement.count.type == ir.INDEX, "a loop's count is not an int64")
                verify_block(statement.body, visible | {statement.index}, in_repeat)
            elif isinstance(statement, If):
                check_visible(statement.condition, visible)
                check(statement.condition.type == ValueType(dtypes.bool_), "a condition is no bool")
                verify_block(statement.body, visible, in_repeat)
                verify_block(statement.otherwise, visible, in_repeat)
            else:
                verify_block(statement.body, visible, in_repeat=True)

    verify_block(function.body, set(function.parameters), in_repeat=False)


def _is_well_typed(value: Value) -> bool:
    types = [operand.type for operand in value.operands]
    match value.op:
        case op if op in ir.ARITHMETIC:
            return types == [value.type] * ir.ARITHMETIC[op] and not value.type.space
        case op if op in ir.COMPARISONS or op in ("set", "shuffle", "dot_pairs"):
            return len(types) == 2 and types[0] == types[1]
        case "select":
            is_mask = types[0].dtype == dtypes.bool_ and types[0].lanes in (1, value.lanes)
            return is_mask and types[1:] == [value.type] * 2
        case "splat":
            return types[0].lanes == 1
        case "bitcast":
            return types[0].dtype.itemsize * types[0].lanes == value.dtype.itemsize * value.lanes
        case "offset":
            return bool(types[0].space) and types[1] == ir.INDEX
        case "load" | "gather":
            return _is_access(value.type, types)
        case "store" | "scatter":
            return _is_access(types[0], types[1:])
        case "exchange":
            return types == [value.type, ir.INDEX] and value.lanes == 1
        case "atomic_update" | "atomic_replace":
            is_word = value.dtype.itemsize in (4, 8) and set(types[1:]) == {value.type}
            return is_word and _is_access(value.type, types[:1])
        case "call":
            return types == [parameter.type for parameter in value.detail.parameters]
        case op:
            return op in ir.PURE or op in ir.EFFECTS


def _is_access(element: ValueType, operands: list[ValueType]) -> bool:
    pointer, *rest = operands
    allowed = (
        ir.INDEX,
        ValueType(dtypes.int64, element.lanes),
        ValueType(dtypes.bool_, element.lanes),
    )
    return (
        bool(pointer.space) and pointer.dtype == element.dtype and all(t in allowed for t in rest)
    )
