"""`torch.compile(module, backend="tensorkiln")`, which PyTorch finds by its entry point.

Dynamo hands over a graph whose operands include the module's weights, and reuses it for every
module of that class. Packing and folding need constants, so weights are *frozen* into an
executable. Each call checks that they are the same tensors and have not been written since.
"""

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from tensorkiln.abi import MAX_POOL_THREADS
from tensorkiln.api.compilation import compile_on
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.pytorch import export
from tensorkiln.runtime.dlpack import to_capsule

# Loading a checkpoint changes a weight once. One that changes again becomes an input, which is
# slower to run but needs no compile for each value.
MAX_REFREEZES = 1
MIN_SYMBOLIC_SIZE = 2  # the exporter takes 0 and 1 for constants

Operands = Sequence[Any]


def backend(graph: Any, example_inputs: Operands, **settings: Any) -> "CompiledGraph":
    """`mode` and `options` are among the settings. They tune Inductor, and change nothing here."""
    return CompiledGraph(graph, example_inputs)


@dataclass
class _Weights:
    """What has been compiled for one module's weights."""

    references: list[weakref.ref[Any]]
    stamps: dict[int, object]  # of the operands that are frozen, by position
    changes: Counter[int] = field(default_factory=Counter)
    variants: list["_Variant"] = field(default_factory=list)


class CompiledGraph:
    """Compiles at its first call, which has real tensors and is outside Dynamo's tracing."""

    def __init__(self, graph: Any, examples: Operands) -> None:
        self.graph, self._attributes = _with_lifted_attributes(graph)
        nodes = self.graph.graph.find_nodes(op="placeholder")
        self.traced = [node.meta.get("example_value") for node in nodes]
        given = list(enumerate(zip(nodes, examples, strict=False)))
        self._floats = [n for n, operand in given if _is_python_float(*operand)]
        self._freezable = [n for n, operand in given if _is_weight(*operand)]
        self._freezable += range(len(examples), len(nodes))
        (results,) = graph.graph.output_node().args
        self._differentiable = [
            getattr(getattr(x, "meta", {}).get("example_value"), "requires_grad", False)
            for x in results
        ]
        self._by_identity: dict[tuple[int, ...], _Weights] = {}
        self._lock = threading.Lock()

    def __call__(self, *operands: Any) -> list[Any]:
        operands += self._attributes
        with self._lock:
            variant = self._variant_for(operands)
        results = variant.run(operands)
        if any(self._differentiable):
            source = torch.empty(0, requires_grad=True)
            results = [
                _NoGradient.apply(source, [x]) if is_differentiable else x
                for x, is_differentiable in zip(results, self._differentiable, strict=True)
            ]
        return results

    def _variant_for(self, operands: Operands) -> "_Variant":
        key = tuple([id(operands[n]) for n in self._freezable])
        if (weights := self._by_identity.get(key)) is None:
            weights = self._by_identity[key] = self._freeze(key, operands)
        if changed := [n for n, stamp in weights.stamps.items() if _stamp(operands[n]) != stamp]:
            weights.variants.clear()
            weights.changes.update(changed)
            kept = (n for n in weights.stamps if weights.changes[n] <= MAX_REFREEZES)
            weights.stamps = {n: _stamp(operands[n]) for n in kept}
        for variant in weights.variants:
            if variant.accepts(operands):
                return variant
        frozen = {
            n: np.float64(operands[n].item()) if n in self._floats else operands[n].detach()
            for n in weights.stamps
        }
        weights.variants.append(variant := _Variant(_Function(self, frozen, operands), operands))
        weights.changes.update(variant.written)  # state, which the next call will make an input
        return variant

    def _freeze(self, key: tuple[int, ...], operands: Operands) -> _Weights:
        """The entry goes with its tensors, which frees the executable and lets ids be reused."""
        references = [
            weakref.ref(operands[n], lambda _: self._by_identity.pop(key, None))
            for n in self._freezable
        ]
        # A tensor that was made in inference mode doesn't count its writes.
        counted = [n for n in self._freezable if not operands[n].is_inference()]
        return _Weights(references, {n: _stamp(operands[n]) for n in (*counted, *self._floats)})


def _with_lifted_attributes(module: Any) -> tuple[Any, tuple[Any, ...]]:
    """The graph with a last few operands in place of the tensors that it holds, and those tensors.

    It holds its weights if Inductor's `freezing` is on.
    """
    attributes = {x: attrgetter(x.target)(module) for x in module.graph.find_nodes(op="get_attr")}
    tensors = {node: value for node, value in attributes.items() if torch.is_tensor(value)}
    if not tensors:
        return module, ()
    graph = torch.fx.Graph()  # Dynamo goes on using its own
    copies = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
    for number, (node, tensor) in enumerate(tensors.items()):
        copies[node] = graph.placeholder(f"attribute{number}")
        copies[node].meta["example_value"] = tensor
    graph.output(graph.graph_copy(module.graph, copies))
    return torch.fx.GraphModule(module, graph), tuple(tensors.values())


