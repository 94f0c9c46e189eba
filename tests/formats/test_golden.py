"""Every release must open these files. Never regenerate them."""

import lzma

import numpy as np
import pytest
from formats.golden_models import MODELS, STORED
from formats.make_golden import FOLDER, SUFFIXES
from formats.samples import assert_gives_everything, odd_floats
from harness import assert_close, random
from lang.test_operators import check_summary

import tensorkiln as kiln
from tensorkiln.api.saving import load_program
from tensorkiln.formats.document import VERSION
from tensorkiln.formats.vocabulary import OPERATORS
from tensorkiln.graph import Region

each_format = pytest.mark.parametrize("suffix", SUFFIXES.values())

each_version = pytest.mark.parametrize("version", range(1, VERSION + 1))

ANSWERED = [
    (f"v{version}-{name}", kind)
    for version in range(1, VERSION + 1)
    for name in STORED[version]
    for kind in MODELS[name][1]
]


@each_format
@each_version
def test_a_program(version, suffix):
    assert_gives_everything(kiln.compile(kiln.load(FOLDER / f"v{version}-program.{suffix}")))


@pytest.mark.filterwarnings("ignore:Recompiling")
@each_format
@each_version
def test_an_executable(version, suffix):
    executable = kiln.load(FOLDER / f"v{version}-executable.{suffix}")
    assert_gives_everything(executable)
    assert executable._program() == kiln.load(FOLDER / f"v{version}-program.{suffix}")


@each_format
@each_version
def test_an_array(version, suffix):
    array = kiln.load(FOLDER / f"v{version}-array.{suffix}")
    assert (array.dtype, array.shape) == (np.float32, (2, 2))
    assert array.tobytes() == odd_floats().tobytes()


@each_format
@each_version
def test_a_users_kernel(version, suffix):
    executable, x = (
        kiln.compile(kiln.load(FOLDER / f"v{version}-kernel.{suffix}")),
        random(70, 5, 3),
    )
    check_summary(executable.run({"x": x}), x, offset=0.5)


def unpacked(name, kind, folder):
    path = folder / f"{name}-{kind}.kiln"
    path.write_bytes(lzma.decompress((FOLDER / f"{path.name}.xz").read_bytes()))
    return path


def assert_gives_the_stored_answers(thing, name):
    inputs, expected = {}, {}
    with np.load(FOLDER / f"{name}.npz") as arrays:
        for key, x in arrays.items():
            side, _, port = key.partition(".")
            (inputs if side == "in" else expected)[port] = x
    executable = kiln.compile(thing) if isinstance(thing, kiln.Program) else thing
    actual = dict(executable.run(inputs).items())
    assert list(actual) == list(expected)
    for port, y in expected.items():
        assert_close(actual[port], y, port)


@pytest.mark.filterwarnings("ignore:Recompiling")
@pytest.mark.parametrize(("name", "kind"), ANSWERED)
def test_a_model_gives_the_same_answers(name, kind, tmp_path):
    thing = kiln.load(unpacked(name, kind, tmp_path))
    assert type(thing).__name__.lower() == kind
    assert_gives_the_stored_answers(thing, name)
    kiln.save(thing, tmp_path / "again.kiln")
    assert_gives_the_stored_answers(kiln.load(tmp_path / "again.kiln"), name)
    if kind == "executable":
        # Recompiling reads the weights back out of today's packing.
        assert_gives_the_stored_answers(kiln.load(tmp_path / "again.kiln", recompile=True), name)


def test_every_operator_that_can_be_saved_is_in_a_golden_file(tmp_path):
    paths = [FOLDER / "v1-program.kiln", FOLDER / "v1-kernel.kiln"]
    paths += [unpacked(name, kind, tmp_path) for name, kind in ANSWERED]
    nodes = [node for path in paths for node in load_program(path)._graph.all_nodes()]
    regions = [x for node in nodes for x in node.attrs.values() if isinstance(x, Region)]
    nodes += [node for region in regions for node in region.nodes]
    assert set(OPERATORS.values()) <= {node.op for node in nodes}
