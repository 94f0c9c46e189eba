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
    "Variable": {"bind": "(self, value)", "minimum": "(self, other)", "maximum": "(self, other)"},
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
    T abs acos acosh adaptive_avg_pool2d add add_ all allclose amax amin any arange argmax argmin
    argsort asin asinh assign atan atan2 atanh avg_pool1d avg_pool2d avg_pool3d backward batch_norm
    batchnorm bfloat16 binary_cross_entropy binary_cross_entropy_with_logits binary_crossentropy
    binary_crossentropy_logits bitcast bitwise_and bitwise_not bitwise_or bitwise_xor bool
    broadcast_to cast cat ceil celu chunk clamp clip clone contiguous conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d copy_ copysign cos cosh cross_entropy cummax
    cummin cumprod cumsum decode_image detach device diag diagonal dim div div_ dot double dropout
    dtype einsum element_size elu empty empty_like eq erf exp exp2 expand expm1 eye fill_ flatten
    flip float floor fmod from_dlpack full full_like gather ge gelu glorot_uniform grad gradient
    grid_sample group_norm gt half hardsigmoid hardswish hardtanh huber_loss idiv index_select int
    interpolate invalids is_contiguous is_floating_point isclose isfinite isinf isnan item
    kaiming_normal kaiming_uniform l1_loss layer_norm layernorm le leaky_relu lerp linear linspace
    log log10 log1p log2 log_softmax logaddexp logcumsumexp logical_and logical_not logical_or
    logical_xor logsigmoid logsumexp long lshift lt manual_seed masked_fill masked_select matmul max
    max_pool1d max_pool2d max_pool3d max_unpool2d maximum mean meshgrid min minimum mish mod
    mse_loss mul mul_ multinomial narrow nbytes ndim ne neg newton_schulz nll_loss nms no_grad
    nonzero norm normal normalize numel numpy one_hot ones ones_like pad pad_to permute pow prod qr
    quick_gelu rand rand_like randint randn randn_like randperm realize rearrange reciprocal relu
    relu6 remainder repeat repeat_interleave replace requires_grad requires_grad_ reshape rms_norm
    roll round rshift rsqrt scaled_dot_product_attention scaled_uniform scatter scatter_reduce selu
    sequential shape short shrink shrink_to sigmoid sign silu sin sinh size smooth_l1_loss softmax
    softmin softplus softsign sort sparse_categorical_crossentropy split sqrt square squeeze stack
    std std_mean stft sub sub_ sum svd swish tan tanh to to_ tolist topk transpose tril triu trunc
    unflatten unfold uniform unsqueeze var var_mean view where zero_ zeros zeros_like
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


def test_the_api_package_has_the_names_that_are_imported_late():
    for name in ("DeviceArray", "Runner", "devices", "quantization_report", "quantize"):
        assert getattr(kiln.api, name) is getattr(kiln, name)
    assert not hasattr(kiln.api, "Tensor")


def test_the_members_of_a_tensor():
    assert [name for name in dir(kiln.Tensor) if name[0] != "_"] == TENSOR_MEMBERS.split()


def test_the_names_in_dtypes():
    for name in DTYPES.split():
        assert getattr(kiln.dtypes, name) == kiln.Tensor([], dtype=name).dtype


def test_the_names_in_nn():
    layers = "BatchNorm2d Conv2d Dropout Embedding LayerNorm Linear Module RMSNorm Sequential"
    layers += " Conv1d ConvTranspose1d ConvTranspose2d GroupNorm LSTMCell ProgramModule"
    layers += " BatchNorm BatchNorm1d BatchNorm3d Conv3d InstanceNorm LayerNorm2d"
    others = "SGD Adam AdamW load_safetensors save_safetensors clip_grad_norm_ clip_grad_value_"
    others += " Muon"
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