def _is_weight(node: Any, example: Any) -> bool:
    """A buffer is only known by the name that Dynamo gives it. A wrong guess just costs speed."""
    is_buffer = isinstance(example, torch.Tensor) and "_buffers_" in node.name
    return is_buffer or isinstance(example, torch.nn.Parameter)


def _is_python_float(node: Any, example: Any) -> bool:
    """Dynamo wraps one, such as a norm's epsilon, in a tensor. Many operators need the number."""
    is_wrapper = isinstance(example, torch.Tensor) and example.dtype == torch.float64
    is_unwrapped = all(user.target == "item" for user in node.users)
    return is_wrapper and not example.ndim and is_unwrapped and not _is_weight(node, example)


def _stamp(tensor: Any) -> object:
    return (tensor.data_ptr(), _write_count(tensor)) if tensor.ndim else repr(tensor.item())


def _write_count(tensor: Any) -> int:
    """PyTorch's version counter. `autograd.graph.increment_version` is public, but no getter is.

    Comparing values instead would read every weight at every call, and can't be done in a trace.
    """
    count: int = tensor._version
    return count


class _Function(torch.nn.Module):  # type: ignore[misc]
    """The graph as the exporter needs it: from tensors to tensors, with its weights inside.

    An integer operand is read from the shape of a tensor. If none has it, an empty one is added.
    The graph's results are followed by the new value of each operand that it writes into.
    """

    def __init__(self, source: CompiledGraph, frozen: dict[int, Any], operands: Operands) -> None:
        super().__init__()
        self.training = False  # the graph has its mode traced into it already
        self.graph, self.count = source.graph, len(operands)
        self.weights = [n for n, x in frozen.items() if isinstance(x, torch.Tensor)]
        for n in self.weights:
            self.register_buffer(f"weight{n}", frozen[n])
        self.numbers = {n: x for n, x in frozen.items() if n not in self.weights}
        self.passed = [n for n, x in enumerate(operands) if torch.is_tensor(x) and n not in frozen]
        self.free_axes = {
            n: [axis for axis, size in enumerate(source.traced[n].shape) if type(size) is not int]
            for n in self.passed
        }
        places = {
            str(source.traced[n].shape[axis]): (n, axis)
            for n, axes in self.free_axes.items()
            for axis in axes
        }
        self.sizes: dict[int, tuple[int, int]] = {}
        self.fixed: dict[int, Any] = {}
        for n, x in enumerate(operands):
            if torch.is_tensor(x):
                continue
            if place := places.get(str(source.traced[n])):
                self.sizes[n] = place
            elif type(x) is int and x >= MIN_SYMBOLIC_SIZE:
                self.passed.append(n)
                self.sizes[n], self.free_axes[n] = (n, 1), [1]
            else:
                self.fixed[n] = x

    def forward(self, tensors: list[Any]) -> list[Any]:
        given = dict(zip(self.passed, tensors, strict=True))
        given |= {n: self.get_buffer(f"weight{n}") for n in self.weights}
        versions = {n: _write_count(x) for n, x in given.items()}
        sizes = {n: given[holder].shape[axis] for n, (holder, axis) in self.sizes.items()}
        operands = given | self.numbers | self.fixed | sizes
        results = self.graph(*(operands[n] for n in range(self.count)))
        _notes.types = list(map(type, results))
        _notes.written = [n for n, x in given.items() if _write_count(x) != versions[n]]
        outputs = [_as_result(x) for x in (*results, *(given[n] for n in _notes.written))]
        _notes.is_complex = [x.is_complex() for x in outputs]
        outputs = [_as_real(x).clone() for x in outputs]  # or an input that is one gets renamed
        return outputs or [torch.zeros(())]  # a model needs one, and a graph break may leave none


_notes = threading.local()  # the exporter undoes whatever `forward` does to its own module

_NUMBER_DTYPES = {
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
}


def _as_result(value: Any) -> Any:
    if torch.is_tensor(value):
        return value
    if type(value) not in _NUMBER_DTYPES:
        raise UnsupportedError(f"a graph's result can't be a {type(value).__name__}")
    return torch.scalar_tensor(value, dtype=_NUMBER_DTYPES[type(value)])


def _as_input(operand: Any) -> Any:
    return operand.detach() if torch.is_tensor(operand) else torch.empty(0, operand)


