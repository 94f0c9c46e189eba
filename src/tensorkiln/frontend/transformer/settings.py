"""What the readers of configs share: types for their fields, and their errors."""

from collections.abc import Container, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec

from tensorkiln.errors import ModelError, UnsupportedError

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"]
ACTIVATIONS: tuple[str, ...] = get_args(Activation)


def parsed(settings: object, kind: type[T], file: str = "config.json") -> T:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"{file} is not valid: {error}") from None


def unsupported(name: str, value: object, file: str = "config.json") -> UnsupportedError:
    return UnsupportedError(f"{file} sets {name} to {value!r}, which isn't supported")


def refuse_others(settings: Mapping[str, Any], **supported: Container[Any]) -> None:
    """Each of these settings changes results, so it must be unset or have a supported value."""
    for name, values in supported.items():
        if (value := settings.get(name)) is not None and value not in values:
            raise unsupported(name, value)


def family_of(settings: Mapping[str, Any], families: Mapping[str, T], role: str) -> T:
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in families:
        raise UnsupportedError(
            f"the architecture {name!r} ({settings.get('architectures')}) isn't supported as "
            f"{role}.\n  These are: {', '.join(families)}. Another may work as an ONNX export."
        )
    return families[name]
