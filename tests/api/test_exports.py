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
    "parse_onnx": "(model, *, dims=None, shapes=None, outputs=None)",
    "compile": "(model, *, target='cpu', threads=None, dims=None, shapes=None, outputs=None)",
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
