import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import tensorkiln as kiln
from tensorkiln.ray import infer

BLOCKS, ROWS = 16, 128
WEIGHTS = np.random.default_rng(0).standard_normal((8, 3), np.float32)


def projection(batch):
    b = kiln.Builder()
    return kiln.compile(b.finish({"y": b.op.MatMul(b.input("x", "float32", (batch, 8)), WEIGHTS)}))


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def workers():
    return {x for x in psutil.Process().children(recursive=True) if "(Infer)" in title(x)}


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def test_rows_of_any_length_keep_their_order_and_their_other_columns(cluster):
    b = kiln.Builder()
    scaled = b.op.Mul(b.input("x", "int32", ("batch", "n")), b.input("scale", "int32", ()))
    rows = [{"id": str(n), "tokens": list(range(n % 4))} for n in range(30)]
    dataset = ray.data.from_arrow(pa.Table.from_pylist(rows))
    options = {"columns": {"x": "tokens"}, "constants": {"scale": np.int32(2)}, "workers": 1}
    got = infer(dataset, b.finish({"y": scaled}), **options).take_all()
    assert got == [row | {"y": [2 * n for n in row["tokens"]]} for row in rows]


def test_a_saved_model_with_a_fixed_batch_takes_rays_tensors(cluster, tmp_path):
    kiln.save(projection(4), tmp_path / "fixed.kiln")
    x = np.random.default_rng(1).standard_normal((11, 8), np.float32)
    dataset = infer(ray.data.from_numpy(x), tmp_path / "fixed.kiln", columns={"x": "data"})
    y = [row["y"] for row in dataset.take_all()]
    np.testing.assert_allclose(y, x @ WEIGHTS, atol=1e-5)


def test_mistakes_are_named(cluster):
    dataset = ray.data.range(3)
    with pytest.raises(kiln.InputError, match="'z'"):
        infer(dataset, projection("batch"), columns={"z": "id"})
    b = kiln.Builder()
    mixing = b.finish({"y": b.op.Softmax(b.input("id", "float32", ("batch",)), axis=0)})
    with pytest.raises(kiln.InputError, match="allow_row_mixing"):
        infer(dataset, mixing)
    with pytest.raises(Exception, match="needs a column 'x'"):
        infer(dataset, projection("batch")).take_all()
    gc.collect()  # the error's frames hold the worker, and so its core


@pytest.mark.parametrize("victim", ["worker", "node"])
def test_no_row_is_lost_or_doubled_when_one_is_killed(cluster, tmp_path, victim):
    executable = projection("batch")
    x = np.random.default_rng(2).standard_normal((BLOCKS * ROWS, 8), np.float32)
    pq.write_table(pa.table({"id": range(len(x)), "x": x.tolist()}), tmp_path / "in.parquet")
    gate, out = tmp_path / "gate", tmp_path / "out"

    def hold_second_half(table):
        (tmp_path / f"seen{table['id'][0]}").touch()
        while len(list(tmp_path.glob("seen*"))) > BLOCKS // 2 and not gate.exists():
            time.sleep(0.05)
        return table

    earlier = workers()
    source = ray.data.read_parquet(tmp_path / "in.parquet").repartition(
        target_num_rows_per_block=ROWS
    )
    alone = ray.data.TaskPoolStrategy(size=1)
    source = source.map_batches(hold_second_half, batch_format="pyarrow", compute=alone, num_cpus=0)
    dataset = infer(source, executable, workers=2, scheduling_strategy="SPREAD")
    with ThreadPoolExecutor(1) as threads:
        writing = threads.submit(dataset.write_parquet, out)
        try:
            second = cluster.second.all_processes["raylet"][0].process.pid
            wait_until(lambda: any(out.glob("*.parquet")) and len(workers() - earlier) == 2)
            (worker,) = (x for x in workers() - earlier if x.ppid() == second)
            worker.suspend()  # so that it dies with batches in hand
        finally:
            gate.touch()
        time.sleep(3)
        assert not writing.done()
        if victim == "node":
            cluster.remove_node(cluster.second, allow_graceful=False)
        if worker.is_running():
            worker.kill()
        writing.result(timeout=300)
    written = pq.read_table(out).sort_by("id")
    assert written["id"].to_pylist() == list(range(len(x)))
    assert written["y"].to_pylist() == executable.run({"x": x})["y"].tolist()
    assert written.schema.field("y").type == pa.list_(pa.float32(), 3)
