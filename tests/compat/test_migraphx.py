import array

import numpy as np
import onnx
import pytest
from cli.samples import make_model

import tensorkiln as kiln
import tensorkiln.compat.migraphx as migraphx

MODEL = """(float[batch, ?] x, float scale) => (float[batch, ?] y, float total) {
    y = Mul(x, scale)
    total = ReduceSum<keepdims=0>(y) }"""


@pytest.fixture
def path(tmp_path):
    onnx.save(make_model(MODEL), tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_a_script_parses_compiles_and_runs(path):
    p = migraphx.parse_onnx(path, map_input_dims={"x": [2, 3]})
    shapes = [migraphx.shape(type="float", lens=[2, 3]), migraphx.shape()]
    assert p.get_parameter_names() == ["x", "scale"]
    assert p.get_output_shapes() == shapes and not p.is_compiled()
    p.compile(migraphx.get_target("ref"), offload_copy=True)
    assert p.get_output_shapes() == shapes and p.is_compiled()

    params = {name: migraphx.generate_argument(s) for name, s in p.get_parameter_shapes().items()}
    y, total = p.run(params)
    assert [y.get_shape(), total.get_shape()] == shapes
    assert y == migraphx.argument(params["x"] * params["scale"]) == p.run(params)[0]
    assert np.allclose(total.tolist(), [np.array(y).sum()]) and type(np.array(y)) is np.ndarray


def test_open_sizes_are_one_unless_they_are_given(path):
    def lens(**options):
        return migraphx.parse_onnx(path, **options).get_output_shapes()[0].lens()

    assert [lens(), lens(default_dim_value=4)] == [[1, 1], [4, 4]]
    assert lens(dim_params={"batch": migraphx.dynamic_dimension(5, 5)}) == [5, 1]


def test_dynamic_dimensions_survive_saving(path):
    dims = [migraphx.shape.dynamic_dimension(1, 4), migraphx.shape.dynamic_dimension(3, 3)]
    p = migraphx.parse_onnx(path, map_dyn_input_dims={"x": dims})
    p = migraphx.load_buffer(migraphx.save_buffer(p))
    assert p.get_parameter_shapes()["x"] == migraphx.shape(type="float", dyn_dims=dims)
    for rows in (1, 4):
        given = {"x": np.ones((rows, 3), np.float32), "scale": np.float32(2)}
        assert p.run(given)[1].tolist() == [6 * rows]


@pytest.mark.parametrize("format", ["msgpack", "json"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_program_is_saved_and_loaded(path, tmp_path, format, is_compiled):
    p = migraphx.parse_onnx(path)
    if is_compiled:
        p.compile(migraphx.get_target("ref"))
    migraphx.save(p, tmp_path / "model.mxr", format=format)
    loaded = migraphx.load(tmp_path / "model.mxr", format=format)
    assert loaded.is_compiled() == is_compiled and "mul" in str(loaded)
    assert loaded.sort() == p.sort() != migraphx.parse_onnx(path, default_dim_value=2)


def test_an_argument_views_any_buffer_and_is_one(tmp_path):
    data = array.array("f", [1, 2, 3, 4])
    arg = migraphx.argument(memoryview(data).cast("B").cast("f", [2, 2]))
    assert (arg.tolist(), arg.data_ptr()) == ([1, 2, 3, 4], data.buffer_info()[0])
    assert memoryview(arg).tolist() == [[1, 2], [3, 4]] and str(arg) == "1., 2., 3., 4."
    assert arg != migraphx.argument(data) and migraphx.argument(b"ab").tolist() == [97, 98]
    assert migraphx.argument_from_pointer(arg.get_shape(), arg.data_ptr()) == arg
    migraphx.argument.save(arg, tmp_path / "arg")
    assert (migraphx.argument.load(tmp_path / "arg") == arg) is True
    with pytest.raises(kiln.FormatError, match="not a program"):
        migraphx.load(tmp_path / "arg")


def test_shapes_describe_layouts():
    turned = migraphx.argument(np.zeros((2, 3), np.int64).T).get_shape()
    assert str(turned) == "int64_type, {3, 2}, {1, 3}"
    assert (turned.packed(), turned.transposed(), turned.standard()) == (True, True, False)
    assert turned.type() == migraphx.shape.type_t.int64_type
    spread = migraphx.shape(type="half_type", lens=[4, 3], strides=[0, 1])
    assert (spread.broadcasted(), spread.elements(), spread.bytes()) == (True, 12, 6)
    assert migraphx.generate_argument(spread).get_shape() == spread
    with pytest.raises(kiln.InputError, match="no type 'quad'"):
        migraphx.shape(type="quad")


def test_arguments_are_generated_filled_and_created():
    s = migraphx.shape(type="int8", lens=[2, 2])
    assert migraphx.generate_argument(s) == migraphx.generate_argument(s, 0)
    assert migraphx.generate_argument(s) != migraphx.generate_argument(s, 1)
    assert migraphx.fill_argument(s, 7) == migraphx.create_argument(s, [7] * 4)
    with pytest.raises(kiln.InputError, match="takes 4 values"):
        migraphx.create_argument(s, [1])


@pytest.mark.parametrize("mode", ["fp16", "bf16", "int8"])
def test_a_program_is_quantized_in_place(mode):
    b = kiln.Builder()
    weights = b.constant(np.random.default_rng(0).standard_normal((128, 128), np.float32))
    model = b.to_onnx({"y": b.op.MatMul(b.input("x", "float32", ("n", 128)), weights)})
    original = migraphx.parse_onnx_buffer(model.SerializeToString())
    p, params = original.clone(), {"x": migraphx.generate_argument(migraphx.shape(lens=[1, 128]))}
    extras = (migraphx.get_target("ref"), [params]) if mode == "int8" else ()
    getattr(migraphx, f"quantize_{mode}")(p, *extras)
    assert len(migraphx.save_buffer(p)) < 0.6 * len(migraphx.save_buffer(original))
    error = np.abs(p.run(params)[0] - original.run(params)[0]).max()
    assert 0 < error < 0.02 * np.abs(original.run(params)[0]).max()


@pytest.mark.parametrize("name", ["int64", "int64_t", "int64_type"])
def test_a_type_has_several_spellings(name):
    assert migraphx.shape(type=name).type_string() == "int64_type"


def test_a_dynamic_dimension_is_fixed_at_zero_by_default():
    assert migraphx.shape.dynamic_dimension() == migraphx.shape.dynamic_dimension(0, 0)


def test_given_sizes_override_those_that_the_model_fixes():
    data = make_model("(float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }").SerializeToString()
    p = migraphx.parse_onnx_buffer(data, map_input_dims={"x": [4, 3]})
    assert p.get_output_shapes()[0].lens() == [4, 3]
    (y,) = p.run({"x": np.ones((4, 3), np.float32), "unused": np.ones(1)})
    assert y.tolist() == [-1] * 12


def test_a_saved_argument_keeps_its_strides(tmp_path):
    transposed = migraphx.argument(np.arange(6).reshape(2, 3).T)
    migraphx.argument.save(transposed, tmp_path / "a.msgpack")
    loaded = migraphx.argument.load(tmp_path / "a.msgpack")
    assert loaded == transposed and loaded.get_shape() == transposed.get_shape()


def test_a_permutation_orders_the_axes_in_memory():
    channels_last = migraphx.shape(lens=[2, 3, 4, 5], permutation=[0, 2, 3, 1])
    assert (channels_last.lens(), channels_last.strides()) == ([2, 3, 4, 5], [60, 1, 15, 3])
    with pytest.raises(kiln.InputError, match="no permutation"):
        migraphx.shape(lens=[2, 3], permutation=[0, 0])


def test_arguments_may_go_to_the_gpu_and_back(path):
    p = migraphx.parse_onnx(path)
    params = {name: migraphx.allocate_gpu(s) for name, s in p.get_parameter_shapes().items()}
    params["x"] = migraphx.to_gpu(np.float32([[3]]))
    params["scale"][...] = 2
    assert migraphx.from_gpu(p.run(params)[0]).tolist() == [6]


def test_what_is_lacking_fails_by_name(path):
    uses = {
        "program()": migraphx.program,
        "module": migraphx.module,
        "op": lambda: migraphx.op("pooling", mode=migraphx.op.pooling_mode.max),
        "parse_tf": lambda: migraphx.parse_tf("model.pb"),
        "program.get_main_module": migraphx.parse_onnx(path).get_main_module,
    }
    for name, use in uses.items():
        with pytest.raises(kiln.UnsupportedError) as refusal:
            use()
        assert f"migraphx.{name} " in str(refusal.value)
