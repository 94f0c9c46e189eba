"""A module's state is the tensors that its attributes lead to."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.tensor import Tensor, no_grad

MAX_NAMES_LISTED = 5


class Stateful:
    """Finds tensors in attributes, and in the lists, tuples, dicts and modules that those hold."""

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors themselves, by dotted names such as `blocks.0.weight`."""
        return {name: x for name, x in _walk(self) if isinstance(x, Tensor)}

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Write tensors or arrays into its own, cast to their dtypes, so jitted functions see them.

        Unless `strict`, names may be missing or unknown. A tensor with several names needs only
        one. After an error nothing has changed.
        """
        own = self.state_dict()
        given = {id(own[name]) for name in own if name in state}
        missing = [name for name, x in own.items() if id(x) not in given]
        unknown = [name for name in state if name not in own]
        if strict and (missing or unknown):
            faults = {"lacks": missing, "has no place for": unknown}
            told = (f"{verb} {listed(names)}" for verb, names in faults.items() if names)
            raise InputError(f"loading {' and '.join(told)}. strict=False allows that.")
        values = {name: _as_tensor(state[name]) for name in own if name in state}
        for name, value in values.items():
            if value.shape != own[name].shape:
                raise InputError(f"'{name}' has shape {value.shape}, not {own[name].shape}")
        with no_grad():
            for name, value in values.items():
                own[name].assign(value.detach().cast(own[name].dtype))
            for name in values:
                own[name].realize()

    def to(self, device: str) -> Self:
        """Move its own tensors to a device."""
        for tensor in self.state_dict().values():
            tensor.to_(device)
        return self

    def _members(self) -> Mapping[str, object]:
        return vars(self)


class Module(Stateful):
    """Subclass it, keep layers and tensors in attributes, and write `forward`."""

    training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def named_parameters(self) -> dict[str, Tensor]:
        """The tensors that are marked `requires_grad=True`, each under its first name."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict().items():
            if tensor._place.requires_grad:  # marked itself, and not only computed from one
                first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())

    def parameters(self) -> list[Tensor]:
        return list(self.named_parameters().values())

    def train(self, mode: bool = True) -> Self:
        """Tell dropout and batch norm."""
        for _, module in _walk(self):
            if isinstance(module, Module):
                module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)


def _walk(value: object, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A member that leads back to what holds it is passed over."""
    if id(value) in above:
        return
    yield name, value
    members = value._members() if isinstance(value, Stateful) else value
    members = dict(enumerate(members)) if isinstance(members, list | tuple) else members
    for key, member in members.items() if isinstance(members, Mapping) else ():
        yield from _walk(member, f"{name}.{key}" if name else str(key), (*above, id(value)))


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(np.asarray(value))


def listed(names: list[str]) -> str:
    more = len(names) - MAX_NAMES_LISTED
    return ", ".join(map(repr, names[:MAX_NAMES_LISTED])) + (f" and {more} more" * (more > 0))
