"""Continuous batching: each step takes one token of every reply, and a chunk of new prompts."""

import time
from collections import deque
from collections.abc import Callable

from tensorkiln.errors import KilnError
from tensorkiln.ops import PAGE_TOKENS
from tensorkiln.text.pages import Pages, prefix_key
from tensorkiln.text.sequence import Chunk, FinishReason, LanguageModel, Sequence
from tensorkiln.text.worker import Worker

MAX_RUNNING = 64
# The prompt tokens of one step. Products are at full speed well below either figure, and replies
# that are under way wait for the whole step.
PREFILL_TOKENS, PREFILL_TOKENS_BESIDE_REPLIES = 512, 128
# Waking a reader takes a core from the step in flight, so tokens that come faster go in groups.
STREAM_SECONDS = 0.015


class Rate:
    """Events a second, over the last few seconds."""

    SECONDS = 5

    def __init__(self) -> None:
        self._counts: deque[list[int]] = deque(maxlen=self.SECONDS + 1)  # with each one's second

    def add(self, count: int) -> None:
        now = int(time.monotonic())
        if not self._counts or self._counts[-1][0] != now:
            self._counts.append([now, 0])
        self._counts[-1][1] += count

    def per_second(self) -> float:
        now = time.monotonic()
        start = int(now) - self.SECONDS
        return sum(count for second, count in list(self._counts) if second >= start) / (now - start)


