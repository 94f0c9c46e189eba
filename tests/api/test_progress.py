import io
import sys
import threading
import time

import pytest

from tensorkiln.api import progress
from tensorkiln.api.progress import progress_bar

SHOW_CURSOR = "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, text):
        deadline = time.monotonic() + 60
        while text not in self.getvalue():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def open_terminal(monkeypatch):
    def open_(patience):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(progress, "DELAY_SECONDS", patience)
        monkeypatch.setattr(sys, "stderr", Terminal())
        return sys.stderr

    return open_


def test_a_short_wait_shows_nothing(open_terminal):
    terminal = open_terminal(patience=600)
    with progress_bar("Working") as report:
        report("Still working", 0.5)
    assert terminal.getvalue() == ""


def test_a_long_wait_shows_its_stage_and_share(open_terminal):
    terminal = open_terminal(patience=0)
    with progress_bar("Working") as report:
        terminal.wait_for("Working")
        report("Fetching [/b].onnx", 0.5)
        terminal.wait_for("50%")
    assert "Fetching [/b].onnx" in terminal.getvalue()


def test_an_error_takes_the_bar_down(open_terminal):
    terminal = open_terminal(patience=0)
    with pytest.raises(KeyError), progress_bar("Working"):
        terminal.wait_for("Working")
        raise KeyError
    assert SHOW_CURSOR in terminal.getvalue()


@pytest.mark.parametrize("stderr", [io.StringIO(), None])
def test_without_a_terminal_nothing_is_started(monkeypatch, stderr):
    monkeypatch.setattr(sys, "stderr", stderr)
    threads = set(threading.enumerate())
    with progress_bar("Working"):
        assert set(threading.enumerate()) <= threads
