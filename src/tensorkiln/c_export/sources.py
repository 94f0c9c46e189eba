"""The header and the example. Text from a model enters them only escaped, in a comment."""

from importlib.resources import files
from string import Template

from tensorkiln import dtypes
from tensorkiln.c_export.interface import KIND_BITS, Interface, Kind
from tensorkiln.signature import Port
from tensorkiln.symbolic import format_shape

PLAIN = frozenset(b" ()+,-.:_")


def source(template: str, interface: Interface, name: str) -> str:
    image = interface.image
    text = files("tensorkiln.c_export").joinpath(f"{template}.in").read_text("ascii")
    return Template(text).substitute(
        name=name,
        NAME=name.upper(),
        inputs=len(image.inputs),
        outputs=len(image.outputs),
        max_rank=interface.max_rank,
        kind_mask=(1 << KIND_BITS) - 1,
        kinds="\n".join(f"  {name.upper()}_{kind.name} = {kind.value}," for kind in Kind),
        ports="\n".join(
            f" *   {side} {number}: {_listed(port)}"
            for side, ports in (("input", image.inputs), ("output", image.outputs))
            for number, port in enumerate(ports)
        ),
    )


def _listed(port: Port) -> str:
    return (
        f"{_escaped(port.name)}, {dtypes.name_of(port.dtype)} {_escaped(format_shape(port.shape))}"
    )


def _escaped(text: str) -> str:
    """What could end a comment, or join its lines, is written in octal."""
    data = text.encode(errors="backslashreplace")
    return "".join(chr(x) if x in PLAIN or bytes([x]).isalnum() else f"\\{x:03o}" for x in data)
