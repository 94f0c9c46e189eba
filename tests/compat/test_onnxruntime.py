import queue
import subprocess
import sys

import numpy as np
import pytest
from cli.samples import DIGITS
from frontend.flows import parse
from frontend.models import assert_same, model, node, random, session_of, typed
from onnx import TensorProto, helper

import tensorkiln as kiln
from tensorkiln.compat import onnxruntime as ort
from tensorkiln.compat.onnxruntime.description import type_of
from tensorkiln.formats import images
from tensorkiln.frontend.onnx.element_types import dtype_of

FEEDS = {"a": np.float32([[1, -2], [3, 4]]), "b": np.float32([5, 6])}


def sample():
    """Nothing but their declarations says that "a" and "b" have one length."""
    nodes = [node("Mul", ["a", "scale"], ["y"]), node("Neg", ["b"], ["z"])]
    inputs = [typed("a", ["n", None]), typed("b", ["n"]), typed("scale", [1])]
    proto = model(nodes, inputs, ["y", "z"], scale=np.float32([2]))
    proto.graph.output[0].CopyFrom(typed("y", ["n", None]))
    proto.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    proto.producer_name, proto.doc_string, proto.graph.doc_string = "maker", "about", "inside"
    helper.set_model_props(proto, {"labels": "a,b"})
    return proto.SerializeToString()


@pytest.fixture(scope="module")
def session():
    return ort.InferenceSession(sample(), providers=[("CPUExecutionProvider", {"any": "1"})])


def described(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    metadata = session.get_modelmeta()
    return (
        [[(arg.name, arg.type, arg.shape) for arg in side] for side in sides],
        [getattr(metadata, name) for name in ort.ModelMetadata.__annotations__],
        session.get_providers(),
        session.get_provider_options(),
    )


def assert_describes_as_onnxruntime(source, configure=lambda options: None):
    import onnxruntime

    sessions = []
    for module in (ort, onnxruntime):
        configure(options := module.SessionOptions())
        sessions.append(module.InferenceSession(source, options, ["CPUExecutionProvider"]))
    assert described(sessions[0]) == described(sessions[1])
    return sessions


def test_it_describes_a_model_as_onnxruntime_does():
    assert_describes_as_onnxruntime(sample())
    assert_describes_as_onnxruntime(DIGITS / "digits.onnx")


def test_maps_and_strings():
    zipped = node("ZipMap", ["p"], ["y"], domain="ai.onnx.ml", classlabels_strings=["no", "yes"])
    inputs = [typed("p", [None, 2]), typed("s", [1], TensorProto.STRING)]
    proto = model([zipped, node("StringConcat", ["s", "s"], ["z"])], inputs, ["y", "z"])
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    row = helper.make_map_type_proto(TensorProto.STRING, typed("", []).type)
    proto.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(row))
    ours, _ = assert_describes_as_onnxruntime(proto.SerializeToString())
    rows, doubled = ours.run(None, {"p": [[0.25, 0.75]], "s": np.array(["ab"])})
    assert (rows, doubled.tolist()) == ([{"no": 0.25, "yes": 0.75}], ["abab"])


def test_overrides_pin_sizes():
    def configure(options):
        options.add_free_dimension_override_by_name("n", 2)
        options.add_free_dimension_override_by_name("unknown", 9)
        options.add_free_dimension_override_by_denotation("DATA_FEATURE", 2)

    configure(options := ort.SessionOptions())
    options.intra_op_num_threads = 3
    pinned = ort.InferenceSession(sample(), options)
    assert [arg.shape for arg in pinned.get_inputs()] == [[2, 2], [2]]
    assert pinned._variants.usual.threads == 3
    with pytest.raises(kiln.InputError, match="must be 2"):
        pinned.run(None, {"a": [[1, 2]], "b": [3]})


def test_outputs_come_in_the_order_asked_for(session):
    results = session.run(["z", "y"], {"a": [[1, 2]], "b": [3]})
    assert type(results) is list
    assert [x.tolist() for x in results] == [[-3], [[2, 4]]]
    assert len(session.run(["z"], FEEDS)) == 1
    assert len(session.run([], FEEDS)) == 2


def test_an_initializer_can_be_overridden(session):
    (y,) = session.run(["y"], FEEDS | {"scale": np.float32([10])})
    np.testing.assert_array_equal(y, 10 * FEEDS["a"])


def test_one_name_may_have_two_sizes_at_the_cost_of_one_compile(session):
    for length in (3, 5):
        (z,) = session.run(["z"], FEEDS | {"b": np.ones(length, np.float32)})
        assert z.tolist() == [-1] * length
    assert len(session._variants._compiled) == 2


