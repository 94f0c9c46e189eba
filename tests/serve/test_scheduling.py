import pytest

from tensorkiln.serve.model_config import ModelConfig
from tensorkiln.serve.protocol import Request
from tensorkiln.serve.scheduling import QueuePolicy


@pytest.mark.parametrize(
    ("asked", "level"), [(1, 1), (3, 3), (0, 2), (4, 2), (-1, 2), ("high", 2), (True, 2)]
)
def test_a_priority_that_is_no_level_gets_the_default(asked, level):
    config = ModelConfig(dynamic_batching={"priority_levels": 3, "default_priority_level": 2})
    request = Request({}, parameters={"priority": asked})
    QueuePolicy(config).admit(request, [request])
    assert request.priority == level
