"""Makes up the inputs that the user didn't give."""

import re

import numpy as np

import tensorkiln as kiln
from tensorkiln.cli.sizing import cached_length, choose_shapes, is_mask
from tensorkiln.dtypes import Array
from tensorkiln.signature import Port

# Integers usually index a table whose size the model doesn't declare, so smaller ones are tried
# until it takes them.
INTEGER_LIMITS = (100, 10, 2, 1)
WORDS = ("clay", "glaze", "fire", "ash")


def complete_feeds(
    program: kiln.Program, executable: kiln.Executable, given: dict[str, Array]
) -> dict[str, Array]:
    """An array for every input, the same ones each time. They have been seen to run."""
    ports = program._graph.inputs
    missing = [port for port in ports if port.name not in given]
    if not missing:
        executable.run(given)
        return given
    given_shapes = {name: array.shape for name, array in given.items()}
    shapes = choose_shapes(ports, program._graph.requirements, given_shapes)
    past = cached_length(ports, shapes)
    for limit in INTEGER_LIMITS:
        rng = np.random.default_rng(0)
        made = {port.name: _make_up(port, shapes[port.name], past, limit, rng) for port in missing}
        try:
            executable.run(given | made)
        except kiln.InputError as error:
            refusal = error
        else:
            return given | made
    listed = ", ".join(f"'{port.name}' {shapes[port.name]}" for port in missing[:3])
    more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
    raise kiln.InputError(
        f"{refusal}\n  Inputs that --input didn't give were made up: {listed}{more}."
    )


def _make_up(
    port: Port, shape: tuple[int, ...], past: int, limit: int, rng: np.random.Generator
) -> Array:
    try:
        return np.asarray(_values(port, shape, past, limit, rng), port.dtype, order="C")
    except (MemoryError, ValueError):  # NumPy raises the second if the bytes can't be counted
        raise kiln.InputError(f"'{port.name}' is too large to make up: {shape}") from None


def _values(
    port: Port, shape: tuple[int, ...], past: int, limit: int, rng: np.random.Generator
) -> Array:
    name, kind = port.name.lower(), port.dtype.kind
    if kind == "O":
        return rng.choice(WORDS, shape)
    if is_mask(port):
        return np.ones(shape, port.dtype)
    if kind == "b":
        return rng.integers(0, 2, shape)
    if kind not in "iu":
        # A lone number is a scale or a temperature, and may have to be positive.
        return np.ones(shape) if shape in ((), (1,)) else rng.standard_normal(shape, np.float32)
    if re.search("type|segment", name):
        return np.zeros(shape, port.dtype)
    if "position" in name and shape and limit > 1:
        return np.broadcast_to(past + np.arange(shape[-1]), shape)
    return rng.integers(0, limit, shape)
