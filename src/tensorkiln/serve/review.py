"""Finds what is wrong in a config, and what in it can't be honoured."""

import logging
from collections.abc import Iterable

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.serve.config import ModelConfig, Port

log = logging.getLogger(__name__)

# Ignoring one of these would change a model's results.
_REFUSED = (
    "sequence_batching",
    "batch_input",
    "batch_output",
    "model_operations.op_library_filename",
    "model_repository_agents.agents",
    "input.is_shape_tensor",
    "output.is_shape_tensor",
    "input.is_non_linear_format_io",
    "output.is_non_linear_format_io",
    "ensemble_scheduling.step.model_namespace",
)
# These only bear on speed or on monitoring.
_IGNORED = (
    "optimization",
    "model_warmup",
    "response_cache.enable",
    "model_metrics",
    "metric_tags",
    "cc_model_filenames",
    "instance_group.rate_limiter",
    "dynamic_batching.preferred_batch_size",
    "dynamic_batching.priority_levels",
    "dynamic_batching.priority_queue_policy",
    "ensemble_scheduling.max_inflight_requests",
)


def review_settings(config: ModelConfig) -> None:
    """For a config as it was written, before anything is loaded."""
    _refuse_unimplemented(config)
    if ignored := _present(config, _IGNORED):
        log.warning("'%s' has settings that are ignored: %s", config.name, ", ".join(ignored))


def review_completed(config: ModelConfig) -> None:
    """For a config that its model has completed."""
    _refuse_unimplemented(config)
    for kind, ports in (("input", config.input), ("output", config.output)):
        names = [port.name for port in ports]
        for port in ports:
            if not port.name or names.count(port.name) > 1:
                raise ModelError(f"Each {kind} needs a name of its own, unlike '{port.name}'.")
            _review_port(f"The {kind} '{port.name}'", port)


def _refuse_unimplemented(config: ModelConfig) -> None:
    refused = _present(config, _REFUSED)
    if config.backend != "python":  # which is given each request by itself in any case
        refused += _present(config, ["input.allow_ragged_batch"])
    if refused:
        raise UnsupportedError(f"The config uses what isn't implemented: {', '.join(refused)}.")
    if config.max_batch_size < 0:
        raise ModelError(f"max_batch_size is {config.max_batch_size}, but can't be negative.")
    if any(group.count < 0 for group in config.instance_group):
        raise ModelError("The count of an instance_group can't be negative.")


def _review_port(subject: str, port: Port) -> None:
    if not port.data_type:
        raise ModelError(f"{subject} needs a data_type.")
    dims, reshaped = list(port.dims), list(port.reshape.shape)
    if any(size < -1 for size in dims + reshaped):
        raise ModelError(f"{subject} has a size below -1, which stands for any size.")
    if port.HasField("reshape") and _runs(dims) != _runs(reshaped):
        raise ModelError(f"{subject} has dims {dims}, which can't reshape to {reshaped}.")


def _runs(dims: Iterable[int]) -> list[int]:
    """The products of the sizes between those that vary: [2, 3, -1, 4] gives [6, 4]."""
    products = [1]
    for size in dims:
        if size == -1:
            products.append(1)
        else:
            products[-1] *= size
    return products


def _present(config: ModelConfig, settings: Iterable[str]) -> list[str]:
    return [setting for setting in settings if _is_set(config, *setting.split("."))]


def _is_set(message: ModelConfig, name: str, *rest: str) -> bool:
    for field, value in message.ListFields():
        if field.name == name:
            items = [value] if hasattr(value, "ListFields") else value
            return not rest or any(_is_set(item, *rest) for item in items)
    return False
