"""Work on the characters of strings. Comparing and looking up whole strings is generated code."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.hostcalls import regex

START_OF_TEXT, END_OF_TEXT = "\x02", "\x03"


def _each(x: Array) -> list[Any]:
    return list(x.ravel().tolist())


def format_numbers(x: Array) -> list[str]:
    """Floats get eight significant digits, as in ONNX Runtime."""
    if x.dtype.kind != "f":
        return [str(int(number)) for number in _each(x)]
    return ["NaN" if math.isnan(n) else f"{n:.8g}".replace("inf", "INF") for n in _each(x)]


def parse_floats(x: Array) -> list[float]:
    return [_parsed(float, text) for text in _each(x)]


def parse_integers(x: Array) -> list[int]:
    """The low 64 bits of each. A fraction is dropped."""
    return [_parsed(_integer, text) % 2**64 for text in _each(x)]


def _integer(text: str) -> int:
    if not abs(float(text)) <= 2**64:
        raise ValueError
    return int(Decimal(text))


def _parsed(parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except ValueError:
        raise InputError(f"{text!r} is not a number that the type can hold") from None


def join_strings(left: Array, right: Array) -> Any:
    return left + right


def match_strings(x: Array, *, pattern: str) -> list[bool]:
    return [regex.is_full_match(pattern, text) for text in _each(x)]


def change_case(x: Array, *, upper: bool, ascii_only: bool) -> list[str]:
    """As in the C library, a character only ever becomes one character, so "ß" stays."""
    change = str.upper if upper else str.lower

    def changed(char: str) -> str:
        is_kept = len(change(char)) != 1 or (ascii_only and not char.isascii())
        return char if is_kept else change(char)

    return [change(text) if text.isascii() else "".join(map(changed, text)) for text in _each(x)]


def count_pieces(x: Array, *, rule: str, **options: Any) -> int:
    """The most pieces that `cut_strings` makes of any one string."""
    return max(map(len, _RULES[rule](_each(x), **options)), default=0)


def cut_strings(x: Array, *, rule: str, filler: str, **options: Any) -> list[str]:
    """Each string's pieces, filled up to one length."""
    rows = _RULES[rule](_each(x), **options)
    width = max(map(len, rows), default=0)
    flat = [filler] * (len(rows) * width)
    for number, row in enumerate(rows):
        flat[number * width : number * width + len(row)] = row
    return flat


def count_splits(x: Array, *, delimiter: str, maxsplit: int) -> list[int]:
    return [len(row) for row in _split(_each(x), delimiter=delimiter, maxsplit=maxsplit)]


def _split(texts: list[str], *, delimiter: str, maxsplit: int) -> list[list[str]]:
    if not delimiter:
        return [text.rstrip().split(None, maxsplit) for text in texts]
    return [text.split(delimiter, maxsplit) if text else [] for text in texts]


def _tokenize(
    texts: list[str], *, pattern: str, separators: tuple[str, ...], shortest: int, mark: bool
) -> list[list[str]]:
    if pattern:
        rows = [regex.find_all(pattern, text) for text in texts]
    elif separators == ("",):
        rows = list(map(list, texts))
    else:
        rows = [[text] for text in texts]
        for separator in separators:
            rows = [[x for text in row for x in regex.split(separator, text)] for row in rows]
    if shortest > 1 or not all(map(all, rows)):
        rows = [[token for token in row if len(token) >= shortest] for row in rows]
    if mark and any(rows):
        return [[START_OF_TEXT, *row, END_OF_TEXT] for row in rows]
    return rows


_RULES: dict[str, Callable[..., list[list[str]]]] = {"split": _split, "tokenize": _tokenize}


def string_ranks(x: Array) -> Array:
    """Integers that are ordered as the strings are."""
    return np.unique(x.ravel(), return_inverse=True)[1]
