"""Regular expressions as ONNX writes them, in RE2's syntax, run by Python's engine."""

import re
import sys
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import groupby

from tensorkiln.errors import ModelError, UnsupportedError

_PIECE = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[pPx]\{.*?\}|\\[pP]?.|\[:\^?[a-z]+:\]|\(\?P?<|\(\?[-imsU]+[:)]|.",
    re.DOTALL,
)
_CLASS_OPENING = re.compile(r"\[\^?\]?")  # a bracket that comes first stands for itself

# In RE2 these only cover ASCII, while in Python they cover every script.
_NAMED_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_ESCAPED_CLASSES = {r"\d": "0-9", r"\s": r"\t\n\f\r ", r"\w": _NAMED_CLASSES["word"]}
_SPELLINGS = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\z": r"\Z", "(?<": "(?P<"}


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(_translate(pattern))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise ModelError(f"the pattern {pattern!r} is invalid: {error}") from None


def _translate(pattern: str) -> str:
    is_multiline = re.search(r"\(\?[is]*m", pattern) is not None
    written, position, in_class = [], 0, False
    while piece := _PIECE.match(pattern, position):
        text = piece[0]
        if not in_class and (opening := _CLASS_OPENING.match(pattern, position)):
            piece, text, in_class = opening, opening[0], True
        elif members := _members(text):
            text = members if in_class else f"[{members}]"
        elif text.startswith(r"\x{"):
            text = _escaped(int(text[3:-1], 16))
        elif text.startswith(r"\Q"):
            text = re.escape(text[2:].removesuffix(r"\E"))
        elif in_class:
            in_class = text != "]"
            text = "\\" + text if text in "[&|~" else text  # Python reserves these
        elif text == "$" and not is_multiline:
            text = r"\Z"  # Python's `$` would also match before a last newline
        elif text.startswith("(?") and ("U" in text or (text.endswith(")") and position)):
            raise UnsupportedError(f"the flags {text} at that place in a pattern")
        else:
            text = _SPELLINGS.get(text, text)
        written.append(text)
        position = piece.end()
    return "".join(written)


def _members(piece: str) -> str | None:
    """What to write between brackets, if the piece names a class of characters."""
    if piece.startswith("[:"):
        name, is_negated = piece.strip("[:^]"), "^" in piece
        if name not in _NAMED_CLASSES:
            raise re.error(f"there is no class {piece}")
        members = _NAMED_CLASSES[name]
    elif piece.lower() in _ESCAPED_CLASSES:
        members, is_negated = _ESCAPED_CLASSES[piece.lower()], piece[1].isupper()
    elif piece.lower().startswith(r"\p"):
        members, is_negated = _category(piece[2:].strip("{^}")), (piece[1] == "P") != ("^" in piece)
    else:
        return None
    return _complement(members) if is_negated else members


@cache
def _category(name: str) -> str:
    members = _ranges(lambda char: name == "Any" or unicodedata.category(char).startswith(name))
    if not members or not name:
        raise UnsupportedError(f"the Unicode script or class '{name}' in a pattern")
    return members


@cache
def _complement(members: str) -> str:
    return _ranges(re.compile(f"[^{members}]").match)


def _ranges(is_member: Callable[[str], object]) -> str:
    runs = groupby(range(sys.maxunicode + 1), lambda code: bool(is_member(chr(code))))
    inside = (list(codes) for belongs, codes in runs if belongs)
    return "".join(f"{_escaped(codes[0])}-{_escaped(codes[-1])}" for codes in inside)


def _escaped(code: int) -> str:
    return f"\\U{code:08x}"