def test_an_input_need_not_declare_its_rank():
    proto = model([node("Softmax", ["x"], ["y"])], [typed("x", None)])
    unranked = ort.InferenceSession(proto.SerializeToString())
    assert unranked.run(None, {"x": [1, 1]})[0].tolist() == [0.5, 0.5]
    assert unranked.run(None, {"x": [[1], [1]]})[0].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["yy"], FEEDS, "no output 'yy'"),
        (None, {"a": FEEDS["a"]}, "'b' is missing"),
        (None, FEEDS | {"b": np.ones(2)}, "float64"),
        (None, [FEEDS["a"]], "must be a dict"),
    ],
)
def test_bad_arguments(session, names, feeds, message):
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match=message):
        session.run(names, feeds)


def test_a_run_can_be_called_off(session):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(kiln.KilnError, match="terminate"):
        session.run(None, FEEDS, options)


def test_a_missing_provider_is_a_warning(session):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session.set_providers([("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert session.get_providers() == ort.get_available_providers()
    with pytest.raises(ValueError, match="a provider is"):
        session.set_providers([3])


def test_a_callback_gets_results_or_the_error(session):
    calls = queue.Queue()
    session.run_async(["z"], FEEDS, lambda *call: calls.put(call), "mine")
    (z,), data, error = calls.get(timeout=60)
    assert (z.tolist(), data, error) == ([-5, -6], "mine", "")
    session.run_async(None, {}, lambda *call: calls.put(call), None)
    assert "missing" in calls.get(timeout=60)[2]


def test_bound_buffers_are_used_in_place(session):
    a, y = ort.OrtValue.ortvalue_from_numpy(FEEDS["a"].copy()), np.zeros((2, 2), np.float32)
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", a)
    binding.bind_input("b", "cpu", 0, np.float32, [2], FEEDS["b"].ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.ctypes.data)
    a.update_inplace(np.ones((2, 2), np.float32))
    session.run_with_iobinding(binding)
    assert y.tolist() == [[2, 2], [2, 2]]
    assert binding.copy_outputs_to_cpu()[0].tolist() == [-5, -6]
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    with pytest.raises(kiln.DeviceError, match="cuda"):
        binding.bind_output("y", "cuda")


def test_a_library_gets_it_from_sys_modules():
    script = """
import importlib.util, sys
import tensorkiln.compat.onnxruntime
sys.modules["onnxruntime"] = tensorkiln.compat.onnxruntime

import numpy, onnxruntime
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

assert importlib.util.find_spec("onnxruntime") and InvalidArgument is tensorkiln.InputError
onnxruntime.disable_telemetry_events()
options = SessionOptions()
options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
(scores,) = InferenceSession("digits.onnx", options).run(None, {"images": numpy.load("images.npy")})
print((scores.argmax(1) == numpy.load("labels.npy")).mean())
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=DIGITS)) > 0.9


def assert_runs_like_onnxruntime(text, *runs, **weights):
    proto = parse(text, **weights)
    ours, theirs = ort.InferenceSession(proto.SerializeToString()), session_of(proto)
    for inputs in runs:
        feeds = {x.name: np.asarray(y) for x, y in zip(proto.graph.input, inputs, strict=True)}
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))
    return ours


@pytest.mark.parametrize(
    ("call", "lists"),
    [
        ("Reshape(x, s)", [[2, -1], [-1], [1, 0, 2, 3]]),
        ("Expand(x, s)", [[1], [2, 1, 1, 1]]),
        ("Unsqueeze(x, s)", [[0], [1, -1]]),
        ("Squeeze(x, s)", [[0], [0, 1]]),
        ("ReduceSum<keepdims = 0>(x, s)", [[2], [0, 2]]),
    ],
)
def test_a_list_of_any_length_may_decide_a_rank(call, lists):
    text = f"(float[a, b, c] x, int64[k] s) => (float[] y) {{ y = {call} }}"
    runs = [(random(1, 1, 6), each) for each in lists]
    session = assert_runs_like_onnxruntime(text, *runs, *runs)
    assert len(session._variants._compiled) == len(lists)


def test_one_free_length_may_hide_another():
    text = """(float[n] x, int64[k] s, int64[j] t) => (float[] y) {
        r = Reshape(x, s)  y = Reshape(r, t) }"""
    assert_runs_like_onnxruntime(text, (random(6), [2, 3], [6]), (random(8), [8], [2, 2, 2]))


def test_a_free_length_does_not_put_off_other_refusals():
    proto = parse("(float[n] x, int64[k] s) => (float[] y) { r = Reshape(x, s)  y = Unheard(r) }")
    with pytest.raises(kiln.UnsupportedError, match="Unheard"):
        ort.InferenceSession(proto.SerializeToString())


def test_an_empty_input_need_not_fit_what_it_is_joined_to():
    text = "(float[a, b] x, float[c, d] z) => (float[] y) { y = Concat<axis = 0>(x, z) }"
    runs = [(random(0, 5), random(2, 3)), (random(1, 3), random(2, 3))]
    session = assert_runs_like_onnxruntime(text, *runs)
    with pytest.raises(kiln.InputError, match="same sizes off axis 0"):
        session.run(None, {"x": random(1, 5), "z": random(2, 3)})


def test_any_computed_zero_in_a_shape_copies_the_size():
    text = "(float[a, b] x, float[c, d] z) => (float[] y) { s = Shape(z)  y = Reshape(x, s) }"
    assert_runs_like_onnxruntime(text, (random(2, 3), random(0, 3)), (random(2, 3), random(3, 2)))


@pytest.mark.parametrize("names", ["c, d", "a, d"])
@pytest.mark.parametrize(
    "call",
    [
        """If(go) <then_branch = t () => (float[] p) { p = Concat<axis = 0>(x, z) },
            else_branch = e () => (float[] q) { q = Identity(z) }>""",
        """Loop(two, go, x) <body = b (int64 i, bool c, float[] s) => (bool more, float[] t) {
            more = Identity(c)  t = Concat<axis = 0>(s, z) }>""",
    ],
)
def test_an_empty_input_need_not_fit_inside_a_subgraph(call, names):
    text = f"(float[a, b] x, float[{names}] z, bool go) => (float[] y) {{ y = {call} }}"
    session = assert_runs_like_onnxruntime(text, (random(0, 0), random(2, 3), True), two=2)
    with pytest.raises(kiln.InputError, match="same sizes off axis 0"):
        session.run(None, {"x": random(1, 5), "z": random(2, 3), "go": np.array(True)})


def test_a_computed_zero_copies_a_size_that_came_from_data():
    text = """(float[a, b] x, bool[a] keep, float[c] z) => (float[] y) {
        kept = Compress<axis = 0>(x, keep)  n = Shape(z)  s = Concat<axis = 0>(n, rest)
        y = Reshape(kept, s) }"""
    assert_runs_like_onnxruntime(text, (random(3, 4), [True, False, True], random(0)), rest=[-1])


def test_a_squeeze_in_a_loop_may_drop_a_free_axis():
    text = """(float[a, b] x, int64 n) => (float[] y) { y = Loop(n, go) <body =
        b (int64 i, bool c) => (bool more, float[] s) { more = Identity(c)  s = Squeeze(x) }> }"""
    assert_runs_like_onnxruntime(text, (random(2, 1), 2), (random(2, 3), 2), go=True)


def test_bad_data_compiles_nothing_more_when_no_size_is_free():
    text = "(float[6] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }"
    session = assert_runs_like_onnxruntime(text, (random(6), [2, 3]))
    with pytest.raises(kiln.InputError, match="must keep the size"):
        session.run(None, {"x": random(6), "s": np.array([2, 4])})
    assert len(session._variants._compiled) == 1


def test_a_warm_session_neither_parses_nor_compiles(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(sample())
    session = ort.InferenceSession(path)
    session.run(None, FEEDS | {"b": [1]})
    script = f"""if True:
        import sys, tensorkiln.compat.onnxruntime as ort
        session = ort.InferenceSession({str(path)!r})
        print(session.run(["z"], dict(a=[[1], [2]], b=[3]))[0], session.get_outputs())
        assert not {{"google.protobuf", "tensorkiln.compiler"}} & sys.modules.keys()"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert (printed, session._model_path) == (f"[-3.] {session.get_outputs()}\n", str(path))


def test_a_merged_decoder_is_compiled_once_with_its_names_untied():
    text = """(float[n] x, float[n] past, bool use) => (float[] y) { y = If(use) <
        then_branch = t () => (float[] p) { p = Neg(past) },
        else_branch = e () => (float[] q) { q = Abs(x) }> }"""
    runs = [(random(3), random(1), False), (random(1), random(4), True)]
    assert len(assert_runs_like_onnxruntime(text, *runs)._variants._compiled) == 1
    executable = kiln.compile(parse(text), share_dim_names=False)
    assert executable.run({"x": [1], "past": [2, 3], "use": True})[0].tolist() == [-2, -3]


@pytest.mark.parametrize("name", ["model.kiln", "model.onnx"])
def test_a_saved_file_opens_but_only_runs_its_code_by_that_name(tmp_path, monkeypatch, name):
    kiln.save(kiln.compile(sample()), tmp_path / name)
    loads, decode = [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda x: loads.append(x) or decode(x))
    session = ort.InferenceSession(tmp_path / name)
    assert session.run(["z"], FEEDS)[0].tolist() == [-5, -6]
    assert session.get_inputs()[1] == ort.NodeArg("b", "tensor(float)", ["n"])
    assert session.get_modelmeta().custom_metadata_map == {"labels": "a,b"}
    assert len(loads) == (name == "model.kiln")


def test_types_have_onnxs_names():
    for name, code in TensorProto.DataType.items():
        if not name.startswith(("UNDEFINED", "COMPLEX")):
            assert type_of(dtype_of(code)) == f"tensor({name.lower()})"
