"""Helps a model to read its config, and to complete it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.serve.python.channel import BFLOAT16, DTYPES, STRING, type_number

Fields = dict[str, Any]

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    f"TYPE_{dtype.name.replace('float', 'fp').replace('object', 'string').upper()}": dtype.type
    for dtype in DTYPES.values()
}


def triton_string_to_numpy(triton_type_string: str) -> Any:
    if triton_type_string == "TYPE_BF16":
        return triton_to_numpy_type(BFLOAT16)
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    if data_type == BFLOAT16:
        return dtypes.named("bfloat16").type
    return DTYPES[data_type].type if data_type in DTYPES else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    return STRING if dtype.kind == "S" else type_number(dtype)


def get_input_config_by_name(model_config: Fields, name: str) -> Fields | None:
    return _port(model_config, "input", name)


def get_output_config_by_name(model_config: Fields, name: str) -> Fields | None:
    return _port(model_config, "output", name)


def _port(config: Fields, side: str, name: str) -> Fields | None:
    return next((port for port in config.get(side, ()) if port["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Fields) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


class ModelConfig:
    """What `auto_complete_config` fills in. It may add to the config, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Fields = json.loads(model_config)  # models reach for it by this name

    def as_dict(self) -> Fields:
        return self._model_config

    def __str__(self) -> str:
        return json.dumps(self._model_config, default=lambda value: value.tolist())

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._model_config.get("max_batch_size", 0)) > max_batch_size:
            raise ValueError(
                f"The config has max_batch_size {given}, but the model takes {max_batch_size}."
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for other in ("sequence_batching", "ensemble_scheduling"):
            if other in self._model_config:
                raise ValueError(f"The config has {other}, but the model sets dynamic_batching.")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        _check_keys("The transaction policy", transaction_policy_dict, (), ("decoupled",))
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise ValueError(
                    f"The config has {key}: {policy[key]}, but the model sets {value}."
                )

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, ("optional", "allow_ragged_batch", "reshape"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, ("reshape",))

    def _add(self, side: str, port: Mapping[str, Any], extras: tuple[str, ...]) -> None:
        what = f"The {side} '{port['name']}'" if "name" in port else f"An {side}"
        _check_keys(what, port, ("name", "data_type", "dims"), extras)
        port = {**port, "dims": [int(size) for size in port["dims"]]}
        if (known := _port(self._model_config, side, port["name"])) is None:
            self._model_config.setdefault(side, []).append(port)
            return
        for key, value in port.items():
            if known.get(key) and known[key] not in (value, "TYPE_INVALID"):
                raise ValueError(f"{what} has {key} {known[key]} in the config, not {value}.")
        known.update(port)


def _check_keys(
    what: str, fields: Mapping[str, Any], needed: tuple[str, ...], extras: tuple[str, ...]
) -> None:
    if missing := [key for key in needed if key not in fields]:
        raise ValueError(f"{what} needs '{missing[0]}'.")
    if unknown := [key for key in fields if key not in needed + extras]:
        raise ValueError(f"{what} can't have '{unknown[0]}', only {', '.join(needed + extras)}.")
