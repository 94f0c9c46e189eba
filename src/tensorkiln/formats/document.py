"""What a saved file holds, in either format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensorkiln.errors import FormatError

VERSION = 2

# Generated code reads its weights a cache line at a time.
ALIGNMENT = 64


class Document(NamedTuple):
    """`content` is plain data, as JSON has it. It refers to the `blobs` by position."""

    kind: str
    content: Any
    blobs: Sequence[memoryview]


def check_version(version: int, name: str) -> None:
    if version > VERSION:
        raise FormatError(
            f"{name} has format version {version}, which is newer than this release reads "
            f"({VERSION}). Upgrade tensorkiln to open it"
        )
    if version < 1:
        raise FormatError(f"{name} is damaged: there is no format version {version}")


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Whatever goes wrong with what a file says is the file's fault, however it shows."""
    try:
        yield
    except FormatError:
        raise
    except Exception as error:
        fault = f"{error} is missing" if type(error) is KeyError else str(error) or repr(error)
        raise FormatError(f"{name} is not valid: {fault}") from error
