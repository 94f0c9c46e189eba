import dataclasses
import json
import pickle
import typing

import numpy as np
import pytest
from cli.samples import DIGITS
from formats import samples
from formats.samples import FORMATS, odd_floats, program_of
from harness import graph_of, weight
from random_graphs import random_graph

import tensorkiln as kiln
from tensorkiln import dtypes, ops, passes
from tensorkiln.formats import images, vocabulary
from tensorkiln.graph import Op
from tensorkiln.runtime.image import Encoded, Image
from tensorkiln.signature import Interface, Slot
from tensorkiln.symbolic import Symbol

each_format = pytest.mark.parametrize("format", FORMATS)

# These appear only after the portable graph, so no file ever has them.
INTERNAL_OPERATORS = {"copy"}


def through(thing, format="msgpack"):
    return kiln.load_buffer(kiln.save_buffer(thing, format))


def assert_survives(program, format):
    loaded = through(program, format)
    assert loaded == program
    assert (str(loaded), loaded.metadata) == (str(program), program.metadata)
    assert (loaded.inputs, loaded.outputs) == (program.inputs, program.outputs)
    assert kiln.save_buffer(loaded, format) == kiln.save_buffer(program, format)
    return loaded


@each_format
def test_an_array_of_any_dtype_keeps_its_bits(format):
    numbers = dtypes.SUPPORTED - {dtypes.string, dtypes.bool_}
    for dtype in [*numbers, *map(np.dtype, ("complex64", "S3", "datetime64[ms]"))]:
        array = np.frombuffer(np.random.default_rng(0).bytes(6 * dtype.itemsize), dtype)
        loaded = through(array.reshape(2, 3), format)
        assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (dtype, (2, 3), array.tobytes())


CUBE = np.arange(24).reshape(2, 3, 4)


@each_format
@pytest.mark.parametrize(
    "array",
    [
        *(CUBE.T, CUBE[:, ::-1, 1::2], CUBE[:0], CUBE > 5, CUBE.astype(">i4"), np.array(7.5)),
        np.broadcast_to(CUBE[0, :, :1], (5, 3, 4)),
        np.array([["", "a\0b"], ["窯", "\udcff"]], object).T,
        np.array(["fixed", "width"]),
    ],
    ids=lambda array: f"{array.dtype}{array.strides}",
)
def test_an_array_of_any_layout_comes_back_as_the_callers_own(array, format):
    loaded = through(array, format)
    assert (loaded.tolist(), loaded.shape) == (array.tolist(), array.shape)
    assert loaded.dtype == array.dtype.newbyteorder("=")
    assert loaded.flags.writeable and loaded.flags.c_contiguous


def test_what_cannot_be_saved_is_refused():
    with pytest.raises(kiln.UnsupportedError, match="must hold str, not int"):
        kiln.save_buffer(np.array([1], object))
    with pytest.raises(kiln.UnsupportedError, match="can't be saved"):
        kiln.save_buffer(np.zeros(1, "i4,f4"))
    with pytest.raises(TypeError, match="not list"):
        kiln.save_buffer([1])
    with pytest.raises(ValueError, match="not 'yaml'"):
        kiln.save_buffer(CUBE, "yaml")


@each_format
def test_a_program_keeps_everything(format):
    program = samples.everything()
    program = kiln.Program(dataclasses.replace(program._graph, metadata={"é": "\udcff", "": "b"}))
    loaded = assert_survives(program, format)
    for mine, theirs in zip(program._graph.all_nodes(), loaded._graph.all_nodes(), strict=True):
        assert mine.origin == theirs.origin
    assert [x.reason for x in loaded._graph.requirements] == [
        x.reason for x in program._graph.requirements
    ]


@each_format
def test_symbols_regions_and_nan_payloads_survive(format):
    def attend(q):
        keys = ops.transpose(q, (0, 2, 1))
        return ops.matmul(ops.softmax(ops.matmul(q, keys) * 0.1, -1), q)

    graph = passes.recognize_attention(graph_of(attend, q=(2, Symbol("n", 1, 512), 8)))
    assert any(node.op is ops.ATTENTION for node in graph.nodes)
    loaded = assert_survives(kiln.Program(graph), format)
    assert loaded._graph.inputs[0].shape[1].bounds == (1, 512)

    nan = np.array([0x7FF8_0000_0000_BEEF]).view(np.float64).item()
    odd = program_of(lambda x: ops.pad(x + ops.constant(odd_floats()), [(1, 0)] * 2, nan), x=(2, 2))
    pad = assert_survives(odd, format)._graph.outputs["y"]
    assert np.float64(pad.attrs["value"]).tobytes() == np.float64(nan).tobytes()
    assert pad.inputs[0].inputs[1].attrs["value"].tobytes() == odd_floats().tobytes()


