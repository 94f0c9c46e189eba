"""Loop IR as text. Pure values are written where they are used, unless that would repeat them."""

from collections import Counter

from tensorkiln.loops.ir import PURE, Block, For, Function, If, Value

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "rem": "%",
    "offset": "+",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}
NO_RESULT = (
    "store",
    "scatter",
    "set",
    "prefetch",
    "pause",
    "break",
    "return",
    "barrier",
    "extent",
    "keep_order",
)
MAX_INLINE_LENGTH = 60


def format_function(function: Function) -> str:
    return "\n".join(_Printer(function).lines)


class _Printer:
    def __init__(self, function: Function) -> None:
        self.uses = Counter(x for value in function.instructions() for x in value.operands)
        self.texts: dict[Value, str] = {p: p.detail for p in function.parameters}
        self.names = 0
        parameters = ", ".join(f"{p.detail}: {p.type}" for p in function.parameters)
        self.lines = [f"def {function.name}({parameters}):"]
        self.block(function.body, "    ")

    def name(self, value: Value, stem: str = "v") -> str:
        self.names += 1
        self.texts[value] = f"{stem}{self.names}"
        return self.texts[value]

    def text(self, value: Value) -> str:
        return str(value.detail) if value.op == "constant" else self.texts[value]

    def block(self, block: Block, indent: str) -> None:
        for statement in block:
            if isinstance(statement, Value):
                self.instruction(statement, indent)
                continue
            if isinstance(statement, For):
                index = self.name(statement.index, statement.index.detail)
                self.lines.append(f"{indent}for {index} in range({self.text(statement.count)}):")
            elif isinstance(statement, If):
                self.lines.append(f"{indent}if {self.text(statement.condition)}:")
            else:
                self.lines.append(f"{indent}repeat:")
            self.block(statement.body, indent + "    ")
            if isinstance(statement, If) and statement.otherwise:
                self.lines.append(f"{indent}else:")
                self.block(statement.otherwise, indent + "    ")

    def instruction(self, value: Value, indent: str) -> None:
        operands = [self.text(operand) for operand in value.operands]
        if value.op in INFIX:
            text = f"({f' {INFIX[value.op]} '.join(operands)})"
        else:
            if value.detail is not None:
                operands.append(getattr(value.detail, "name", str(value.detail)))
            op = str(value.type) if value.op in ("convert", "pointer") else value.op
            op = f"as_{value.type}" if value.op == "bitcast" else op
            text = f"{op}({', '.join(operands)})"
        if value.op in NO_RESULT:
            self.lines.append(indent + text)
        elif value.op in PURE and self.uses[value] <= 1 and len(text) <= MAX_INLINE_LENGTH:
            self.texts[value] = text
        else:
            bare = text[1:-1] if value.op in INFIX else text
            self.lines.append(f"{indent}{self.name(value)}: {value.type} = {bare}")
