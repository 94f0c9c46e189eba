import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from gpu_tools import need_compiler
from harness import assert_matches_interpreter, compiled, random
from lang.references import line_of

import tensorkiln as kiln
from tensorkiln import lang, ops
from tensorkiln.compiler import find_target


@lang.kernel
def summarize_rows(x, offset, sums, signs, counts):
    """A group for each row and plane. It has shuffles, shared memory, atomics and three outputs."""
    partial, thread = lang.shared(2, x.dtype), lang.local_id(0) + 16 * lang.local_id(1)
    plane, row, total = lang.group_id(1), lang.group_id(0), 0
    for i in range(thread, x.shape[2], 64):
        total += x[plane, row, i]
    for distance in (16, 8, 4, 2, 1):
        total += lang.shuffle_down(total, distance)
    if lang.lane_id() == 0:
        partial[thread // lang.wave_size()] = total
    lang.barrier()
    if thread == 0:
        sums[plane, row] = total = partial[0] + partial[1] + offset
        signs[plane, row] = total > 0
        lang.atomic_add(counts, int(total > 0), 1)


@lang.operator("test.Summary")
def summary(x, bias=None, *, offset=0.0):
    planes, rows, _ = x.shape
    sums, signs = lang.zeros((planes, rows), x.dtype), lang.zeros((planes, rows), bool)
    counts = lang.zeros(2, "int64")
    summarize_rows[(rows, planes), (16, 4)](x, offset, sums, signs, counts)
    return add(sums, bias) if bias else sums, signs, counts


add = lang.vectorize(lambda x, y: x + y)


@lang.kernel
def take(table, indices, count):
    i = lang.global_id(0)
    if i < count:
        if indices[i] == 99:
            lang.barrier()
        indices[i] = table[indices[i]]  # lookup


@lang.operator("test.Take")
def take_twice(indices):
    for _ in range(2):
        take[(indices.size + 31) // 32, 32](np.array([1, 2, 0]), indices, indices.size)
    return indices


def summary_model(**attributes):
    b = kiln.Builder()
    x = b.op.Transpose(b.op.Neg(b.input("x", "float32", ("n", "rows", 3))))
    sums, signs, counts = b.domain("test").Summary(x, outputs=3, **attributes)
    return b, {"sums": b.op.Relu(sums), "signs": signs, "counts": counts}


def program_of(op_type, dtype="int64"):
    b = kiln.Builder()
    x = b.input("x", dtype, ("n",))
    return b.finish({"y": getattr(b.domain("test"), op_type)(x), "again": b.op.Neg(x)})


def check_summary(results, x, offset):
    sums = offset - x.sum(0).T
    np.testing.assert_allclose(results["sums"], np.maximum(sums, 0), atol=1e-4)
    np.testing.assert_array_equal(results["signs"], sums > 0)
    assert results["counts"].tolist() == [(sums <= 0).sum(), (sums > 0).sum()]


@pytest.mark.parametrize("target", ["cpu", "sim", "sim:64"])
def test_a_kernel_runs_inside_a_model_at_any_size(target):
    b, outputs = summary_model(offset=0.5)
    model = compiled(b.finish(outputs)._graph, find_target(target))
    for shape in [(150, 100, 3), (0, 2, 3), (5, 0, 3)]:
        assert_matches_interpreter(model, x=random(*shape))
        check_summary(model.run(x=random(*shape)), random(*shape), 0.5)
    assert not model.executable._image.requests or target != "cpu"


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_writing_an_input_leaves_its_other_readers_the_old_values(target):
    x = np.arange(70) % 3
    y, again = kiln.compile(program_of("Take"), target=target).run({"x": x})
    np.testing.assert_array_equal([x, y, again], [np.arange(70) % 3, (x + 2) % 3, -x])


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_every_index_is_checked(target):
    executable = kiln.compile(program := program_of("Take"), target=target)
    place = line_of(take, "# lookup")
    for index in (3, -1, 1 << 40):
        with pytest.raises(kiln.InputError, match=f"Index {index} .*'table' at {place}"):
            executable.run({"x": [0, index]})
        with pytest.raises(kiln.InputError, match=f"index {index} .*{place}"):
            ops.interpret(program._graph, {"x": np.array([0, index])})
    with pytest.raises(kiln.KilnError, match="barrier"):
        executable.run({"x": [0, 99]})
    assert executable.run({"x": [0]})["y"] == 2


@pytest.mark.parametrize("target", ["amdgpu:gfx942", "cuda:sm_90"])
def test_it_compiles_for_gpus(target):
    need_compiler(find_target(target))
    b, outputs = summary_model()
    assert "launch" in kiln.compile(b.finish(outputs), target=target).assembly()


def test_a_saved_executable_needs_no_python_source(tmp_path):
    b, outputs = summary_model(offset=2.0)
    kiln.save(kiln.compile(b.finish(outputs)), tmp_path / "model.kiln")
    script = """if True:
        import sys, numpy as np, tensorkiln as kiln
        for recompile in (False, True):
            executable = kiln.load(sys.argv[1], recompile=recompile)
            print(executable.run({"x": -np.ones((70, 1, 3), "f")})["sums"].sum())
        assert "tensorkiln.lang" not in sys.modules"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.kiln"])
    assert output.split() == [b"216.0"] * 2


@pytest.mark.parametrize("format", ["msgpack", "json"])
def test_programs_compare_by_what_their_kernels_do(format):
    programs = []
    for kernel in (lambda x, y: x - y, lambda x, y: y - x):

        def f(x, y, out, function=kernel):
            out[0] = function(x[0], y[0])

        @lang.operator("test.Sub")
        def subtract(x):
            lang.kernel(f)[1, 1](x, add(x, 1), out := lang.zeros(1, x.dtype))
            return out

        programs.append(program_of("Sub"))
    assert kiln.load_buffer(kiln.save_buffer(programs[0], format)) == programs[0] != programs[1]


def test_the_cache_never_serves_an_operators_old_meaning():
    for factor in (2, 3):
        lang.operator("test.Scale")(lang.vectorize(lambda x, *, by=factor: x * by))
        b = kiln.Builder()
        model = b.to_onnx({"y": b.domain("test").Scale(b.input("x", "float32", (1,)))})
        assert kiln.compile(model.SerializeToString()).run({"x": [5]})["y"] == 5 * factor


def test_attributes_and_names_are_checked():
    with pytest.raises(kiln.UnsupportedError, match="the attribute 'ofset'"):
        summary_model(ofset=1.0)
    for name in ("Relu", "com.microsoft.Gelu", "ai.onnx.ml.Scaler"):
        with pytest.raises(ValueError, match="your own domain"):
            lang.operator(name)


def damaged(procedure):
    """Each could reach outside an array, were it compiled."""
    replace, (branch,) = dataclasses.replace, procedure.body.steps
    inner = branch.blocks[0]
    load, store = inner.steps[0], inner.steps[-1]
    for steps in (
        (replace(store, operands=store.operands[:1] + store.operands[2:]),),
        (replace(load, operands=(procedure.parameters[2], *load.operands[1:])),),
        (replace(load, results=procedure.arrays[0].shape), *inner.steps[1:]),
        (replace(load, operands=(load.operands[0], load.operands[0])), *inner.steps[1:]),
        (replace(load, action="call"), *inner.steps[1:]),
        inner.steps[1:],
    ):
        yield replace(procedure, body=replace(inner, steps=steps))
    first, second = procedure.arrays
    yield replace(procedure, arrays=(replace(first, shape=(ops.constant(1 << 40),)), second))
    yield replace(procedure, arrays=(replace(first, space="shared"), second))
    yield replace(procedure, group=(4096, 1, 1))


def test_a_files_kernel_must_obey_the_type_rules():
    node = next(x for x in program_of("Take")._graph.nodes if x.op is ops.LAUNCH)
    for procedure in damaged(node.attrs["procedure"]):
        with pytest.raises(kiln.ModelError, match="has a bad"):
            ops.LAUNCH(*node.inputs, **{**node.attrs, "procedure": procedure})
    with pytest.raises(kiln.ModelError, match="doesn't fit"):
        ops.LAUNCH(*node.inputs, **{**node.attrs, "shapes": ((2, 3),)})


def test_idle_lanes_read_nothing_past_an_operand(monkeypatch):
    monkeypatch.setenv("KILN_CHECKED", "1")
    b, outputs = summary_model(offset=0.5)
    x = random(7, 10, 3)
    check_summary(kiln.compile(b.finish(outputs)).run({"x": x}), x, 0.5)
