import pytest
from text_models import write_llama

from tensorkiln import text


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def generator(llama):
    """Each test's has an empty cache, but only the first is compiled."""
    with text.Generator(llama, threads=1) as model:
        yield model
