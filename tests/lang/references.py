"""Python itself says what a function of scalars should give."""

import itertools
import linecache
import math
import sys
import textwrap

import numpy as np

from tensorkiln import lang

_numbers = itertools.count()


def defined(source, **names):
    """The function `f` of some text, which can be found again as a notebook's can."""
    file, text = f"<cell {next(_numbers)}>", textwrap.dedent(source)
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    names |= {"math": math, "np": np, "lang": lang}
    exec(compile(text, file, "exec"), names)
    return names["f"]


def in_python(function, *arrays):
    with np.errstate(all="ignore"):
        return np.array([function(*row) for row in zip(*arrays, strict=True)])


@lang.kernel
def apply_to_pairs(function, x, y, out):
    i = lang.global_id(0)
    if i < len(out):
        out[i] = function(x[i], y[i])


def in_a_kernel(function, x, y, dtype, target="cpu"):
    out = np.zeros(len(x), dtype)
    apply_to_pairs[-(-len(x) // 8), 8](function, x, y, out, target=target)
    return out


def line_of(function, text):
    """As "file:number", the first line from the function's start on that has the text."""
    code = getattr(function, "__wrapped__", function).__code__
    lines = linecache.getlines(code.co_filename, vars(sys.modules[function.__module__]))
    number = next(n for n, x in enumerate(lines, 1) if n > code.co_firstlineno and text in x)
    return f"{code.co_filename}:{number}"
