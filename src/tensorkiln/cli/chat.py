"""`kiln chat`."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tensorkiln as kiln
from tensorkiln.cli.console import complain, say_piece
from tensorkiln.cli.options import Threads

if TYPE_CHECKING:
    from tensorkiln.text import Generator


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


def chat(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A model's folder, or hf://OWNER/REPO[@REVISION]."),
    ],
    quantize: Annotated[str | None, _option("--quantize", "MODE", "Such as w8a8 or w4a8.")] = None,
    prompt: Annotated[str | None, _option("--prompt", "TEXT", "Answer this, and exit.")] = None,
    system: Annotated[str | None, _option("--system", "TEXT", "The system message.")] = None,
    max_tokens: Annotated[int | None, _option("--max-tokens", "N", "For each answer.")] = None,
    temperature: Annotated[
        float | None, _option("--temperature", "T", "0 always picks the likeliest token.")
    ] = None,
    seed: Annotated[int | None, _option("--seed", "N", "Makes sampling repeatable.")] = None,
    threads: Threads = None,
) -> None:
    """Talk to a language model. Ctrl-C stops an answer, and Ctrl-D ends the conversation."""
    try:
        from tensorkiln.text import Generator
        from tensorkiln.text.options import ContextLengthError, Options
    except ModuleNotFoundError as error:
        raise kiln.KilnError(
            f"Chatting needs {error.name}, which isn't installed.\n"
            "  Install tensorkiln's `text` extra."
        ) from None
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    Options().updated(options)  # a mistyped one should cost no download
    opening = [{"role": "system", "content": system}] if system else []
    with Generator(model, quantize=quantize, threads=threads) as generator:  # type: ignore[arg-type]
        if prompt is not None:
            _answer(generator, [*opening, {"role": "user", "content": prompt}], options)
            return
        turns: list[dict[str, str]] = []
        for line in _lines():
            # The oldest turns go, once the conversation outgrows the context.
            for start in range(0, len(turns) + 1, 2):
                kept = [*turns[start:], {"role": "user", "content": line}]
                with contextlib.suppress(ContextLengthError):
                    answer = _answer(generator, opening + kept, options, may_interrupt=True)
                    turns = [*kept, {"role": "assistant", "content": answer}]
                    break
            else:
                complain("Too long", f"the context has {generator.context_length} tokens.")


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # which gives `input` editing and history
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").strip():
                yield line


def _answer(
    generator: "Generator",
    messages: list[dict[str, str]],
    options: dict[str, Any],
    may_interrupt: bool = False,
) -> str:
    pieces = []
    with contextlib.suppress(*[KeyboardInterrupt] * may_interrupt):
        for piece in generator.stream(messages, **options):
            pieces.append(piece)
            say_piece(piece)
    typer.echo()
    return "".join(pieces)
