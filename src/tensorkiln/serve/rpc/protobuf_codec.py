"""Inference requests and responses as protobuf messages."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.serve.datatypes import (
    DTYPES,
    datatype_of,
    decode_raw,
    element_count,
    encode_raw,
    shaped,
)
from tensorkiln.serve.inference import Delivery, deliveries, make_request
from tensorkiln.serve.protocol import Parameters, Request, Response, ServeError
from tensorkiln.serve.served_model import Model
from tensorkiln.serve.shared_memory import REGION, Regions

Message = Any  # the generated classes have no types

# FP16 and BF16 can only be sent raw.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_RAW = Delivery(is_binary=True)


def read_parameters(parameters: Message) -> dict[str, Any]:
    chosen = ((key, x, x.WhichOneof("parameter_choice")) for key, x in parameters.items())
    return {key: getattr(x, field) for key, x, field in chosen if field}


def write_parameters(parameters: Message, values: Parameters) -> None:
    for key, value in values.items():
        field = "uint64_param" if type(value) is int and value >= 2**63 else _FIELDS[type(value)]
        setattr(parameters[key], field, value)


def decode_request(message: Message, regions: Regions) -> tuple[Request, dict[str, Delivery]]:
    outputs = [(output.name, read_parameters(output.parameters)) for output in message.outputs]
    wanted = deliveries(outputs, regions, is_binary=True)
    inputs = list(_inputs(message, regions))
    return make_request(inputs, wanted, read_parameters(message.parameters), message.id), wanted


def _inputs(message: Message, regions: Regions) -> Iterator[tuple[str, Array]]:
    """An input in shared memory has no entry among the raw contents."""
    raws = message.raw_input_contents
    inline = sum(REGION not in tensor.parameters for tensor in message.inputs)
    if raws and len(raws) != inline:
        raise ServeError(f"raw_input_contents has {len(raws)} entries, but {inline} are needed.")
    position = 0
    for tensor in message.inputs:
        name, datatype, shape = tensor.name, tensor.datatype, list(tensor.shape)
        is_shared = REGION in tensor.parameters
        if (is_shared or raws) and tensor.contents.ListFields():
            other = REGION if is_shared else "raw_input_contents"
            raise ServeError(f"'{name}' has contents, which can't be mixed with {other}.")
        if is_shared:
            span = regions.span(name, read_parameters(tensor.parameters))
            yield name, decode_raw(name, datatype, shape, span.read())
        elif raws:
            yield name, decode_raw(name, datatype, shape, raws[position])
            position += 1
        else:
            yield name, _from_contents(name, datatype, shape, tensor.contents)


def _from_contents(name: str, datatype: str, shape: list[int], contents: Message) -> Array:
    count = element_count(name, datatype, shape)
    given = {field.name: values for field, values in contents.ListFields()}
    field = _CONTENTS.get(datatype, "raw_input_contents")
    if given.keys() - {field} or (count and not given):
        raise ServeError(f"'{name}' is {datatype}, so its data belongs in {field}.")
    try:
        return shaped(name, np.array(list(given.get(field, ())), DTYPES[datatype]), shape)
    except OverflowError as error:
        raise ServeError(f"'{name}' has a value that {datatype} can't hold: {error}.") from None


def encode_response(
    message: Message, model: Model, wanted: dict[str, Delivery], response: Response
) -> None:
    """Fill in `message`. An output in shared memory keeps an empty entry among the raw contents."""
    message.model_name, message.model_version = model.name, str(model.version)
    write_parameters(message.parameters, response.parameters or {})
    for name, array in (response.outputs or {}).items():
        delivery = wanted.get(name, _RAW)
        array = delivery.prepare(model, name, array)
        message.outputs.add(name=name, datatype=datatype_of(name, array), shape=array.shape)
        message.raw_output_contents.append(b"" if delivery.span else bytes(encode_raw(array)))
