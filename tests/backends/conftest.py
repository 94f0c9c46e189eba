import pytest
from harness import SCHEDULES


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_schedule: names a CPU's schedule as its target")


def pytest_itemcollected(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value in SCHEDULES for value in parameters):
        item.add_marker(pytest.mark.cpu_schedule)
