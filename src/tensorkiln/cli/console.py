"""Prints reports. A model chooses its own names, so no text is taken for markup or for escapes."""

import json
import math
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

PIPE_WIDTH = 10_000  # so that a row stays on one line, for grep


def say(text: str = "") -> None:
    typer.echo(_printable(text))


def say_piece(text: str) -> None:
    """Part of a line, shown at once. Only the characters that control a terminal are escaped."""
    typer.echo(re.sub(r"[\0-\b\v-\x1f\x7f-\x9f]", lambda x: ascii(x[0])[1:-1], text), nl=False)


def complain(kind: str, message: str) -> None:
    line = Text.assemble((f"{kind}:", "bold red"), " ", _printable(message))
    Console(stderr=True).print(line, soft_wrap=True)


def print_table(
    headings: Sequence[str], rows: Iterable[Iterable[object]], *, numeric: Collection[str] = ()
) -> None:
    """Print a table and a blank line, or nothing if there are no rows."""
    columns = (
        Column(heading, justify="right" if heading in numeric else "left", overflow="fold")
        for heading in headings
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(str(cell))) for cell in row))
    if table.row_count:
        Console(width=None if sys.stdout.isatty() else PIPE_WIDTH).print(table, "")


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(_finite(report), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _printable(text: str) -> str:
    return "\n".join(map(_printable_line, text.split("\n")))


def _printable_line(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def format_bytes(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB"))


def _scaled(amount: float, units: Sequence[str]) -> str:
    """Three figures, in the first unit that has room for them."""
    for unit in units[:-1]:
        if round(amount) < 1000:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:,.2f} {units[-1]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
