import json

import numpy as np
import pytest
from tritonclient.grpc.model_config_pb2 import DataType

from tensorkiln.serve.datatypes import DTYPES
from tensorkiln.serve.python.worker.importable import triton_python_backend_utils as pb


def config(**fields):
    return pb.ModelConfig(json.dumps({"name": "m", "max_batch_size": 0} | fields))


def test_the_names_and_numbers_of_types_are_tritons():
    for name, number in DataType.items()[1:]:
        dtype = DTYPES[name.removeprefix("TYPE_").replace("STRING", "BYTES")]
        assert pb.triton_string_to_numpy(name) == pb.triton_to_numpy_type(number) == dtype
        assert pb.numpy_to_triton_type(dtype.type) == number


def test_strings_are_serialized_as_the_protocol_has_them():
    data = pb.serialize_byte_tensor(np.array([[b"a\0"], [12]], object))
    assert data == b"\2\0\0\0a\0\2\0\0\x0012"
    assert pb.deserialize_bytes_tensor(np.frombuffer(data, np.uint8)).tolist() == [b"a\0", b"12"]


def test_a_config_is_read():
    fields = {"input": [{"name": "x"}], "model_transaction_policy": {"decoupled": True}}
    assert pb.get_input_config_by_name(fields, "x") == {"name": "x"}
    assert pb.get_output_config_by_name(fields, "x") is None
    assert pb.using_decoupled_model_transaction_policy(fields)
    assert not pb.using_decoupled_model_transaction_policy({})


@pytest.mark.parametrize(
    ("fields", "method", "arguments", "reason"),
    [
        ({"max_batch_size": 8}, "set_max_batch_size", [4], "max_batch_size 8"),
        ({"sequence_batching": {}}, "set_dynamic_batching", [], "sequence_batching"),
        ({}, "add_input", [{"name": "x", "dims": [1]}], "'x' needs 'data_type'"),
        ({}, "set_model_transaction_policy", [{"fast": True}], "can't have 'fast'"),
        (
            {"output": [{"name": "y", "dims": [2]}]},
            "add_output",
            [{"name": "y", "data_type": "TYPE_FP32", "dims": [3]}],
            r"dims \[2\] in the config, not \[3\]",
        ),
    ],
)
def test_a_model_cannot_contradict_its_config(fields, method, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        getattr(config(**fields), method)(*arguments)
