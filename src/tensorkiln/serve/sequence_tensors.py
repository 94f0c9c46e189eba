"""The inputs that the server gives each request of a sequence: its controls and its state."""

from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.serve import datatypes
from tensorkiln.serve.model_config import ModelConfig, file_inside, port_datatype
from tensorkiln.serve.protocol import ServeError

SequenceId = int | str

_FALSE_TRUE = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_DATATYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


class Controls:
    """The `control_input`s. Each has one element, and as in Triton an axis for the batch."""

    def __init__(self, config: ModelConfig) -> None:
        self._shape = (1, 1) if config.max_batch_size else (1,)
        self._flags: dict[str, tuple[str, Array]] = {}  # by name: its kind, and false and true
        self._id: str | None = None
        self.datatypes: dict[str, str] = {}
        kinds = set()
        for port in config.sequence_batching.control_input:
            if not port.name or len(port.control) != 1:
                raise ModelError("Each control_input needs a name, and one control.")
            [control] = port.control
            kind = control.Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_")
            if kind in kinds:
                raise ModelError(f"sequence_batching has two controls of the kind {kind}.")
            kinds.add(kind)
            add = self._add_id if kind == "CORRID" else self._add_flag
            add(port.name, kind, control)
        self.marks_idle_slots = "READY" in kinds

    def _add_id(self, name: str, kind: str, control: Any) -> None:
        self._id, self.datatypes[name] = name, port_datatype(control)
        if self.datatypes[name] not in _ID_DATATYPES:
            raise ModelError(
                f"The control '{name}' needs a data_type: a string, or an integer of 32 or 64 bits."
            )

    def _add_flag(self, name: str, kind: str, control: Any) -> None:
        given = [field for field in _FALSE_TRUE if getattr(control, field)]
        if len(given) != 1 or len(getattr(control, given[0])) != 2:
            raise ModelError(
                f"The control '{name}' needs two values, in one of {', '.join(_FALSE_TRUE)}."
            )
        datatype = self.datatypes[name] = _FALSE_TRUE[given[0]]
        values = np.array(getattr(control, given[0]), datatypes.DTYPES[datatype])
        self._flags[name] = kind, values.reshape(2, *self._shape)

    def inputs(self, id: SequenceId, is_start: bool, is_end: bool) -> dict[str, Array]:
        holds = {"START": is_start, "END": is_end, "READY": True}
        inputs = {name: values[int(holds[kind])] for name, (kind, values) in self._flags.items()}
        if self._id:
            inputs[self._id] = self._id_tensor(id, self.datatypes[self._id]).reshape(self._shape)
        return inputs

    def _id_tensor(self, id: SequenceId, datatype: str) -> Array:
        if datatype == "BYTES":
            return np.array([str(id).encode()], object)
        if isinstance(id, str):
            raise ServeError(f"The sequence_id must be a number, since '{self._id}' is {datatype}.")
        return np.array([id], np.uint64).astype(datatypes.DTYPES[datatype])  # its low bits

    def idle_inputs(self, like: dict[str, Array]) -> dict[str, Array]:
        """For a slot that has no request: zeros, with every control false."""
        inputs = {name: datatypes.zeros(x.shape, x.dtype) for name, x in like.items()}
        return inputs | {name: values[0] for name, (_, values) in self._flags.items()}


def initial_state(config: ModelConfig, folder: Path) -> dict[str, Array]:
    """By the inputs' names. Without an `initial_state` it is zeros, and a size that varies is 1."""
    batch, found = [1] if config.max_batch_size else [], {}
    for state in config.sequence_batching.state:
        name = state.input_name
        if not (name and state.output_name and state.data_type) or len(state.initial_state) > 1:
            raise ModelError(
                "Each state needs an input_name, an output_name and a data_type, "
                "and has at most one initial_state."
            )
        datatype, dims, file = port_datatype(state), list(map(abs, state.dims)), ""
        for initial in state.initial_state:
            _check_initial(state, initial)
            dims, file = list(initial.dims), initial.data_file
        if file:
            raw = file_inside(folder / "initial_state", file).read_bytes()
            found[name] = datatypes.decode_raw(name, datatype, batch + dims, raw)
        else:
            found[name] = datatypes.zeros(batch + dims, datatypes.DTYPES[datatype])
    return found


def _check_initial(state: Any, initial: Any) -> None:
    agrees = min(initial.dims, default=0) >= 0 and datatypes.fits(initial.dims, state.dims)
    if not agrees or initial.data_type not in (0, state.data_type):
        raise ModelError(
            f"The initial_state of '{state.input_name}' is {port_datatype(initial)} "
            f"{list(initial.dims)}, but must be {port_datatype(state)}, "
            f"with fixed dims that fit {list(state.dims)}."
        )
