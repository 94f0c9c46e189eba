"""Inference requests and responses: JSON, followed by the tensors that are sent as binary."""

import json
import math
from typing import Any

import msgspec
import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.serve.backend import Request, Response, ServeError
from tensorkiln.serve.datatypes import datatype_of, decode_raw, encode_raw
from tensorkiln.serve.http.bodies import Reply, decode_json
from tensorkiln.serve.http.values import decode_values, encode_values
from tensorkiln.serve.inference import Delivery, deliveries, flag, make_request
from tensorkiln.serve.model import Model
from tensorkiln.serve.regions import REGION, Regions, whole_number

HEADER_LENGTH = b"inference-header-content-length"
BINARY_SIZE = "binary_data_size"

_Parameters = dict[str, bool | int | float | str] | None


class _Input(msgspec.Struct, gc=False):
    name: str
    shape: list[int]
    datatype: str
    data: Any = None
    parameters: _Parameters = None


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: _Parameters = None


class _Request(msgspec.Struct, gc=False):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters = None


_DECODER = msgspec.json.Decoder(_Request)
_encode = msgspec.json.Encoder().encode
_AS_JSON, _AS_BINARY = Delivery(is_binary=False), Delivery(is_binary=True)


class Decoded(msgspec.Struct):
    request: Request
    deliveries: dict[str, Delivery]
    default: Delivery  # for when no output is named


def decode_request(body: bytes, json_size: int | None, regions: Regions, deepest: int) -> Decoded:
    if json_size is None:
        json_size = len(body)
    elif json_size > len(body):
        raise ServeError(
            f"Inference-Header-Content-Length is {json_size}, but the body has {len(body)} bytes."
        )
    view, position = memoryview(body), json_size
    message = decode_json(view[:json_size], _DECODER)
    inputs = []
    for tensor in message.inputs:
        name, own = tensor.name, tensor.parameters or {}
        if (tensor.data is not None) + (BINARY_SIZE in own) + (REGION in own) != 1:
            raise ServeError(f"'{name}' needs exactly one of data, {BINARY_SIZE} and {REGION}.")
        if tensor.data is not None:
            array = decode_values(name, tensor.datatype, tensor.shape, tensor.data, deepest)
        elif REGION in own:
            array = decode_raw(name, tensor.datatype, tensor.shape, regions.span(name, own).read())
        else:
            size, left = whole_number(name, own, BINARY_SIZE), len(body) - position
            if size > left:
                raise ServeError(
                    f"'{name}' has a {BINARY_SIZE} of {size}, but {left} bytes remain."
                )
            array = decode_raw(name, tensor.datatype, tensor.shape, view[position:][:size])
            position += size
        inputs.append((name, array))
    if position < len(body):
        raise ServeError(f"The body ends in {len(body) - position} bytes that no input claims.")
    parameters = message.parameters or {}
    is_binary = flag(parameters, "binary_data_output") if parameters else False
    wanted = {}
    if message.outputs:
        outputs = [(output.name, output.parameters or {}) for output in message.outputs]
        wanted = deliveries(outputs, regions, is_binary)
    request = make_request(inputs, wanted, parameters, message.id or "")
    return Decoded(request, wanted, _AS_BINARY if is_binary else _AS_JSON)


def decode_bare_request(body: bytes, model: Model) -> Decoded:
    """With no JSON at all, the body is one row of the model's only input."""
    ports = list(model.contract.inputs.values())
    shape = [1] * model.is_batched + list(ports[0].shape[model.is_batched :]) if ports else []
    if len(ports) != 1 or shape.count(-1) > 1:
        raise ServeError("A request without JSON needs a model with one input, of one free size.")
    [port] = ports
    if port.datatype == "BYTES":
        array = np.array([body], object).reshape([1] * len(shape))
    else:
        free = len(body) // (abs(math.prod(shape)) * port.dtype.itemsize or 1)
        array = decode_raw(port.name, port.datatype, [free if n < 0 else n for n in shape], body)
    return Decoded(Request({port.name: array}), {}, _AS_BINARY)


def encode_response(model: Model, decoded: Decoded, response: Response) -> Reply:
    request, wanted, default = decoded.request, decoded.deliveries, decoded.default
    message: dict[str, Any] = {"model_name": model.name, "model_version": str(model.version)}
    if request.id:
        message["id"] = request.id
    if response.parameters:
        message["parameters"] = dict(response.parameters)
    binaries: list[memoryview] = []
    message["outputs"] = outputs = []
    for name, array in (response.outputs or {}).items():
        outputs.append(_output(model, name, array, wanted.get(name, default), binaries))
    text = _encode(message)
    if b"null" in text:  # which is how the fast encoder writes NaN and Infinity
        text = json.dumps(message, separators=(",", ":")).encode()
    if not binaries:
        return Reply([text])
    headers = [(HEADER_LENGTH, b"%d" % len(text))]
    return Reply([text, *binaries], b"application/octet-stream", headers)


def _output(
    model: Model, name: str, array: Array, delivery: Delivery, binaries: list[memoryview]
) -> dict[str, Any]:
    array = delivery.prepare(model, name, array)
    output: dict[str, Any] = {
        "name": name,
        "datatype": datatype_of(name, array),
        "shape": array.shape,
    }
    if delivery.span:
        return output  # to Triton's C++ client, any parameters mean that binary data follows
    if delivery.is_binary:
        binaries.append(encode_raw(array))
        output["parameters"] = {BINARY_SIZE: len(binaries[-1])}
    else:
        output["data"] = encode_values(name, array)
    return output
