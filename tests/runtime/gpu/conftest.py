import pytest
from fake_gpus import faking


@pytest.fixture(params=["sim", "cuda", "amdgpu"])
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def gpus(request, tmp_path_factory):
    """The fake devices of the test's `kind`, if it has one."""
    kind = request.getfixturevalue("kind") if "kind" in request.fixturenames else None
    with faking(kind, tmp_path_factory) as gpus:
        yield gpus
