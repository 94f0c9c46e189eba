"""Cuts a kernel where its threads meet, into regions that each thread can run by itself.

A group runs a region for one thread after another, and only then starts the next. Control flow
around a barrier or an exchange is lifted out, to be run once for the whole group. A thread that
takes another way is *parked* with a mark, and sits out the regions until that mark is called.

    if c:                 region: if not c: park 1
        a()               if anyone:
        barrier()    ->       region: a()
        b()                   barrier
    d()                       region: b()
                          move 1 to RUNNING
                          region: d()
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorkiln import dtypes
from tensorkiln.loops import Block, Builder, For, Function, If, Repeat, Statement, Value, ValueType
from tensorkiln.loops.arithmetic import INDEX
from tensorkiln.loops.ir import PURE

RUNNING, RETURNED = 0, -1  # other marks are positive
MEETINGS = ("barrier", "exchange")
ENDLESS = 2**63 - 1


@dataclass(eq=False)
class Region:
    body: Block
    break_mark: int  # for a thread that leaves a lifted `repeat`

    def mark_for(self, exit: Value) -> int:
        """Given a `break`, a `return` or a `park`."""
        return {"break": self.break_mark, "return": RETURNED}.get(exit.op, exit.detail)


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


class Plan:
    """What a group does. Its `steps` are control flow around these instructions:

    `region`, `barrier`, `exchange`, `move` (every thread with one mark gets another), `anyone`
    (whether a thread is running) and `break`. Regions gain `park`, and `post`, which offers a value
    to the `exchange` that starts the next one.
    """

    def __init__(self, kernel: Function) -> None:
        self._b = Builder("plan")
        self.uniform = set(kernel.parameters)  # the same in the whole group
        self.derived = set(kernel.parameters)  # from numbers of threads too, so never stored
        self.regions: list[Region] = []
        self.steps = self._cut(kernel.body, 0, RETURNED)
        last = self.steps[-1].detail if self.steps and isinstance(self.steps[-1], Value) else None
        self.parks = any(escapes(x.body) for x in self.regions if x is not last)

    def is_uniform(self, value: Value) -> bool:
        return value.op == "constant" or value in self.uniform

    def is_derived(self, value: Value) -> bool:
        return value.op == "constant" or value in self.derived

    def _new(self, op: str, *operands: Value, detail: Any = None, type: ValueType = INDEX) -> Value:
        return Value(op, operands, detail, type, self._b, 0)

    def _classify(self, value: Value) -> None:
        is_array = value.op in ("shared", "local")
        if is_array or (value.op in PURE and all(map(self.is_derived, value.operands))):
            self.derived.add(value)
            if value.op not in ("local", "local_id") and all(map(self.is_uniform, value.operands)):
                self.uniform.add(value)

    def _cut(self, block: Block, mark: int, break_mark: int) -> Block:
        """Marks up to `mark` are in use."""
        steps: Block = []
        pending: Block = []

        def end_region() -> None:
            if pending:
                self.regions.append(Region(pending.copy(), break_mark))
                steps.append(self._new("region", detail=self.regions[-1]))
                pending.clear()

        for statement in block:
            if not contains([statement], *MEETINGS):
                for inner in statements([statement]):
                    if isinstance(inner, Value):
                        self._classify(inner)
                if statement not in self.derived:
                    pending.append(statement)
            elif isinstance(statement, Value):
                if statement.op == "exchange":
                    pending.append(self._new("post", statement.operands[0], detail=statement))
                end_region()
                steps.append(statement)
                if statement.op == "exchange":
                    pending.append(statement)
            else:
                if isinstance(statement, If) and not self.is_uniform(statement.condition):
                    pending.append(If(statement.condition, [], [self._park(mark + 1)]))
                end_region()
                if isinstance(statement, If):
                    steps += self._branch(statement, mark, break_mark)
                else:
                    steps += self._loop(statement, mark, break_mark)
        end_region()
        return steps

    def _park(self, mark: int) -> Value:
        return self._new("park", detail=mark)

    def _move(self, old: int, new: int) -> Value:
        return self._new("move", detail=(old, new))

    def _if_anyone(self, body: Block, otherwise: Block) -> Block:
        anyone = self._new("anyone", type=ValueType(dtypes.bool_))
        return [anyone, If(anyone, body, otherwise)]

    def _branch(self, branch: If, mark: int, break_mark: int) -> Block:
        skipped, done = mark + 1, mark + 2
        body, otherwise = (self._cut(x, done, break_mark) for x in (branch.body, branch.otherwise))
        if self.is_uniform(branch.condition):
            return [If(branch.condition, body, otherwise)]
        if not otherwise:
            return [*self._if_anyone(body, []), self._move(skipped, RUNNING)]
        return [
            *self._if_anyone(body, []),
            self._move(RUNNING, done),
            self._move(skipped, RUNNING),
            *self._if_anyone(otherwise, []),
            self._move(done, RUNNING),
        ]

    def _loop(self, loop: For | Repeat, mark: int, break_mark: int) -> Block:
        done = mark + 1
        until_idle = self._if_anyone([], [self._new("break")])
        if isinstance(loop, Repeat):
            body = self._cut(loop.body, done, done)
            return [Repeat([*body, *until_idle]), self._move(done, RUNNING)]
        self.uniform.add(loop.index)
        self.derived.add(loop.index)
        if self.is_uniform(loop.count) and not escapes(loop.body):
            return [For(loop.index, loop.count, self._cut(loop.body, done, break_mark))]
        goes_on = self._new("lt", loop.index, loop.count, type=ValueType(dtypes.bool_))
        test: Block = [goes_on, If(goes_on, [], [self._park(done)])]
        body = [*self._cut([*test, *loop.body], done, break_mark), *until_idle]
        endless = For(loop.index, self._b.index(ENDLESS), body)
        return [Repeat([endless]), self._move(done, RUNNING)]
