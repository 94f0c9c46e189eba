"""A progress bar that appears only when there is a wait, and someone to see it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY_SECONDS = 1.0
FRAME_SECONDS = 0.1

# Two bars would draw over each other, so a thread that finds the terminal taken shows none.
_TERMINAL = threading.Lock()


@contextmanager
def progress_bar(stage: str) -> Iterator[Callable[[str, float], None]]:
    """Gives a function to call with the current stage and the share of the work that is done."""
    bar = _Bar(stage)
    if not _stderr_is_terminal() or not _TERMINAL.acquire(blocking=False):
        yield bar.update
        return
    try:
        bar.start()
        yield bar.update
    finally:
        _TERMINAL.release()
        bar.finish()


def _stderr_is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # a daemon's may be None, or closed
        return False


class _Bar(threading.Thread):
    """Draws from a thread of its own, since a stage may be one long call into LLVM."""

    def __init__(self, stage: str) -> None:
        super().__init__(name="tensorkiln progress", daemon=True)
        self._stage = stage
        self._share: float | None = None
        self._finished = threading.Event()

    def update(self, stage: str, share: float) -> None:
        self._stage, self._share = stage, share

    def finish(self) -> None:
        """Returns once the bar is off the screen."""
        self._finished.set()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        if self._finished.wait(DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

        label = TextColumn("{task.description}", markup=False)
        with Progress(
            *(SpinnerColumn(), label, BarColumn(), TaskProgressColumn()),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as display:
            task = display.add_task(self._stage, total=None)
            while not self._finished.wait(FRAME_SECONDS):
                total = None if self._share is None else 1
                display.update(task, description=self._stage, completed=self._share, total=total)
                display.refresh()
