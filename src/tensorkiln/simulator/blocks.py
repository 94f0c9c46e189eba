"""Questions about blocks of the loop IR."""

from collections.abc import Iterator

from tensorkiln.loops import Block, For, If, Repeat, Statement, Value


def statements(block: Block) -> Iterator[Statement]:
    """Those of a block, and of the blocks in it."""
    for statement in block:
        yield statement
        if not isinstance(statement, Value):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def contains(block: Block, *ops: str) -> bool:
    return any(isinstance(x, Value) and x.op in ops for x in statements(block))


def escapes(block: Block) -> bool:
    """Whether a thread may leave it before its end."""
    for statement in block:
        match statement:
            case Value(op="break" | "return" | "park"):
                return True
            case Repeat() if contains(statement.body, "return"):
                return True
            case For() | If() if escapes(statement.body):
                return True
            case If() if escapes(statement.otherwise):
                return True
    return False


def operands_of(statement: Statement) -> tuple[Value, ...]:
    match statement:
        case Value():
            return statement.operands
        case For():
            return (statement.count,)
        case If():
            return (statement.condition,)
    return ()


def breaks(block: Block, is_nested: bool = False) -> Iterator[tuple[Value, bool]]:
    """Each that leaves the block, and whether it is inside a `for`."""
    for statement in block:
        match statement:
            case For():
                yield from breaks(statement.body, is_nested=True)
            case If():
                yield from breaks([*statement.body, *statement.otherwise], is_nested)
            case Value(op="break"):
                yield statement, is_nested
