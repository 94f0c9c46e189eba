import pytest

pytest.register_assert_rewrite("serve.python.hosting")

from serve.python.hosting import Host  # noqa: E402


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.close()
