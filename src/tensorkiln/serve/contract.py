"""Holds requests to what a model's config declares."""

from collections.abc import Collection

from tensorkiln.dtypes import Array
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.serve.backend import Request, ServeError, Status
from tensorkiln.serve.config import ModelConfig, Port, full_shape, port_datatype
from tensorkiln.serve.datatypes import DATATYPES, DTYPES

Shape = tuple[int, ...]


def fits(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        wanted in (size, -1) for size, wanted in zip(shape, declared, strict=True)
    )


class Declared:
    """An input or an output. Clients see `shape`, and the model sees `inner`."""

    def __init__(self, config: ModelConfig, port: Port) -> None:
        self.name: str = port.name
        self.datatype = port_datatype(port)
        self.dtype = DTYPES[self.datatype]
        self.shape = full_shape(config, port.dims)
        self.inner = full_shape(
            config, port.reshape.shape if port.HasField("reshape") else port.dims
        )
        self.last_accepted: Shape | None = None

    def check(self, array: Array) -> None:
        if array.dtype != self.dtype:
            given = DATATYPES.get(array.dtype, array.dtype)
            raise ServeError(f"'{self.name}' is {given}, but the model takes {self.datatype}.")
        # A scalar is declared as [1], and clients that aren't Triton's send it as it is.
        if not fits(array.shape, self.shape) and not array.shape == self.inner == ():
            raise ServeError(
                f"'{self.name}' has shape {list(array.shape)}, "
                f"but the model takes {list(self.shape)}."
            )
        self.last_accepted = array.shape


class Contract:
    """Reading a protobuf is slow, so this holds all that a request needs of one."""

    def __init__(self, config: ModelConfig) -> None:
        self.inputs = {port.name: Declared(config, port) for port in config.input}
        self.outputs = {port.name: Declared(config, port) for port in config.output}
        self._required = {port.name for port in config.input if not port.optional}
        self._max_rows = config.max_batch_size
        self._reshaped_inputs = [x for x in self.inputs.values() if x.inner != x.shape]
        self._reshaped_outputs = [x for x in self.outputs.values() if x.inner != x.shape]
        self._all_outputs = tuple(self.outputs)

    def admit(self, request: Request) -> None:
        """Check a request, and complete it for the backend."""
        inputs = request.inputs
        for name, array in inputs.items():
            if (port := self.inputs.get(name)) is None:
                raise _unknown("input", name, self.inputs)
            if array.shape != port.last_accepted or array.dtype is not port.dtype:
                port.check(array)
        if len(inputs) < len(self.inputs) and (missing := self._required - inputs.keys()):
            raise ServeError(" ".join(f"The input '{x}' is missing." for x in sorted(missing)))
        for name in request.outputs:
            if name not in self.outputs:
                raise _unknown("output", name, self.outputs)
        request.outputs = request.outputs or self._all_outputs
        if self._max_rows and inputs:
            request.rows = self._rows(inputs)
        for port in self._reshaped_inputs:
            if port.name in inputs and inputs[port.name].ndim == len(port.shape):
                inputs[port.name] = _reshaped(inputs[port.name], port.shape, port.inner)

    def _rows(self, inputs: dict[str, Array]) -> int:
        rows, *others = set(map(len, inputs.values()))
        if others:
            sizes = ", ".join(f"'{name}' has {len(array)}" for name, array in inputs.items())
            raise ServeError(f"The inputs must have one batch size, but {sizes}.")
        if rows > self._max_rows:
            raise ServeError(f"The batch size is {rows}, but max_batch_size is {self._max_rows}.")
        return rows

    def deliver(self, request: Request, outputs: dict[str, Array]) -> dict[str, Array]:
        """The outputs that were asked for, as the client is to see them."""
        if self._reshaped_outputs or tuple(outputs) != request.outputs:
            outputs = {name: outputs[name] for name in request.outputs if name in outputs}
        for port in self._reshaped_outputs:
            if (array := outputs.get(port.name)) is None:
                continue
            if fits(array.shape, port.inner):
                outputs[port.name] = _reshaped(array, port.inner, port.shape)
            elif not fits(array.shape, port.shape):
                raise ServeError(
                    f"The model gave '{port.name}' the shape {list(array.shape)}, "
                    f"but its config reshapes it from {list(port.inner)}.",
                    Status.INTERNAL,
                )
        return outputs


def _reshaped(array: Array, old: Shape, new: Shape) -> Array:
    """The sizes that vary keep their order."""
    varying = (size for size, declared in zip(array.shape, old, strict=True) if declared == -1)
    return array.reshape([next(varying) if size == -1 else size for size in new])


def _unknown(kind: str, name: str, names: Collection[str]) -> ServeError:
    known = ", ".join(names) or "none"
    return ServeError(f"{unknown_name(kind, name[:256], list(names))} The model has: {known}.")
