import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import onnx.parser
import pytest
from c_library import CLibrary, StatusError
from harness import HOST, graph_of, random, weight

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.c_export import interface, write_library
from tensorkiln.c_export.interface import Kind
from tensorkiln.cli.app import run_command
from tensorkiln.dtypes import int64, string

EXAMPLES = Path(__file__).parents[2] / "examples"
ODD_NAME = 'a */ "b"\\\n#error ??/ é\0'
STRICT = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} isn't installed")


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def exported(folder, name, function, target="cpu", **inputs):
    executable = kiln.compile(kiln.Program(graph_of(function, **inputs)), target=target)
    write_library(executable._image, folder, name)
    return executable


def mixed(x, ids):
    y = ops.matmul(x, weight(64, 300))
    (doubled,) = ops.loop(lambda _, state: [ops.concat([state[0]] * 2, 0)], [ids], limit=12)
    return {
        ODD_NAME: ops.softmax(y, 1),
        "picked": ops.gather(y, [ids]) + ops.narrow(y, 0, 2, 1),
        "found": ops.flat_nonzero(ops.less(20, y)),
        "doubled": doubled,
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("export")


@pytest.fixture(scope="module")
def executable(folder):
    return exported(folder, "mixed", mixed, x=("n", 64), ids=(int64, "k"))


@pytest.fixture(scope="module")
def library(folder, executable):
    library = CLibrary(folder, "mixed", threads=2)
    yield library
    library.close()


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("digits"), "cpu:x86-64-v3"
    flags = ["--target", target] if HOST.architecture == "x86_64" else []  # Valgrind lacks AVX-512
    with pytest.raises(SystemExit, match="0"):
        run_command(
            [
                "export",
                f"{EXAMPLES}/digits/digits.onnx",
                "-o",
                str(folder),
                "--name",
                "digits",
                *flags,
            ]
        )
    return folder


@needs("cc")
def test_concurrent_runs_give_pythons_bits(library, executable):
    def check(rows):
        x, ids = random(rows, 64), np.arange(rows % 7) % 3
        for actual, expected in zip(
            library.run(x, ids), executable.run({"x": x, "ids": ids}), strict=True
        ):
            np.testing.assert_array_equal(actual, expected, strict=True)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(check, [3, 900, 7, 64] * 10))


@needs("cc")
def test_it_describes_itself(library):
    assert library.describe("input", 0) == ("x", "float32", (-1, 64))
    assert library.describe("output", 0)[0] == ODD_NAME.replace("\0", "\\0")
    assert library.describe("output", 2) == ("found", "int64", (-1,))
    with pytest.raises(StatusError, match="no output of that number"):
        library.describe("output", 4)


@needs("cc")
@pytest.mark.parametrize(
    ("word", "value", "kind", "text"),
    [
        ((0, 2), 1, Kind.BAD_SHAPE, r"'x' must have the shape \(n, 64\)"),
        ((0, 4), 63, Kind.BAD_SHAPE, "'x' must have the shape"),
        ((1, 3), -1, Kind.BAD_SHAPE, "'ids' must have the shape"),
        ((0, 3), 2, None, "don't suit"),
        ((0, 3), 2**60, Kind.OUT_OF_MEMORY, "too large"),
        ((0, 3), 6, Kind.BAD_ARGUMENT, "'x' has fewer bytes"),
        ((1, 0), 0, Kind.BAD_ARGUMENT, "'ids' has fewer bytes"),
    ],
)
def test_a_bad_input_is_a_status(library, word, value, kind, text):
    arrays = [random(5, 64), np.array([1])]
    inputs, outputs = library.tensors(arrays), library.tensors(results := library.run(*arrays))
    inputs[word] = value
    with pytest.raises(StatusError, match=text) as raised:
        library.call("run", library.model, inputs, outputs)
    assert raised.value.kind == kind or kind is None
    np.testing.assert_array_equal(library.run(*arrays)[0], results[0])