def _as_real(tensor: Any) -> Any:
    """An exported model has a complex number's two parts on a last axis."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _overlap(a: Any, b: Any) -> bool:
    """Whether each tensor starts before the other ends. Interleaved ones count too."""

    def end(x: Any) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return int(x.data_ptr() + (last + 1) * x.element_size()) if x.numel() else 0

    return bool(a.data_ptr() < end(b) and b.data_ptr() < end(a))


class _Variant:
    """One executable. Most graphs need no other, since the sizes that Dynamo frees stay free."""

    def __init__(self, function: _Function, operands: Operands) -> None:
        self._fixed, self._names = function.fixed, {n: f"operand{n}" for n in function.passed}
        self._integers = [n for n in function.passed if n in function.sizes]
        free = [dict.fromkeys(function.free_axes[n], torch.export.Dim.AUTO) for n in self._names]
        with torch.inference_mode(False), torch.no_grad():
            exported = export(
                function,
                ([_as_input(operands[n]).clone() for n in self._names],),
                dynamic_shapes=(free,) if any(free) else None,
                input_names=list(self._names.values()),
            )
        self._is_number = [kind in _NUMBER_DTYPES for kind in _notes.types]
        self.written, self._is_complex = _notes.written, _notes.is_complex
        signature = exported.exported_program.graph_signature
        if len(signature.buffers_to_mutate | signature.user_inputs_to_mutate) > len(self.written):
            raise UnsupportedError(
                "The model updates its statistics, as in training, and the tensorkiln back end is "
                "for inference.\n  Call model.eval() first."
            )
        self._executable = compile_on(
            _gpu_of(operands),
            exported.model_proto,
            threads=min(torch.get_num_threads(), MAX_POOL_THREADS),
        )
        shapes = {spec.name: spec.shape for spec in self._executable.inputs}
        self._pinned = [  # the exporter may fix a size that Dynamo left free
            (n, axis, size)
            for n, name in self._names.items()
            for axis in function.free_axes[n]
            if isinstance(size := shapes[name][axis], int)
        ]

    def accepts(self, operands: Operands) -> bool:
        return (
            all(operands[n] == value for n, value in self._fixed.items())
            and all(operands[n] >= MIN_SYMBOLIC_SIZE for n in self._integers)
            and all(_as_input(operands[n]).shape[axis] == size for n, axis, size in self._pinned)
        )

    def run(self, operands: Operands) -> list[Any]:
        if self.written:
            self._refuse_aliases(operands)
        feeds = {
            name: _as_real(_as_input(operands[n]).resolve_conj()) for n, name in self._names.items()
        }
        tensors = [
            torch.from_dlpack(to_capsule(x) if isinstance(x, np.ndarray) else x)
            for x in self._executable.run(feeds)
        ]
        pairs = zip(tensors, self._is_complex, strict=False)
        tensors = [torch.view_as_complex(x) if is_complex else x for x, is_complex in pairs]
        for n, value in zip(self.written, tensors[len(self._is_number) :], strict=False):
            operands[n].detach().copy_(value)
        return [x.item() if y else x for x, y in zip(tensors, self._is_number, strict=False)]

    def _refuse_aliases(self, operands: Operands) -> None:
        """Writes are copied back after the run, too late for another view of that memory."""
        by_storage = defaultdict(list)
        for n, x in enumerate(operands):
            if torch.is_tensor(x):
                by_storage[x.untyped_storage().data_ptr()].append(n)
        for n in self.written:
            views = by_storage[operands[n].untyped_storage().data_ptr()]
            if any(m != n and _overlap(operands[n], operands[m]) for m in views):
                raise UnsupportedError(
                    "The graph writes into a tensor that shares memory with another of its inputs."
                    "\n  Pass a clone of one, or take the view inside the compiled function."
                )


def _gpu_of(operands: Operands) -> str | None:
    devices = {x.device for x in operands if torch.is_tensor(x) and x.device.type != "cpu"}
    if not devices:
        return None
    if len(devices) > 1 or (device := next(iter(devices))).type != "cuda":
        names = ", ".join(sorted(map(str, devices)))
        raise UnsupportedError(f"The tensorkiln back end runs on the CPU or one GPU, not {names}.")
    return f"{'amdgpu' if torch.version.hip else 'cuda'}:{device.index}"


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Many programs infer without `no_grad`, so it is the backward pass that is refused."""

    @staticmethod
    def forward(context: Any, source: Any, boxed: list[Any]) -> Any:
        return boxed[0]  # unboxed, autograd would make it a view that can't be written

    @staticmethod
    def backward(context: Any, gradient: Any) -> None:
        raise UnsupportedError(
            "The tensorkiln back end is for inference, and computes no gradients.\n"
            "  To train, call the module that was given to torch.compile."
        )
