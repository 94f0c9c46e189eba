"""What a ragged batch tells its model."""

import numpy as np
import pytest

from tensorkiln.runtime.runner.queue import Request
from tensorkiln.serve.collation import Collator
from tensorkiln.serve.model_config import ModelConfig


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ELEMENT_COUNT", [3, 4]),
        ("ACCUMULATED_ELEMENT_COUNT", [3, 7]),
        ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 3, 7]),
        ("MAX_ELEMENT_COUNT_AS_SHAPE", [0, 0, 0, 0]),
        ("ITEM_SHAPE", [[3], [2], [2]]),
        ("ITEM_SHAPE_FLATTEN", [3, 2, 2]),
    ],
)
def test_each_kind_of_batch_input(kind, expected):
    rule = {"kind": f"BATCH_{kind}", "target_name": ["about"], "source_input": ["x"]}
    config = ModelConfig(
        input=[{"name": "x", "allow_ragged_batch": True}],
        batch_input=[rule | {"data_type": "TYPE_INT32"}],
    )
    given = {}

    def run(batch):
        given.update(batch[0].payload)
        batch[0].succeed({"y": np.arange(3)})

    collator = Collator(config, {}, (), Request)
    batch = [collator.request({"x": np.ones(shape)}, shape[0]) for shape in [(1, 3), (2, 2)]]
    collator.execute(run, batch)
    assert batch[0].key == batch[1].key and given["x"].shape == (7,)
    np.testing.assert_array_equal(given["about"], np.int32(expected), strict=True)
    assert [request.result()["y"].tolist() for request in batch] == [[0], [1, 2]]
