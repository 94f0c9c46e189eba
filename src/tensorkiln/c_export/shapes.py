"""The code that binds the symbols to the inputs' shapes, and checks them."""

from functools import reduce

from tensorkiln import dtypes
from tensorkiln.c_export.interface import Interface, Kind, Tensor
from tensorkiln.loops import Builder, Value
from tensorkiln.signature import Port
from tensorkiln.symbolic import (
    Atom,
    Call,
    Derived,
    Dim,
    Symbol,
    bounds,
    format_shape,
    product,
    symbols_of,
)

MAX_MAGNITUDE = 2.0**62


class Shapes:
    """Each check returns from the function that is being written, with a status."""

    def __init__(self, b: Builder, interface: Interface) -> None:
        self.b, self.interface, self.image = b, interface, interface.image
        self._magnitudes: dict[Atom, Value] = {}
        self._operands: list[Value] = []  # their magnitudes, since a result may be smaller

    def fail_if(self, condition: Value, kind: Kind, text: str) -> None:
        with self.b.when(condition):
            self.b.return_(self.interface.status(kind, text))

    def tensor(self, array: Value, number: Dim) -> Value:
        return self.b.offset(array, number * (Tensor.SHAPE + self.interface.max_rank))

    def bind(self, inputs: Value, threads: Value) -> None:
        """No cache is updated in place, so the aliases' symbols are 0."""
        b, image, (first, *others) = self.b, self.image, self.interface.symbols
        sizes = {first: threads}
        for number, port in enumerate(image.inputs):
            tensor, text = self.tensor(inputs, number), self._expected(port)
            self.fail_if(b.load(tensor, Tensor.RANK).differs(len(port.shape)), Kind.BAD_SHAPE, text)
            for axis, declared in enumerate(port.shape):
                size = b.load(tensor, Tensor.SHAPE + axis)
                if isinstance(declared, Symbol):
                    is_bad = size.differs(sizes.setdefault(declared, size)) | (
                        size < declared.bounds[0]
                    )
                else:
                    is_bad = size.differs(declared)
                self.fail_if(is_bad, Kind.BAD_SHAPE, text)
        for symbol in (first, *others):
            b.bind(symbol, sizes.get(symbol, b.index(0)))

        early = (port for n, port in enumerate(image.outputs) if not self.interface.is_late(n))
        formulas = [image.workspace_bytes, *map(bytes_of, (*image.inputs, *early))]
        formulas += (side for each in image.requirements for side in (each.left, each.right))
        magnitudes = [*map(self._magnitude, formulas)]
        largest = reduce(lambda x, y: b.apply("max", x, y), magnitudes + self._operands)
        self.fail_if(largest > MAX_MAGNITUDE, Kind.OUT_OF_MEMORY, "the inputs' sizes are too large")
        for each in image.requirements:
            kind = Kind.BAD_INDEX if each.is_index else Kind.BAD_SHAPE
            text = f"the inputs' sizes don't suit {each.reason}: expected {each}"
            self.fail_if(~b.holds(each), kind, text)

    def _expected(self, port: Port) -> str:
        return f"the input '{port.name}' must have the shape {format_shape(port.shape)}"

    def _magnitude(self, size: Dim) -> Value:
        """A bound on a formula and on its partial sums, in floats, which can't wrap around."""
        b = self.b
        if isinstance(size, int):
            return b.constant(abs(size), dtypes.float64)
        total = b.constant(0, dtypes.float64)
        for monomial, factor in size.sorted_terms():
            term = b.constant(abs(factor), dtypes.float64)
            for atom in monomial:
                term *= self._magnitude_of(atom)
            total += term
        return total

    def _magnitude_of(self, atom: Atom) -> Value:
        if atom not in self._magnitudes:
            b = self.b
            if isinstance(atom, Call):
                left, right = self._magnitude(atom.left), self._magnitude(atom.right)
                self._operands += left, right
                is_least = atom.function == "min" and atom.bounds[0] >= 0
                bound = b.apply("min" if is_least else "max", left, right)
                if atom.function == "%":
                    bound = right
                elif atom.function == "//":
                    bound = left / max(bounds(atom.right)[0], 1) + 1
            elif isinstance(atom, Derived):
                bound = self._magnitude(atom.formula)
            else:
                bound = b.convert(b.index(atom), dtypes.float64)
            self._magnitudes[atom] = b.apply("max", bound, 1)
        return self._magnitudes[atom]

    def describe_outputs(self, outputs: Value) -> None:
        """A size that comes from data is -1."""
        b, known = self.b, {*self.interface.symbols}
        for number, port in enumerate(self.image.outputs):
            tensor = self.tensor(outputs, number)
            b.store(tensor, Tensor.RANK, len(port.shape))
            for axis, size in enumerate(port.shape):
                is_known = symbols_of(size) <= known
                b.store(tensor, Tensor.SHAPE + axis, size if is_known else -1)


def bytes_of(port: Port) -> Dim:
    return product(port.shape) * port.dtype.itemsize
