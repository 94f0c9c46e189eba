"""The errors that a model raises or returns."""

import traceback
from enum import IntEnum
from pathlib import Path


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class Code(IntEnum):
    """Triton's numbers, under the names of the server's `Status`."""

    UNKNOWN, INTERNAL, NOT_FOUND, INVALID = 0, 1, 2, 3
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = 4, 5, 6, 7


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND = Code.UNKNOWN, Code.INTERNAL, Code.NOT_FOUND
    INVALID_ARG, UNAVAILABLE, UNSUPPORTED = Code.INVALID, Code.UNAVAILABLE, Code.UNSUPPORTED
    ALREADY_EXISTS, CANCELLED = Code.ALREADY_EXISTS, Code.CANCELLED

    def __init__(self, message: str | bytes, code: int = Code.INTERNAL) -> None:
        self._message, self._code = as_text(message), Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


def as_text(value: object) -> str:
    """Triton takes bytes wherever it takes a string. The result can always be encoded."""
    data = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return data.decode(errors="backslashreplace")


def summary(error: BaseException) -> str:
    """Such as "KeyError: 'x' (model.py, line 7)". Clients see it, so it has no paths."""
    if isinstance(error, SyntaxError) and error.filename:
        place = f"{Path(error.filename).name}, line {error.lineno}"
        return as_text(f"{type(error).__name__}: {error.msg} ({place})")
    text = "".join(traceback.format_exception_only(error)).strip()
    text = text.removeprefix(f"{__name__}.")
    frames = traceback.extract_tb(error.__traceback__)
    ours = (str(Path(__file__).parents[1]), "<")
    if theirs := [frame for frame in frames if not frame.filename.startswith(ours)]:
        text += f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})"
    return as_text(text)