@each_format
def test_an_interface_survives_with_its_defaults(format):
    graph = graph_of(lambda x: -x, x=(2,))
    default = np.array([1, 2], np.float32)
    given = Slot("x", "tensor", ("x",), dtypes.float32, default=default)
    interface = Interface((given,), (Slot("y", "listed", ("y",), dtypes.float32, (2,)),))
    program = assert_survives(kiln.Program(dataclasses.replace(graph, interface=interface)), format)
    assert through(kiln.compile(program), format).run({})["y"][0].tolist() == [-1, -2]


def test_random_graphs_and_a_trained_model_survive():
    for seed in range(60):
        assert_survives(kiln.Program(random_graph(seed)), FORMATS[seed % 2])
    assert_survives(kiln.parse_onnx(DIGITS / "digits.onnx"), "json")


@each_format
@pytest.mark.filterwarnings("error")
def test_an_executable_runs_and_still_has_its_program(format, tmp_path):
    program = samples.everything()
    original = kiln.compile(program)
    kiln.save(original, tmp_path / "file", format)
    loaded = kiln.load(tmp_path / "file", threads=3)
    samples.assert_gives_everything(loaded)
    assert (loaded.threads, loaded.outputs) == (3, original.outputs)
    assert loaded.llvm_ir() == original.llvm_ir()
    assert loaded._program() == program
    assert kiln.save_buffer(loaded, format) == (tmp_path / "file").read_bytes()


def test_json_may_be_reformatted():
    text = json.dumps(
        json.loads(kiln.save_buffer(samples.dense(), "json")), indent=2, sort_keys=True
    )
    assert kiln.load_buffer(text.encode()) == samples.dense()


def test_programs_and_executables_pickle():
    program = samples.everything()
    assert pickle.loads(pickle.dumps(program)) == program
    executable = pickle.loads(pickle.dumps(kiln.compile(program, threads=3)))
    assert executable.threads == 3
    samples.assert_gives_everything(executable)


def test_a_graph_with_an_internal_operator_runs_but_is_not_saved():
    program = program_of(lambda x: ops.COPY(x + weight(3)), x=(3,))
    for thing in (program, kiln.compile(program)):
        with pytest.raises(kiln.UnsupportedError, match="'copy' is internal"):
            kiln.save_buffer(thing)


def test_every_portable_operator_has_a_name_in_the_format():
    defined = [*ops.SCALAR_OPS.values(), *(x for x in vars(ops).values() if isinstance(x, Op))]
    assert {op.name for op in defined} - INTERNAL_OPERATORS == vocabulary.OPERATORS.keys()


def classes_within(annotation):
    if not dataclasses.is_dataclass(annotation):
        return set().union(*map(classes_within, typing.get_args(annotation)))
    return {annotation}


def test_every_field_of_a_graph_is_saved():
    from tensorkiln.graph import Node
    from tensorkiln.symbolic import Condition

    restated = {Condition: {"is_index"}}  # from the nodes, by `Graph.with_own_requirements`
    for kind, saved in vocabulary.RECORDS.items():
        fields = {field.name for field in dataclasses.fields(kind) if field.init}
        assert set(saved) == fields - restated.get(kind, set())
        for annotation in typing.get_type_hints(kind).values():
            assert classes_within(annotation) <= {*vocabulary.RECORDS, Node}
    saved, inferred = {"op", "inputs", "attrs", "origins"}, {"dtype", "shape", "requires", "serial"}
    assert {field.name for field in dataclasses.fields(Node)} == saved | inferred


def test_every_class_in_an_image_is_saved():
    for kind in (Image, *images.RECORDS):
        for annotation in typing.get_type_hints(kind).values():
            assert classes_within(annotation) <= {*images.RECORDS, Encoded}
