"""Reads a sequence's tokens as a reply: text, up to any stop string, and calls to tools.

This is done by whoever reads the reply, and not between the scheduler's steps.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from tensorkiln.text.scheduler import Scheduler
from tensorkiln.text.sequence import FinishReason, Sequence
from tensorkiln.text.tokenizer import Detokenizer
from tensorkiln.text.tool_calls import ToolCall, ToolUse


@dataclass(frozen=True)
class Logprob:
    """A token's log probability before any penalty or temperature, and those of the likeliest."""

    token: int
    logprob: float
    top: dict[int, float]


@dataclass
class Reply:
    """Only what is new. `tokens` includes any that ended it, and `text` doesn't."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def extend(self, part: "Reply") -> None:
        self.text += part.text
        self.tokens += part.tokens
        self.logprobs += part.logprobs
        self.finish_reason, self.tool_calls = part.finish_reason, part.tool_calls
        self.prompt_tokens, self.cached_tokens = part.prompt_tokens, part.cached_tokens


class Lookout:
    """Passes text on until one of some strings appears, holding back what may be its start."""

    def __init__(self, strings: Collection[str]) -> None:
        self._strings, self._initials = strings, {x[0] for x in strings}
        self._longest = max(map(len, strings), default=0)
        self.held = ""
        self.is_found = False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if self.is_found:
            end = 0
        elif starts := [text.find(x) for x in self._strings if x in text]:
            self.is_found, end = True, min(starts)
        else:
            tail = range(max(len(text) - self._longest + 1, 0), len(text))
            candidates = (n for n in tail if text[n] in self._initials)
            begun = (n for n in candidates if any(x.startswith(text[n:]) for x in self._strings))
            end = next(begun, len(text))
        self.held = text[end:]
        return text[:end]


class CallReader:
    """Passes text on until calls to tools begin."""

    def __init__(self, tools: ToolUse) -> None:
        self._tools, self._lookout = tools, Lookout([tools.format.opening])
        self._lookout.is_found = tools.is_forced
        self._is_blank = True

    def add(self, piece: str) -> str:
        if self._is_blank and piece.strip():
            self._is_blank = False
            self._lookout.is_found |= self._tools.format.is_bare and piece.lstrip()[0] == "{"
        return self._lookout.add(piece)

    def finish(self, reply: Reply) -> None:
        """What doesn't parse as calls is text after all."""
        reply.tool_calls = self._tools.parse(self._lookout.held) if self._lookout.is_found else []
        if not reply.tool_calls:
            reply.text += self._lookout.held
        elif reply.finish_reason == "stop":
            reply.finish_reason = "tool_calls"


class Generation:
    """A request that is ready to start. One thread at a time may read it."""

    def __init__(
        self,
        scheduler: Scheduler,
        sequence: Sequence,
        detokenizer: Detokenizer,
        silent_tokens: Collection[int],
        stops: Collection[str],
        tools: ToolUse | None,
    ) -> None:
        self._scheduler, self._sequence, self._detokenizer = scheduler, sequence, detokenizer
        self._silent_tokens = silent_tokens
        self._stops = Lookout(stops) if stops else None
        self._calls = CallReader(tools) if tools else None
        self._position = sequence.prompt_length
        self.is_finished = False

    @property
    def may_call_tools(self) -> bool:
        return self._calls is not None

    def start(self, notify: Callable[[], object], is_streamed: bool) -> None:
        """`notify` is called, on another thread, when there is something to read."""
        self._sequence.notify = notify
        self._sequence.is_streamed = is_streamed or self._stops is not None
        self._scheduler.submit(self._sequence)

    def cancel(self) -> None:
        if not self._sequence.finish_reason:
            self._scheduler.cancel(self._sequence)

    def read(self) -> Reply | None:
        """The next token's part of the reply, if it is there yet. The last has a finish reason."""
        sequence, position = self._sequence, self._position
        if sequence.error:
            raise sequence.error
        if self.is_finished or position >= sequence.readable:
            return None
        token = sequence.tokens[position]
        self._position += 1
        reason = sequence.finish_reason if self._position == len(sequence.tokens) else None
        is_silent = token in self._silent_tokens or token in sequence.end_tokens
        text = "" if is_silent else self._detokenizer.add(token)
        if reason:
            text += self._detokenizer.flush()
        if self._stops:
            text = self._stops.add(text)
            if self._stops.is_found:
                reason = "stop"
                self.cancel()
            elif reason:
                text += self._stops.held
        part = Reply(self._calls.add(text) if self._calls else text, [token], reason)
        part.prompt_tokens, part.cached_tokens = sequence.prompt_length, sequence.reused
        if sequence.sampler.logprobs:
            tokens, values = sequence.sampler.logprobs[position - sequence.prompt_length]
            top = dict(zip(tokens[1:].tolist(), values[1:].tolist(), strict=True))
            part.logprobs = [Logprob(token, float(values[0]), top)]
        if reason and self._calls:
            self._calls.finish(part)
        self.is_finished = reason is not None
        return part
