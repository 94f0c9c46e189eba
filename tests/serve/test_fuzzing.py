"""Whatever a client sends, a decoder gives sound tensors or blames the client."""

import copy
import json
import random
from collections import Counter

import pytest
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from tensorkiln.serve import grpc_service as rpc
from tensorkiln.serve.datatypes import DTYPES, datatype_of, decode_raw, encode_raw
from tensorkiln.serve.http import json_codec as http
from tensorkiln.serve.protocol import ServeError
from tensorkiln.serve.settings import Settings
from tensorkiln.serve.shared_memory import Regions

ROUNDS = 5000
REGIONS = Regions(Settings(allow_client_shm=True))
STRINGS = b"\1\0\0\0a\0\0\0\0"
SEED = {
    "id": "7",
    "parameters": {"timeout": 5, "binary_data_output": True},
    "inputs": [
        {"name": "a", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2.5], [3, 4]]},
        {"name": "b", "datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": 9}},
        {"name": "c", "datatype": "INT8", "shape": [1], "data": [1]},
    ],
    "outputs": [{"name": "y", "parameters": {"classification": 2, "binary_data": False}}],
}
NUMBERS = [0, 1, -1, 2, 9, 256, 2**31, 2**63 - 1, -(2**63)]
ODD = [*NUMBERS, 2**64, 10**400, 0.5, 1e308, float("nan"), float("inf"), True, None, "", "\ud800"]
ODD += [[], [[]], [0], {}, {"shared_memory_region": "r"}, *DTYPES]


def changed_value(rng, message):
    def places(node):
        for key in range(len(node)) if isinstance(node, list) else list(node):
            yield node, key
            if isinstance(node[key], list | dict):
                yield from places(node[key])

    message = copy.deepcopy(message)
    node, key = rng.choice(list(places(message)))
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(ODD)
    return message


def changed_bytes(rng, data):
    start = rng.randrange(len(data))
    return data[:start] + rng.randbytes(rng.randrange(3)) + data[start + rng.randrange(3) :]


def decode_http(rng):
    message = SEED
    for _ in range(rng.randrange(3)):
        message = changed_value(rng, message)
    text = json.dumps(message).encode()
    body = changed_bytes(rng, text + STRINGS) if rng.random() < 0.3 else text + STRINGS
    return http.decode_request(body, rng.choice([len(text)] * 9 + [None]), REGIONS, 8).request


def decode_grpc(rng):
    message = service_pb2.ModelInferRequest()
    is_raw = rng.random() < 0.5
    for name in "ab"[: rng.randrange(3)]:
        shape = rng.choices(NUMBERS + [1, 2] * 9, k=rng.randrange(3))
        tensor = message.inputs.add(name=name, datatype=rng.choice(list(DTYPES)), shape=shape)
        if is_raw:
            size = rng.choice([rng.randrange(10), DTYPES[tensor.datatype].itemsize])
            message.raw_input_contents.append(STRINGS[:size])
        else:
            field = rng.choice(["int_contents", "uint_contents", "fp32_contents"])
            getattr(tensor.contents, field).extend(rng.choices([0, 1, 300], k=rng.randrange(3)))
    rpc.write_parameters(
        message.parameters, {"timeout": rng.choice([0, 9, 2**63] * 5 + [-1, 0.5, "1"])}
    )
    if rng.random() < 0.3:
        try:
            message = message.FromString(changed_bytes(rng, message.SerializeToString()))
        except DecodeError as error:
            raise ServeError(str(error)) from None
    return rpc.decode_request(message, REGIONS)[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("decode", [decode_http, decode_grpc])
def test_a_decoder_never_fails_by_its_own_fault(decode):
    outcomes = Counter()
    for seed in range(ROUNDS):
        try:
            request = decode(random.Random(seed))
        except ServeError as error:
            assert 400 <= error.status.http < 500, seed
            outcomes["refused"] += 1
            continue
        for name, array in request.inputs.items():
            raw = encode_raw(array)
            again = decode_raw(name, datatype_of(name, array), array.shape, raw)
            assert encode_raw(again) == raw, seed
            outcomes["decoded"] += 1
    assert min(outcomes["refused"], outcomes["decoded"]) > ROUNDS / 100
