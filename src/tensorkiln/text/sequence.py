"""A request, as the scheduler and the models see it."""

from array import array
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple, Protocol

from tensorkiln.api import Executable
from tensorkiln.dtypes import Array
from tensorkiln.text.sampler import Sampler

FinishReason = Literal["stop", "length", "tool_calls"]


class Sequence:
    """Only the scheduler's thread writes to it, except that any thread may set `is_cancelled`.

    It never waits for its reader. Its tokens just add up, and the context's length bounds them.
    """

    def __init__(
        self, prompt: list[int], max_length: int, end_tokens: Collection[int], sampler: Sampler
    ) -> None:
        self.tokens, self.prompt_length, self.max_length = list(prompt), len(prompt), max_length
        self.end_tokens, self.sampler = end_tokens, sampler
        self.readable = len(prompt)  # goes up only once it is known whether a token is the last
        self.computed = 0  # how many of the tokens are in the cache
        self.reused = 0  # how many of the prompt's were found there
        self.pages = array("i")
        self.page_keys: list[bytes] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.is_cancelled = False
        self.submitted_at = self.notified_at = 0.0
        self.notify: Callable[[], object] = lambda: None  # called when it ends
        self.is_streamed = False  # and then as its tokens come too

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Chunk(NamedTuple):
    """The next tokens of a sequence, which one step takes in."""

    sequence: Sequence
    size: int


class LanguageModel(Protocol):
    executable: Executable
    vocabulary: int
    context_length: int
    token_bytes: int  # of the cache
    shares_pages: bool
    long_after: int | None  # a longer sequence's keys all differ from a shorter one's

    def allocate(self, pages: int) -> None: ...

    def chunk_size(self, sequence: Sequence, budget: int) -> int:
        """How many of its pending tokens a step should take in."""

    def step(self, chunks: list[Chunk]) -> tuple[Array | list[Array], list[int]]:
        """Logits and their likeliest token, for each chunk that reaches its sequence's end."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has given up its pages."""
