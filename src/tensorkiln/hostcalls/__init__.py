"""The few things that native code asks Python to do. None of them is arithmetic.

Each takes arrays by position and options by keyword, and may raise `InputError`.
"""

import os
from collections.abc import Callable
from typing import Any

from tensorkiln.hostcalls import image_decoding, kernel_reports, text


def random_seed(*, stream: int = 0) -> int:
    """`stream` only tells calls apart, since equal nodes are merged into one."""
    return int.from_bytes(os.urandom(8), signed=True)


_FUNCTIONS: list[Callable[..., Any]] = [
    *(random_seed, image_decoding.image_size, image_decoding.decode_image),
    *(text.format_numbers, text.parse_floats, text.parse_integers),
    *(text.join_strings, text.match_strings, text.change_case, text.string_ranks),
    *(text.count_pieces, text.cut_strings, text.count_splits),
    kernel_reports.report_kernel_log,
]
# A graph names its host functions, so their names are part of the file format.
HOST_FUNCTIONS = {function.__name__: function for function in _FUNCTIONS}
