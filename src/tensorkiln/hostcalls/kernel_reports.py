"""Prints what the threads of a user's kernel printed, and raises what one of them asserted.

Threads write records into a *log*, an array of int64. A record is the number of a message, the
group and the thread, and the bits of each of the message's numbers. A message is a tuple of parts:
text, or a number's dtype and format.
"""

import sys
from collections.abc import Sequence

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

Message = tuple[str | tuple[str, str], ...]

FAILURES, PRINTED, FIRST_FAILURE = range(3)  # two counts, and then that failure's record
RECORD_HEAD = 3
MAX_NUMBERS = 16
FIRST_PRINT = FIRST_FAILURE + RECORD_HEAD + MAX_NUMBERS
MAX_PRINTED_WORDS = 1 << 16


class KernelAssertionError(InputError, AssertionError):
    """An `assert` in a kernel was false."""


def report_kernel_log(log: Array, *, messages: Sequence[Message]) -> bool:
    """Lines come in the order of the groups and their threads, however those were scheduled."""
    lines, at, end = [], FIRST_PRINT, FIRST_PRINT + int(log[PRINTED])
    while at < min(end, len(log)) and log[at]:
        line, length = _decoded(log[at:], messages)
        lines.append((log[at + 1], log[at + 2], line))
        at += length
    sys.stdout.write("".join(line for *_, line in sorted(lines, key=lambda x: x[:2])))
    if at < end:
        print("(The kernel printed more than one launch has room for.)")
    if log[FAILURES]:
        group, thread = log[FIRST_FAILURE + 1 : FIRST_FAILURE + 3]
        others = f", and in {log[FAILURES] - 1} more" * int(log[FAILURES] > 1)
        text, _ = _decoded(log[FIRST_FAILURE:], messages)
        raise KernelAssertionError(
            f"{text}\n  It failed in thread {thread} of group {group}{others}."
        )
    return True


def _decoded(record: Array, messages: Sequence[Message]) -> tuple[str, int]:
    """A record's text, and its length. Messages are numbered from 1."""
    text, at = "", RECORD_HEAD
    for part in messages[record[0] - 1]:
        if isinstance(part, str):
            text += part
            continue
        dtype, bits = np.dtype(part[0]), record[at : at + 1]
        number = (bits.view(np.float64) if dtype.kind == "f" else bits).astype(dtype)[0]
        text += format(number.item(), part[1]) if part[1] else str(number)
        at += 1
    return text, at
