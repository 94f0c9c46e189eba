"""What is exported is permanent once released, so a change here must be meant."""

import importlib.metadata
import inspect
import subprocess
import sys

import pytest
from cli.samples import DIGITS

import tensorkiln as kiln

FUNCTIONS = {
    "jit": "(function)",
    "no_grad": "()",
    "strict_writes": "()",
    "trace": "(function, inputs, *, shapes=None)",
    "save": "(thing, path, format='msgpack')",
    "save_buffer": "(thing, format='msgpack')",
    "load": "(path, *, threads=None, recompile=False)",
    "load_buffer": "(buffer, *, threads=None, recompile=False)",
    "devices": "()",
    "quantize": "(program, mode, *, calibration=None)",
    "quantization_report": "(original, quantized, batches)",
    "parse_onnx": "(model, *, dims=None, shapes=None, outputs=None, share_dim_names=True)",
    "from_torch": "(module, args, kwargs=None, dynamic_shapes=None)",
    "compile": "(model, *, target='cpu', threads=None, dims=None, shapes=None, outputs=None, "
    "share_dim_names=True)",
}
PORTS = {"inputs": "property", "outputs": "property", "metadata": "property"}
CLASSES = {
    "Variable": {"bind": "(self, value)"},
    "Program": {**PORTS, "sort": "(self)"},
    "Builder": {
        "op": "property",
        "domain": "(self, name, version=None)",
        "input": "(self, name, dtype, shape)",
        "constant": "(self, value, dtype=None)",
        "finish": "(self, outputs, *, metadata=None)",
        "to_onnx": "(self, outputs, *, metadata=None)",
    },
    "DeviceArray": {
        **dict.fromkeys(["shape", "dtype", "device", "size", "nbytes"], "property"),
        "copy": "(self)",
        "numpy": "(self)",
    },
    "Runner": {
        **PORTS,
        "submit": "(self, inputs, *, out=None, timeout=None)",
        "run_async": "(self, inputs, *, out=None, timeout=None)",
        "close": "(self, *, cancel_pending=False)",
    },
    "Executable": {
        **PORTS,
        "target": "property",
        "threads": "property",
        "run": "(self, inputs, *, out=None)",
        "assembly": "(self)",
        "llvm_ir": "(self)",
    },
}
TENSOR_MEMBERS = """
    T abs add add_ all amax amin any arange argmax argmin argsort assign atan avg_pool1d avg_pool2d
    avg_pool3d backward batch_norm batchnorm binary_cross_entropy binary_cross_entropy_with_logits
    binary_crossentropy binary_crossentropy_logits bitcast bool broadcast_to cast cat ceil celu
    chunk clamp clip clone contiguous conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d copy_ cos cross_entropy cumprod cumsum detach device div div_ dot double
    dropout dtype elu empty empty_like eq erf exp exp2 expand expm1 eye fill_ flatten flip float
    floor fmod from_dlpack full full_like gather ge gelu grad gradient group_norm gt half
    hardsigmoid hardswish hardtanh huber_loss int invalids is_contiguous isfinite isinf isnan item
    l1_loss layer_norm layernorm le leaky_relu linear linspace log log10 log1p log2 log_softmax
    logical_and logical_not logical_or logsigmoid logsumexp long lt manual_seed masked_fill matmul
    max max_pool1d max_pool2d max_pool3d maximum mean min minimum mish mod mse_loss mul mul_
    multinomial narrow ndim ne neg nll_loss no_grad nonzero normal numel numpy one_hot ones
    ones_like pad permute pow prod quick_gelu rand rand_like randint randn randn_like realize
    reciprocal relu relu6 repeat requires_grad requires_grad_ reshape rms_norm round rsqrt
    scaled_dot_product_attention scatter selu shape shrink sigmoid sign silu sin size smooth_l1_loss
    softmax softplus softsign sort sparse_categorical_crossentropy split sqrt square squeeze stack
    std sub sub_ sum swish tan tanh to to_ tolist topk transpose tril triu trunc unflatten uniform
    unsqueeze var view where zero_ zeros zeros_like
"""
DTYPES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    int uint long half float double
"""
ERRORS = [
    "KilnError",
    "ModelError",
    "UnsupportedError",
    "InputError",
    "FormatError",
    "DeviceError",
    "QueueFullError",
]


def describe(member):
    if isinstance(member, property):
        return "property"
    parameters = inspect.signature(member).parameters.values()
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))


def modules_after(code):
    script = f"import sys, tensorkiln as kiln; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_exported_names():
    assert sorted(kiln.__all__) == sorted([*FUNCTIONS, *CLASSES, *ERRORS, "Tensor", "dtypes", "nn"])


def test_the_members_of_a_tensor():
    assert [name for name in dir(kiln.Tensor) if name[0] != "_"] == TENSOR_MEMBERS.split()


def test_the_names_in_dtypes():
    for name in DTYPES.split():
        assert getattr(kiln.dtypes, name) == kiln.Tensor([], dtype=name).dtype


def test_the_names_in_nn():
    layers = "BatchNorm2d Conv2d Dropout Embedding LayerNorm Linear Module RMSNorm Sequential"
    others = "SGD Adam AdamW load_safetensors save_safetensors"
    assert sorted(kiln.nn.__all__) == sorted(f"{layers} {others}".split())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_functions_signature(name):
    assert describe(getattr(kiln, name)) == FUNCTIONS[name]


@pytest.mark.parametrize("name", CLASSES)
def test_the_members_of_a_class(name):
    members = inspect.getmembers(getattr(kiln, name))
    assert {key: describe(x) for key, x in members if not key.startswith("_")} == CLASSES[name]


def test_the_errors_have_one_base():
    assert all(issubclass(getattr(kiln, name), kiln.KilnError) for name in ERRORS)
    assert issubclass(kiln.InputError, ValueError)


def test_the_distribution_has_the_packages_version():
    assert importlib.metadata.version("tensorkiln") == kiln.__version__


def test_importing_is_light():
    heavy = {"onnx", "google.protobuf", "llvmlite", "tensorkiln.compiler", "rich", "typer"}
    assert not heavy & modules_after("pass")


def test_compiling_loads_nothing_of_the_command_or_the_hub():
    loaded = modules_after(f"kiln.compile({str(DIGITS / 'digits.onnx')!r})")
    assert not {"rich", "typer", "huggingface_hub", "onnxruntime"} & loaded
