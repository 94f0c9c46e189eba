"""Packs the texts of any number of callers into an encoder's steps, end to end."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorkiln.api import Executable
from tensorkiln.dtypes import Array
from tensorkiln.ops import PAGE_TOKENS
from tensorkiln.text.worker import Worker

# Enough rows that each weight is reused well, and few enough that activations stay in the caches.
STEP_TOKENS = 1024


class Encoded(NamedTuple):
    """A text's tokens. Without `type_ids`, all are of type 0."""

    ids: Sequence[int]
    type_ids: Sequence[int] | None = None


class _Job:
    """`settings` are further inputs of the graph, each a number that holds for all these texts."""

    def __init__(self, texts: Sequence[Encoded], width: int, settings: Mapping[str, int]) -> None:
        self.texts, self.settings = texts, settings
        self.rows = np.empty((len(texts), width), np.float32)
        self.taken = 0
        self.future: Future[Array] = Future()


class Packer:
    """Jobs take turns, a text at a time, so a small one doesn't wait for thousands of texts.

    If the executable is only a head, it also takes the `results` of an exported encoder.
    """

    def __init__(
        self, executable: Executable, results: Callable[[Mapping[str, Array]], Array] | None = None
    ) -> None:
        self._executable, self._results = executable, results
        self.width = int(executable.outputs[0].shape[1])
        self.prompt_tokens = 0
        self._names = [spec.name for spec in executable.inputs]
        self._jobs: deque[_Job] = deque()
        self._step_texts: list[tuple[_Job, int]] = []
        self._worker = Worker("tensorkiln encoder", self._step, self._fail_all)

    def submit(self, texts: Sequence[Encoded], **settings: int) -> Future[Array]:
        """The future gives a row for each text. Cancelling it drops those that haven't begun."""
        job = _Job(texts, self.width, settings)
        if texts:
            self._worker.wake(lambda: self._jobs.append(job))
        else:
            job.future.set_result(job.rows)
        return job.future

    def close(self) -> None:
        self._worker.close()

    def _step(self) -> bool:
        self._step_texts = taken = []
        count = 0
        while self._jobs and count < STEP_TOKENS:
            if (job := self._jobs.popleft()).future.cancelled():
                continue
            taken.append((job, job.taken))
            count += len(job.texts[job.taken].ids)
            job.taken += 1
            if job.taken < len(job.texts):
                self._jobs.append(job)
        if not taken:
            return False
        inputs = packed([job.texts[number] for job, number in taken])
        for name in taken[0][0].settings:
            inputs[name] = np.array([job.settings[name] for job, _ in taken], np.int32)
        if self._results:
            inputs["results"] = self._results(inputs)
        (rows,) = self._executable.run({name: inputs[name] for name in self._names})
        self.prompt_tokens += count
        for (job, number), row in zip(taken, rows, strict=True):
            job.rows[number] = row
            if number == len(job.texts) - 1:
                with suppress(InvalidStateError):  # it was cancelled meanwhile
                    job.future.set_result(job.rows)
        return True

    def _fail_all(self, error: Exception) -> None:
        jobs = [job for job, _ in self._step_texts]
        self._step_texts = []
        while self._jobs:
            jobs.append(self._jobs.popleft())
        for job in jobs:
            with suppress(InvalidStateError):
                job.future.set_exception(error)


def packed(texts: Sequence[Encoded]) -> dict[str, Array]:
    """The inputs of `frontend.transformer.encoder`. Spare slots repeat their text's last token."""
    lengths = np.array([len(text.ids) for text in texts])
    firsts = lengths.cumsum() - lengths
    sequences = np.arange(len(texts)).repeat(lengths)
    page_counts = -(-lengths // PAGE_TOKENS)
    first_pages = page_counts.cumsum() - page_counts
    owners = np.arange(len(texts)).repeat(page_counts)[:, None]
    slots = np.arange(owners.size * PAGE_TOKENS).reshape(-1, PAGE_TOKENS)
    places = np.minimum(slots - first_pages[owners] * PAGE_TOKENS, lengths[owners] - 1)
    inputs = {
        "tokens": np.concatenate([text.ids for text in texts]),
        "token_types": np.concatenate([x.type_ids or np.zeros(len(x.ids), int) for x in texts]),
        "positions": np.arange(len(sequences)) - firsts[sequences],
        "sequences": sequences,
        "firsts": firsts,
        "lengths": lengths,
        "page_tokens": firsts[owners] + places,
        "page_table": np.minimum(
            first_pages[:, None] + np.arange(page_counts.max()), len(slots) - 1
        ),
    }
    return {name: values.astype(np.int32) for name, values in inputs.items()}