class Scheduler:
    """When pages run out, the newest sequence gives its own up, and is computed again later.

    That changes nothing in its reply, since a token's logits don't depend on the step it is in.
    """

    def __init__(self, model: LanguageModel, pages: Pages) -> None:
        self.model, self.pages = model, pages
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.prompt_tokens = self.reused_tokens = self.generated_tokens = self.preemptions = 0
        self.page_bytes, self.rate = model.token_bytes * PAGE_TOKENS, Rate()
        self.on_first_token: Callable[[float], object] = lambda seconds: None
        self._arrivals: deque[Sequence] = deque()
        self._has_cancellations = False
        self._worker = Worker("tensorkiln generator", self._step, self._fail_all)

    def submit(self, sequence: Sequence) -> None:
        sequence.submitted_at = time.perf_counter()
        self._worker.wake(lambda: self._arrivals.append(sequence))

    def cancel(self, sequence: Sequence) -> None:
        """It leaves before the next step."""
        sequence.is_cancelled = True
        self._has_cancellations = True

    def close(self) -> None:
        self._worker.close()

    def _step(self) -> bool:
        # The flag is read first, since a sequence may arrive and be cancelled in between.
        if has_cancellations := self._has_cancellations:
            self._has_cancellations = False
        while self._arrivals:
            self.waiting.append(self._arrivals.popleft())
        if has_cancellations:
            for sequence in (*self.running, *self.waiting):
                if sequence.is_cancelled:
                    self._finish(sequence, "stop")
        self._grow()
        while self.waiting and len(self.running) < MAX_RUNNING and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        if not self.running:
            return False
        chunks = self._chunks()
        logits, likeliest = self.model.step(chunks)
        self.rate.add(len(likeliest))
        row = 0
        for sequence, size in chunks:
            sequence.computed += size
            if sequence.computed % PAGE_TOKENS < size and self.model.shares_pages:
                self._publish(sequence, size)
            if not sequence.pending:
                try:
                    token = sequence.sampler.choose(logits[row], likeliest[row])
                except KilnError as error:  # one request's grammar mustn't fail the others
                    self._finish(sequence, error)
                else:
                    self._append(sequence, token)
                row += 1
        return True

    def _grow(self) -> None:
        """Gives each running sequence a place for its newest token."""
        for sequence in [x for x in self.running if len(x.tokens) > len(x.pages) * PAGE_TOKENS]:
            while sequence.pages and not self.pages.available:
                self.preemptions += 1
                self._restart(self.running[-1])
            if sequence.pages:
                sequence.pages.append(self.pages.take())

    def _admit(self, sequence: Sequence) -> bool:
        """It needs pages for all its tokens, and leaves one for each reply that is under way."""
        keys = self._reusable_keys(sequence)
        needed = -(-len(sequence.tokens) // PAGE_TOKENS)
        if needed - self.pages.held_of(keys) + len(self.running) > self.pages.available:
            return False
        self._reuse_prefix(sequence)
        sequence.pages.extend(self.pages.take() for _ in range(needed - len(sequence.pages)))
        return True

    def _chunks(self) -> list[Chunk]:
        chunks = [Chunk(x, 1) for x in self.running if x.pending == 1]
        if len(chunks) == len(self.running):
            return chunks
        budget = PREFILL_TOKENS_BESIDE_REPLIES if chunks else PREFILL_TOKENS
        prompts = [x for x in self.running if x.pending > 1]
        for sequence in prompts:
            self._reuse_prefix(sequence)
        # Short prompts go first, but the oldest is sure of a share, so that it can't starve.
        reserved = budget // 4
        for sequence in sorted(prompts, key=lambda x: x.pending):
            reserved *= sequence is not prompts[0]
            if budget > reserved:
                chunks.append(Chunk(sequence, self.model.chunk_size(sequence, budget - reserved)))
                budget -= chunks[-1].size
        return chunks

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Also takes the pages that others have filled since the sequence was admitted."""
        keys = self._reusable_keys(sequence)
        for number in range(sequence.computed // PAGE_TOKENS, len(keys)):
            if (page := self.pages.share(keys[number])) is None:
                break
            self.pages.release(sequence.pages[number : number + 1])
            del sequence.pages[number : number + 1]
            sequence.pages.insert(number, page)
            end = (number + 1) * PAGE_TOKENS
            if len(sequence.tokens) == sequence.prompt_length:
                sequence.reused = min(sequence.reused + end - sequence.computed, end)
            sequence.computed = end

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        """The last token is always computed, for its logits."""
        count = (len(sequence.tokens) - 1) // PAGE_TOKENS if self.model.shares_pages else 0
        return self._keys(sequence, count)[:count]

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        keys, tokens, limit = sequence.page_keys, sequence.tokens, self.model.long_after
        root = b"long" if limit and len(tokens) > limit else b""
        for start in range(len(keys) * PAGE_TOKENS, count * PAGE_TOKENS, PAGE_TOKENS):
            keys.append(prefix_key(keys[-1] if keys else root, tokens[start : start + PAGE_TOKENS]))
        return keys

    def _publish(self, sequence: Sequence, size: int) -> None:
        """Offers others the pages that the last `size` tokens have filled."""
        full = sequence.computed // PAGE_TOKENS
        keys = self._keys(sequence, full)
        for number in range((sequence.computed - size) // PAGE_TOKENS, full):
            self.pages.publish(sequence.pages[number], keys[number])

    def _append(self, sequence: Sequence, token: int) -> None:
        if len(sequence.tokens) == sequence.prompt_length:
            self.prompt_tokens += sequence.prompt_length
            self.reused_tokens += sequence.reused
            self.on_first_token(time.perf_counter() - sequence.submitted_at)
        self.generated_tokens += 1
        sequence.tokens.append(token)
        if token in sequence.end_tokens or sequence.sampler.is_complete:
            self._finish(sequence, "stop")
        elif len(sequence.tokens) == sequence.max_length:
            self._finish(sequence, "length")
        else:
            sequence.readable += 1
            if len(sequence.tokens) - 1 == self.model.long_after:
                self._restart(sequence)
            now = time.perf_counter()
            if sequence.is_streamed and now - sequence.notified_at >= STREAM_SECONDS:
                sequence.notified_at = now
                sequence.notify()

    def _restart(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        sequence.notify()  # it may wait long, with tokens that its reader hasn't heard of

    def _release(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pages.release(sequence.pages)
        self.model.forget(sequence)
        del sequence.pages[:], sequence.page_keys[:]
        sequence.computed = 0

    def _finish(self, sequence: Sequence, outcome: FinishReason | Exception) -> None:
        self._release(sequence)
        sequence.sampler.release()
        if isinstance(outcome, Exception):
            sequence.error = outcome
        else:
            sequence.finish_reason = outcome
            sequence.readable = len(sequence.tokens)
        sequence.notify()

    def _fail_all(self, error: Exception) -> None:
        while self._arrivals:
            self.waiting.append(self._arrivals.popleft())
        for sequence in (*self.running, *self.waiting):
            self._finish(sequence, error)