@needs("cc")
def test_bad_indices_null_pointers_and_too_little_memory_are_statuses(library):
    with pytest.raises(StatusError, match="out of range") as raised:
        library.run(random(5, 64), np.array([5]))
    assert raised.value.kind == Kind.BAD_INDEX
    with pytest.raises(StatusError, match="'inputs' is NULL"):
        library.call("run", library.model, 0, 0)

    arrays = [random(5, 64), np.array([1])]
    inputs, outputs = library.tensors(arrays), library.tensors(library.run(*arrays))
    inputs[0, 3], inputs[:, 1], outputs[:, 1] = 2**38, 2**62, 2**62
    with pytest.raises(StatusError, match="memory ran out"):
        library.call("run", library.model, inputs, outputs)


@needs("cc")
@pytest.mark.skipif(HOST.architecture != "x86_64", reason="it names a feature of x86-64")
def test_a_processor_that_lacks_an_instruction_is_a_status(tmp_path):
    image = kiln.compile(kiln.Program(graph_of(lambda x: -x, x=(3,))))._image
    exotic = replace(image.target, features=f"{image.target.features},+tbm")
    write_library(msgspec.structs.replace(image, target=exotic), tmp_path, "exotic")
    with pytest.raises(StatusError, match="lacks instructions"):
        CLibrary(tmp_path, "exotic")


@needs("cc")
def test_two_models_and_the_example_link_into_one_program(folder, executable, digits, tmp_path):
    objects = folder / "mixed.o", digits / "digits.o"
    output_of("cc", *STRICT, folder / "example.c", *objects, "-pthread", "-lm", cwd=tmp_path)
    assert "picked: float32 (3, 300)\n" in output_of(tmp_path / "a.out")


def labels():
    images = np.load(EXAMPLES / "digits/images.npy")
    scores = kiln.compile(EXAMPLES / "digits/digits.onnx").run({"images": images})[0]
    return "".join(f"{label}\n" for label in scores.argmax(1))


@needs("cc")
@pytest.mark.parametrize("checker", ["env", pytest.param("valgrind", marks=needs("valgrind"))])
def test_the_c_example(digits, tmp_path, checker):
    sources = EXAMPLES / "export/classify.c", digits / "digits.o"
    output_of("cc", *STRICT, f"-I{digits}", *sources, "-pthread", "-lm", cwd=tmp_path)
    flags = ["--error-exitcode=1", "--leak-check=full"] * (checker == "valgrind")
    assert (
        output_of(checker, *flags, tmp_path / "a.out", EXAMPLES / "digits/images.npy") == labels()
    )


@needs("rustc")
def test_the_rust_example(digits, tmp_path):
    output_of("rustc", EXAMPLES / "export/classify.rs", "-L", digits, "-ldigits", cwd=tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(digits)}
    assert (
        output_of(tmp_path / "classify", EXAMPLES / "digits/images.npy", env=environment)
        == labels()
    )


def test_another_architecture_gets_an_object_and_no_shared_library(tmp_path):
    target, machine = (
        ("cpu:aarch64", 183) if HOST.architecture == "x86_64" else ("cpu:x86-64-v3", 62)
    )
    exported(tmp_path, "other", lambda x: x * weight(9), target, x=("n", 9))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["example.c", "other.h", "other.o"]
    assert (tmp_path / "other.o").read_bytes()[18] == machine


def test_what_cannot_be_exported_is_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(kiln.UnsupportedError, match="'words' is of strings"):
        exported(tmp_path, "model", lambda words: words, words=(string, 2))
    split = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> '
        "g (float[n] x) => (seq(float) y) { y = SplitToSequence(x) }"
    )
    with pytest.raises(kiln.UnsupportedError, match="'y' has a length"):
        write_library(kiln.compile(split)._image, tmp_path, "model")
    with pytest.raises(kiln.InputError, match="C identifiers"):
        exported(tmp_path, "my-model", lambda x: -x, x=(2,))
    with pytest.raises(kiln.InputError, match="C library's functions"):
        exported(tmp_path, "timer", lambda x: -x, x=(2,))
    monkeypatch.setattr(interface, "MAX_WEIGHT_BYTES", 100)
    with pytest.raises(kiln.UnsupportedError, match="Quantize them"):
        exported(tmp_path, "model", lambda x: x * weight(99), x=(99,))
    assert not list(tmp_path.iterdir())
