"""Limits on gradients, for between `backward` and an optimizer's step."""

from collections.abc import Iterable

from tensorkiln import dtypes
from tensorkiln.tensor import Tensor, no_grad


def _gradients(parameters: Tensor | Iterable[Tensor], limit: float) -> list[Tensor]:
    if not limit >= 0:
        raise ValueError(f"gradients can't be limited to {limit}")
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    distinct = {id(tensor): tensor.grad for tensor in tensors}
    return [gradient for gradient in distinct.values() if gradient is not None]


def _widened(gradient: Tensor) -> Tensor:
    return gradient.cast(dtypes.widened(gradient.dtype))


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients down until their joint norm is `max_norm` at most. Give what it was."""
    if not (gradients := _gradients(parameters, max_norm)):
        return Tensor(0.0)
    total: Tensor = Tensor.stack([_widened(x).norm(norm_type) for x in gradients]).norm(norm_type)
    scale = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.assign((_widened(gradient) * scale).cast(gradient.dtype))
    return total


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Bring each element of the gradients to within `clip_value` of 0."""
    for gradient in _gradients(parameters, clip_value):
        gradient.assign(gradient.clamp(-clip_value, clip_value))
