"""Inference requests and responses: JSON, followed by the tensors that are sent as binary."""

import json
import math
import operator
import struct
from collections.abc import AsyncGenerator, Sequence
from itertools import accumulate, chain
from typing import Any, TypeVar

import msgspec
import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.serve import datatypes
from tensorkiln.serve.inference import OutputOptions, deliveries, flag, make_request
from tensorkiln.serve.protocol import Request, Response, ServeError
from tensorkiln.serve.served_model import Model
from tensorkiln.serve.shared_memory import REGION, Regions, whole_number

HEADER_LENGTH = b"inference-header-content-length"
BINARY_SIZE = "binary_data_size"

T = TypeVar("T")
_Parameters = dict[str, bool | int | float | str] | None

_NUMBERS = frozenset({int, float})
_TYPES = dict.fromkeys(datatypes.DTYPES, _NUMBERS) | {
    "BOOL": frozenset({bool, int}),
    "BYTES": frozenset({str}),
}
_WORDS = {
    bool: "true or false",
    str: "a string",
    list: "an array",
    dict: "an object",
    type(None): "null",
}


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
_AS_JSON, _AS_BINARY = OutputOptions(is_binary=False), OutputOptions(is_binary=True)


class Decoded(msgspec.Struct):
    request: Request
    deliveries: dict[str, OutputOptions]
    default: OutputOptions  # for when no output is named


class Reply(msgspec.Struct):
    parts: Sequence[bytes | memoryview] = ()
    content_type: bytes = b"application/json"
    headers: Sequence[tuple[bytes, bytes]] = ()
    status: int = 200
    stream: AsyncGenerator[bytes, None] | None = None  # in place of `parts`, sent as it is made
    # Triton's asyncio client accepts gzip for every call, but only undoes it for an inference.
    may_compress: bool = False


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply([json.dumps(value, separators=(",", ":")).encode()], status=status)


def decode_json(text: bytes | memoryview, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's slower parser also takes NaN, Infinity and byte-order marks.
            value = json.loads(bytes(text))
            msgspec.json.encode(value)  # but lets half a surrogate pair through
            converted: T = msgspec.convert(value, decoder.type)
            return converted
    except msgspec.ValidationError as error:
        raise ServeError(f"The request's JSON is wrong: {error}.") from None
    except ValueError as error:
        raise ServeError(f"The request is malformed JSON: {error}.") from None
    except RecursionError:
        raise ServeError("The request's JSON is nested too deeply.") from None


def decode_request(
    body: bytes, json_size: int | None, regions: Regions, max_nesting: int
) -> Decoded:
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
            array = decode_values(name, tensor.datatype, tensor.shape, tensor.data, max_nesting)
        elif REGION in own:
            array = datatypes.decode_raw(
                name, tensor.datatype, tensor.shape, regions.span(name, own).read()
            )
        else:
            size, left = whole_number(name, own, BINARY_SIZE), len(body) - position
            if size > left:
                raise ServeError(
                    f"'{name}' has a {BINARY_SIZE} of {size}, but {left} bytes remain."
                )
            array = datatypes.decode_raw(
                name, tensor.datatype, tensor.shape, view[position:][:size]
            )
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
        array = datatypes.decode_raw(
            port.name, port.datatype, [free if n < 0 else n for n in shape], body
        )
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
    model: Model, name: str, array: Array, delivery: OutputOptions, binaries: list[memoryview]
) -> dict[str, Any]:
    if delivery.classes or delivery.span:
        array = delivery.prepare(model, name, array)
    output: dict[str, Any] = {
        "name": name,
        "datatype": datatypes.datatype_of(name, array),
        "shape": array.shape,
    }
    if delivery.span:
        return output  # to Triton's C++ client, any parameters mean that binary data follows
    # Triton's Python client would take any empty binary tensor for float64.
    if delivery.is_binary and array.size:
        binaries.append(datatypes.encode_raw(array))
        output["parameters"] = {BINARY_SIZE: len(binaries[-1])}
    else:
        output["data"] = encode_values(name, array)
    return output


def decode_values(
    name: str, datatype: str, shape: Sequence[int], data: Any, max_nesting: int
) -> Array:
    """`data` is flat, or nested as the shape says."""
    datatypes.element_count(name, datatype, shape)
    flat = data if type(data) is list else [data]
    if flat and type(flat[0]) is list:
        flat = _flattened(name, shape, flat, max_nesting)
    types = set(map(type, flat))
    if not types <= _TYPES[datatype]:
        position = next(n for n, x in enumerate(flat) if type(x) not in _TYPES[datatype])
        found = _WORDS.get(type(flat[position]), f"the number {flat[position]}")
        raise ServeError(f"'{name}' is {datatype}, but its element {position} is {found}.")
    try:
        return datatypes.shaped(name, _converted(datatype, flat, types), shape)
    except (OverflowError, struct.error) as error:
        raise ServeError(f"'{name}' has a value that {datatype} can't hold: {error}.") from None


def _flattened(name: str, shape: Sequence[int], data: list[Any], max_nesting: int) -> list[Any]:
    lengths = [len(data)]
    while data and type(data[0]) is list:
        if len(lengths) >= max_nesting:
            raise ServeError(
                f"The data of '{name}' is nested more than {max_nesting} deep. "
                "The server's --max-nesting sets that."
            )
        if set(map(type, data)) != {list} or len(set(map(len, data))) > 1:
            raise ServeError(f"The data of '{name}' is ragged: its rows differ in length.")
        lengths.append(len(data[0]))
        data = list(chain.from_iterable(data))
    # Axes may be merged, as [2, 12] is for [2, 3, 4]. But [3, 2] for [2, 3] is a slip.
    if not {*accumulate(lengths, operator.mul)} <= {*accumulate(shape, operator.mul, initial=1)}:
        raise ServeError(f"The data of '{name}' is nested as {lengths}, but its shape is {shape}.")
    return data


def _converted(datatype: str, flat: list[Any], types: set[type]) -> Array:
    dtype = datatypes.DTYPES[datatype]
    if datatype == "BYTES":
        return np.array([text.encode() for text in flat], object)
    if dtype.kind in "iub":
        if float in types and (odd := [x for x in flat if x % 1 != 0]):
            raise OverflowError(odd[0])
        if dtype.kind == "b" and (odd := list({*flat} - {0, 1})):
            raise OverflowError(odd[0])
        return np.array(list(map(int, flat)) if float in types else flat, dtype)
    if datatype == "BF16":
        return _converted("FP32", flat, types).astype(dtype)
    # `struct` is quicker than NumPy, and refuses a number that is too large rather than warning.
    return np.frombuffer(struct.pack(f"={len(flat)}{dtype.char}", *flat), dtype)


def encode_values(name: str, array: Array) -> list[Any]:
    values: list[Any] = array.ravel().tolist()
    if not array.dtype.hasobject:
        return values
    try:
        return [text.decode() for text in values]
    except UnicodeDecodeError:
        raise ServeError(
            f"'{name}' isn't UTF-8, so JSON can't hold it. Ask for it with binary_data."
        ) from None
