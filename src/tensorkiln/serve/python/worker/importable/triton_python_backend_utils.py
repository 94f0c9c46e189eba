"""What Triton's Python backend offers to a model.py."""

# ruff: noqa: F401

from tensorkiln.serve.python.worker.config_utils import (
    TRITON_STRING_TO_NUMPY,
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    numpy_to_triton_type,
    triton_string_to_numpy,
    triton_to_numpy_type,
    using_decoupled_model_transaction_policy,
)
from tensorkiln.serve.python.worker.errors import TritonError, TritonModelException
from tensorkiln.serve.python.worker.requests import (
    TRITONSERVER_MEMORY_CPU,
    TRITONSERVER_MEMORY_GPU,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    TRITONSERVER_REQUEST_RELEASE_ALL,
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE,
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceRequest,
    InferenceResponse,
    InferenceResponseSender,
    PreferredMemory,
    get_input_tensor_by_name,
    get_output_tensor_by_name,
)
from tensorkiln.serve.python.worker.server_api import (
    Logger,
    MetricFamily,
    get_model_dir,
    is_model_ready,
    load_model,
    unload_model,
)
from tensorkiln.serve.python.worker.tensors import (
    Tensor,
    deserialize_bytes_tensor,
    serialize_byte_tensor,
)
