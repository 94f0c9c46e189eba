"""Records an ONNX graph, running each node in ONNX Runtime as it is added.

A graph is made for several *bindings* of its symbolic sizes at once. A value holds an array for
each, which gives its shape without any inference, and a bound on how far rounding may move it.

Most data are small whole numbers, whose sums have the same bits in any order. Their bound stays 0,
so one dropped term shows however long the sum is. Only such exact values reach an operator that is
discontinuous. Once a value is rounded, its error is carried through each later node by running that
node again on perturbed operands, so the tolerance follows the conditioning.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
MAX_ELEMENTS = 600_000
MAX_RANK = 6
MAX_RELATIVE_ERROR = 0.02  # of a value's peak. A looser comparison would say little.
SMOOTH_ULPS = 32  # ONNX Runtime's exp, erf and tanh are polynomials, good to a few parts in 10^7

# What ONNX Runtime gives for other operators, when they make something of nothing, is arbitrary.
DEFINED_ON_EMPTY = {"Concat", "ReduceSum", "Shape", "Size", "If", "Loop"}

Size = tuple[int, ...]  # one for each binding


class Unfit(Exception):
    """The node is invalid, too large, or can't be compared soundly."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: tuple[np.ndarray, ...]
    errors: tuple[float, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def shape(self) -> list[Size]:
        return list(zip(*(x.shape for x in self.arrays), strict=True))

    @property
    def elements(self) -> int:
        return max(x.size for x in self.arrays)

    @property
    def is_exact(self) -> bool:
        return not any(self.errors)

    @cached_property
    def peak(self) -> float:
        return max(map(_peak, self.arrays))

    @cached_property
    def is_whole(self) -> bool:
        is_float = self.dtype.kind == "f"
        return self.is_exact and not (is_float and any((x != x.round()).any() for x in self.arrays))


@dataclass(frozen=True)
class Rounding:
    """How a node rounds. By default it only moves or selects elements."""

    terms: int = 1  # in its longest sum
    magnitude: float | None = None  # for sums of products, a bound on every partial sum
    ulps: float = 0  # error that even whole operands suffer
    is_continuous: bool = True


MOVES = Rounding()
JUMPS = Rounding(is_continuous=False)


def sums(terms: int, largest_term: float, ulps: float = 0) -> Rounding:
    return Rounding(terms, terms * largest_term, ulps)


def smooth(terms: int = 1) -> Rounding:
    return Rounding(terms, ulps=SMOOTH_ULPS)


class Recorder:
    def __init__(self, seed: int, bindings: int) -> None:
        self.generator = np.random.default_rng(seed)
        self.bindings = bindings
        self.nodes: list[onnx.NodeProto] = []
        self.values: dict[str, Value] = {}
        self.inputs: list[Value] = []
        self.constants: list[Value] = []

    def value(self, arrays: Sequence[np.ndarray], errors: Sequence[float] = ()) -> Value:
        name = f"v{len(self.values)}"
        self.values[name] = Value(name, tuple(arrays), tuple(errors) or (0.0,) * self.bindings)
        return self.values[name]

    def with_errors(self, x: Value, errors: Sequence[float]) -> Value:
        self.values[x.name] = Value(x.name, x.arrays, tuple(errors))
        return self.values[x.name]

    def input(self, arrays: Sequence[np.ndarray]) -> Value:
        self.inputs.append(self.value(arrays))
        return self.inputs[-1]

    def constant(self, array: Any, dtype: Any = np.int64) -> Value:
        self.constants.append(self.value([np.asarray(array, dtype)] * self.bindings))
        return self.constants[-1]

    def emit(
        self, op: str, rounding: Rounding, *operands: Value | None, **attributes: Any
    ) -> Value:
        return self.emit_many(op, rounding, 1, *operands, **attributes)[0]

    def emit_many(
        self, op: str, rounding: Rounding, count: int, *operands: Value | None, **attributes: Any
    ) -> list[Value]:
        inputs = [x.name if x else "" for x in operands]
        outputs = [f"v{len(self.values) + n}" for n in range(count)]
        node = helper.make_node(op, inputs, outputs, **attributes)
        used = [self.values[name] for name in _free_names([node])]
        if not rounding.is_continuous and not all(x.is_exact for x in used):
            raise Unfit
        session = _session(node, used)
        runs = [self._run(session, op, rounding, used, n) for n in range(self.bindings)]
        results = [self.value(*zip(*pairs, strict=True)) for pairs in zip(*runs, strict=True)]
        if any(len({x.ndim for x in y.arrays}) > 1 for y in results):
            raise Unfit
        self.nodes.append(node)
        return results

    def _run(
        self, session: Any, op: str, rounding: Rounding, operands: list[Value], binding: int
    ) -> list[tuple[np.ndarray, float]]:
        """Each result at one binding, and its error."""
        feeds = {x.name: x.arrays[binding] for x in operands}
        results = _results(session, feeds)
        for y in results:
            is_invented = y.size and op not in DEFINED_ON_EMPTY and not feeds[operands[0].name].size
            if is_invented or y.size > MAX_ELEMENTS or y.ndim > MAX_RANK or not _peak(y) < math.inf:
                raise Unfit

        errors = [0.0] * len(results)
        noise = {x.name: x.errors[binding] for x in operands if x.errors[binding]}
        if rounding.ulps and rounding.magnitude is None:  # as if its operand were rounded too
            x = operands[0]
            backward = np.finfo(x.dtype).eps * _peak(feeds[x.name]) * math.sqrt(rounding.terms)
            noise[x.name] = x.errors[binding] + float(backward)
        if noise and rounding == MOVES:
            errors = [max(noise.values()) * (y.dtype.kind == "f") for y in results]
        elif noise:
            for is_scattered in (False, True, True):
                moved = {n: self._perturbed(feeds[n], e, is_scattered) for n, e in noise.items()}
                shifts = zip(errors, results, _results(session, feeds | moved), strict=True)
                errors = [max(e, _peak(y - z)) for e, y, z in shifts]

        are_whole = all(x.is_whole for x in operands)
        errors = [
            e + _own_error(y, rounding, are_whole) for e, y in zip(errors, results, strict=True)
        ]
        pairs = list(zip(results, errors, strict=True))
        if not all(e <= MAX_RELATIVE_ERROR * max(_peak(y), 0.01) for y, e in pairs if y.size):
            raise Unfit
        return pairs

    def _perturbed(self, x: np.ndarray, error: float, is_scattered: bool) -> np.ndarray:
        signs = self.generator.integers(0, 2, x.shape, np.int8) * 2 - 1 if is_scattered else 1
        return np.asarray(x + signs * x.dtype.type(error), x.dtype)

    def model(self, outputs: Sequence[Value]) -> onnx.ModelProto:
        used = {*_free_names(self.nodes)}
        inputs = [port(x, [_dimension(n) for n in x.shape]) for x in self.inputs if x.name in used]
        stored = [
            numpy_helper.from_array(x.arrays[0], x.name) for x in self.constants if x.name in used
        ]
        return _model(
            helper.make_graph(self.nodes, "random", inputs, [*map(port, outputs)], stored)
        )


def is_fixed(size: Size) -> bool:
    return len(set(size)) == 1


def port(x: Value, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _dimension(size: Size) -> int | str:
    return size[0] if is_fixed(size) else "n_" + "_".join(map(str, size))


def _peak(x: np.ndarray) -> float:
    return max(abs(float(x.min()) if x.size else 0.0), abs(float(x.max()) if x.size else 0.0))


def _own_error(y: np.ndarray, rounding: Rounding, are_whole: bool) -> float:
    magnitude = rounding.magnitude
    if y.dtype.kind != "f":
        if magnitude is not None and magnitude > min(np.iinfo(y.dtype).max, 2**53):
            raise Unfit  # overflow is undefined, and ONNX Runtime adds some integers as float64
        return 0.0
    eps = float(np.finfo(y.dtype).eps)
    if not rounding.ulps and (magnitude is None or (are_whole and magnitude * eps <= 1)):
        return 0.0
    if rounding.ulps and y.dtype == np.float64:
        eps = float(np.finfo(np.float32).eps)  # attributes are float32
    # Like terms round alike, so the error of a long chain grows faster than a random walk's.
    ulps = rounding.ulps + math.sqrt(rounding.terms) + rounding.terms / 16
    if magnitude is None:
        return eps * ulps * max(_peak(y), 1 / rounding.terms)
    return eps * (ulps * _peak(y) + (rounding.ulps + 2) * magnitude)


def _free_names(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """What the nodes and their subgraphs read from outside, in order."""
    read: list[str] = []
    for node in nodes:
        read += node.input
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            own = {x.name for x in body.input}
            read += [name for name in _free_names(body.node) if name not in own]
    made = {"", *(name for node in nodes for name in node.output)}
    return [name for name in dict.fromkeys(read) if name not in made]


def _model(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=10)


def _session(node: onnx.NodeProto, operands: Sequence[Value]) -> Any:
    inputs = [port(x, [f"{x.name}_{axis}" for axis in range(x.rank)]) for x in operands]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    model = _model(helper.make_graph([node], "node", inputs, outputs))
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # its errors have no base class of their own
        raise Unfit from error


def _results(session: Any, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return session.run(None, feeds)
    except Exception as error:
        raise Unfit from error
