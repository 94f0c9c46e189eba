"""Gives the symbols their values from the shapes of a run's inputs, and checks them."""

from collections.abc import Iterable, Sequence

from tensorkiln.errors import InputError
from tensorkiln.signature import Port
from tensorkiln.symbolic import Atom, Condition, Symbol, evaluate, format_shape


def bind_sizes(
    ports: Sequence[Port], shapes: Sequence[tuple[int, ...]], requirements: Iterable[Condition]
) -> dict[Atom, int]:
    """The value of each symbol. Raises `InputError` if the shapes don't suit the model."""
    sizes: dict[Atom, int] = {}
    set_by: dict[Atom, str] = {}
    for port, shape in zip(ports, shapes, strict=True):
        if len(shape) != len(port.shape):
            fault = f"which has {len(shape)} dimensions instead of {len(port.shape)}"
            raise _bad_shape(port, shape, fault, sizes)
        for axis, (declared, size) in enumerate(zip(port.shape, shape, strict=True)):
            if not isinstance(declared, Symbol):
                if declared != size:
                    raise _bad_shape(port, shape, f"but axis {axis} must be {declared}", sizes)
            elif sizes.setdefault(declared, size) != size:
                fault = f"but '{set_by[declared]}' set {declared} to {sizes[declared]}"
                raise _bad_shape(port, shape, fault, sizes)
            else:
                set_by.setdefault(declared, port.name)
    for condition in requirements:
        if not condition.holds(sizes):
            raise _unmet(condition, sizes, set_by)
    return sizes


def _bad_shape(port: Port, shape: tuple[int, ...], fault: str, sizes: dict[Atom, int]) -> Exception:
    expected = format_shape(port.shape)
    values = format_shape(sizes.get(n, n) if isinstance(n, Symbol) else n for n in port.shape)
    if values != expected:
        expected += f" = {values}"
    return InputError(f"'{port.name}' has shape {shape}, {fault}.\n  Expected {expected}.")


def _unmet(condition: Condition, sizes: dict[Atom, int], set_by: dict[Atom, str]) -> Exception:
    left, right = evaluate(condition.left, sizes), evaluate(condition.right, sizes)
    symbols = sorted(condition.symbols, key=str)
    given = ", ".join(f"'{set_by[symbol]}' set {symbol} to {sizes[symbol]}" for symbol in symbols)
    return InputError(
        f"The inputs' sizes don't suit {condition.reason}.\n"
        f"  Expected {condition}, but these are {left} and {right}: {given}."
    ).about_index(condition.is_index)


class UnmetSizeError(InputError):
    """A run broke a requirement on sizes that came from data, or one inside a branch or a loop."""


def unmet_at_run_time(reason: str, relation: str, left: int, right: int) -> InputError:
    return UnmetSizeError(f"The inputs don't suit {reason}.\n  Expected {left} {relation} {right}.")
