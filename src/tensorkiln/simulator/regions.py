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

from collections import Counter
from dataclasses import dataclass
from typing import Any

from tensorkiln import dtypes
from tensorkiln.loops import Block, Builder, For, Function, If, Repeat, Statement, Value, ValueType
from tensorkiln.loops.ir import INDEX, PURE
from tensorkiln.simulator import kernel_analysis
from tensorkiln.simulator.kernel_analysis import Divergence, escapes, operands_of, statements

RUNNING, RETURNED = 0, -1  # other marks are positive
SYNC_OPS = ("barrier", "exchange")
PER_THREAD_OPS = ("local_id", "local", "exchange", *kernel_analysis.ACCESSES)
ENDLESS = 2**63 - 1


@dataclass(eq=False)
class Region:
    body: Block
    break_mark: int  # for a thread that leaves a lifted `repeat`

    def mark_for(self, exit: Value) -> int:
        """The mark of a thread that takes a `break`, a `return` or a `park`."""
        return {"break": self.break_mark, "return": RETURNED}.get(exit.op, exit.detail)


def _private_variables(block: Block) -> set[Value]:
    """The variables that are used inside control flow that won't be lifted."""
    found: set[Value] = set()
    for statement in (x for x in block if not isinstance(x, Value)):
        if kernel_analysis.contains([statement], *SYNC_OPS):
            found |= _private_variables([*statement.body, *getattr(statement, "otherwise", ())])
        else:
            uses = (x for each in statements([statement]) for x in operands_of(each))
            found.update(x for x in uses if x.op == "variable")
    return found


class RegionPlan:
    """What a group does. Its `steps` are control flow around these instructions:

    `region`, `barrier`, `exchange`, `move` (every thread with one mark gets another), `anyone`
    (whether a thread is running), `break`, and those for variables that the whole group agrees on,
    such as the counter of a lifted loop. Regions gain `park`, and `post`, which offers a value
    to the `exchange` that starts the next one.
    """

    def __init__(self, kernel: Function) -> None:
        self._b = Builder("plan")
        self.uniform = set(kernel.parameters)  # values that are the same in the whole group
        self.derived = set(kernel.parameters)  # or follow from thread ids, so are never stored
        self.regions: list[Region] = []
        self._uses = Counter(x for each in statements(kernel.body) for x in operands_of(each))
        private = _private_variables(kernel.body)
        self._divergence = Divergence(kernel, lambda x: x.op in PER_THREAD_OPS or x in private)
        self._common_exits: set[Statement] = set()  # each `break` that the whole group takes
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
        """The group's steps for a block. Marks up to `mark` are in use."""
        steps: Block = []
        bodies: list[Block] = [[]]
        homes: dict[Statement, int] = {}  # the first body that can use each value

        def add(statement: Statement) -> None:
            homes[statement] = len(bodies) - 1
            bodies[-1].append(statement)

        def end_region() -> None:
            if bodies[-1]:
                self.regions.append(Region(bodies[-1], break_mark))
                steps.append(self._new("region", detail=self.regions[-1]))
                bodies.append([])

        for statement in block:
            if isinstance(statement, Value) and self._is_common(statement):
                self.uniform.add(statement)
                self.derived.add(statement)
                steps.append(statement)
                homes[statement] = len(bodies) - 1
            elif not self._is_lifted(statement):
                for inner in statements([statement]):
                    if isinstance(inner, Value):
                        self._classify(inner)
                if statement in self.derived:
                    homes[statement] = max([0, *(homes.get(x, 0) for x in operands_of(statement))])
                elif not self._hoist(statement, bodies, homes):
                    add(statement)
            elif isinstance(statement, Value):
                if statement.op == "exchange":
                    add(self._new("post", statement.operands[0], detail=statement))
                end_region()
                steps.append(statement)
                if statement.op == "exchange":
                    add(statement)
            else:
                if isinstance(statement, If) and not self.is_uniform(statement.condition):
                    add(If(statement.condition, [], [self._park(mark + 1)]))
                end_region()
                if isinstance(statement, If):
                    steps += self._branch(statement, mark, break_mark)
                else:
                    steps += self._loop(statement, mark, break_mark)
        end_region()
        return steps

    def _is_common(self, value: Value) -> bool:
        variable = value.operands[0] if value.op in ("get", "set") else value
        return variable.op == "variable" and variable not in self._divergence.varying

    def _is_lifted(self, statement: Statement) -> bool:
        is_exit = not self._common_exits.isdisjoint(statements([statement]))
        return is_exit or kernel_analysis.contains([statement], *SYNC_OPS)

    def _hoist(self, value: Statement, bodies: list[Block], homes: dict[Statement, int]) -> bool:
        """Moves a pure value back to its operands, if then no more needs to be carried."""
        if not isinstance(value, Value) or value.op not in PURE or value.op in ("div", "rem"):
            return False
        home = max(homes.get(x, 0) for x in value.operands)
        body = bodies[home]
        near = [x for x in value.operands if homes.get(x) == home and x not in self.derived]
        if body is bodies[-1] or all(self._uses[x] > 1 for x in near):
            return False
        body.insert(1 + max(map(body.index, near)), value)
        homes[value] = home
        return True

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
            if not self._divergence.parts(loop):
                self._common_exits.update(exit for exit, _ in kernel_analysis.breaks(loop.body))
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
