"""CSV and TSV files, as programs and spreadsheets write them. A row is a sample."""

import csv
import io
import itertools
import json
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.signature import TensorSpec

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_HEADINGS_SHOWN = 60  # characters
ONE_HEADER = "Above the values there may only be one row, of headings"

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)
_TRUTHS = {"true": 1, "false": 0}
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_QUOTED = re.compile(r'"[^"]*"')


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """Its rows have one length. Empty ones, and columns that are empty at the edges, are gone."""

    rows: list[Row]
    delimiter: str

    def by_heading(self, specs: Mapping[str, TensorSpec]) -> dict[str, Array]:
        """The columns that are headed by an input's name, as a data frame's pipeline takes them."""
        headings = [cell.strip() for cell in self.rows[0].cells]
        in_any_case = {name.casefold(): name for name in specs}
        names = [x if x in specs else in_any_case.get(x.casefold()) for x in headings]
        return {
            name: self._values([n for n, x in enumerate(names) if x == name], 1, specs[name])
            for name in names
            if name is not None
        }

    def whole(self, spec: TensorSpec) -> tuple[Array, str]:
        """Every column. Among numbers, a first row without any is a header."""
        first = [cell.strip() for cell in self.rows[0].cells]
        if spec.dtype == dtypes.string:
            has_header = first == [spec.name]
        else:
            has_header = not any(is_number(cell.replace(",", ".")) for cell in first)
            has_header &= len(self.rows) > 1
        values = self._values(range(len(first)), int(has_header), spec)
        if has_header and not first[0]:
            raise ValueError(
                "its first column has no heading, so may be an index. Remove it, or give it one"
            )
        headings = textwrap.shorten(", ".join(first), MAX_HEADINGS_SHOWN, placeholder=" ...")
        return values, f"columns in the file's order: {headings}" if has_header else "no header"

    def _values(self, columns: Collection[int], start: int, spec: TensorSpec) -> Array:
        rows = [Row(line, [cells[n].strip() for n in columns]) for line, cells in self.rows[start:]]
        if spec.dtype == dtypes.string:
            return np.array([row.cells for row in rows], object).reshape(len(rows), len(columns))
        for line, cells in rows:
            if len(cells) > 1 and all(re.match(r"[^\W\d]", x) and not is_number(x) for x in cells):
                raise ValueError(f"line {line} has no numbers. {ONE_HEADER}")
        mark = self._decimal_mark(rows)
        numbers = [[_number(cell, mark, line) for cell in cells] for line, cells in rows]
        return np.array(numbers).reshape(len(rows), len(columns))

    def _decimal_mark(self, rows: Sequence[Row]) -> str:
        """In 1,234 the comma may divide thousands, and among semicolons so may a point."""
        marked = [(line, x.strip()) for line, cells in rows for x in cells if {*x} & {*".,"}]
        for _, cell in marked:
            if not _MAY_BE_THOUSANDS.fullmatch(cell):
                return "," if "," in cell else "."
        for line, cell in marked:
            if "," in cell or self.delimiter == ";":
                raise ValueError(
                    f"line {line} has {cell!r}, whose mark may be for decimals or for thousands. "
                    "Save it with commas between cells, decimal points and no thousands separators"
                )
        return "."


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) or text.lower() in _TRUTHS


def _number(cell: str, mark: str, line: int) -> int | float:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if mark == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    if not is_number(text):
        found = f"{cell!r}, which is not a plain number" if text else "an empty cell. Write NaN"
        raise ValueError(f"line {line} has {found}")
    return number_in(text)


def number_in(text: str) -> int | float:
    """A whole number stays one, since a float can't hold every int64."""
    if (word := text.strip().lower()) in _TRUTHS:
        return _TRUTHS[word]
    is_whole = word.lstrip("+-").isdigit() and len(word) <= 20 and -(2**63) <= int(word) < 2**64
    return int(word) if is_whole else float(word)


def read_text(data: bytes) -> str:
    """UTF-8, or what a byte order mark says. Every line then ends in a line feed."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError:
        raise ValueError("it is not Unicode text. Save it as UTF-8") from None


def read_lines(data: bytes) -> Array:
    return np.array(read_text(data).removesuffix("\n").split("\n"), object)


def read_table(data: bytes, suffix: str) -> Table:
    text = read_text(data)
    if declared := re.match(r"sep=(.)(?=\n)", text):  # Excel's own way to name it
        text, delimiter = text[declared.end() :], declared[1]
    else:
        unquoted, last = _QUOTED.sub("", text), {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
        first_line = unquoted.lstrip(" \n").partition("\n")[0]
        others = "" if suffix == ".tsv" else "\t;,"
        delimiter = next((x for x in others if x in first_line), last)
    rows = list(_rows(text, delimiter))
    if not rows:
        raise ValueError("it has no rows")
    used = [n for _, cells in rows for n, cell in enumerate(cells) if cell.strip()]
    left, right = min(used), max(used) + 1
    for line, cells in rows:
        if len(cells) < right:
            raise ValueError(
                f"line {line} has {len(cells)} cells, where others have {right}. {ONE_HEADER}"
            )
    return Table([Row(line, cells[left:right]) for line, cells in rows], delimiter)


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


def write_table(stream: BinaryIO, arrays: Mapping[str, Array], delimiter: str) -> None:
    """A row for each index of the first axis. Several outputs go side by side, under headings."""
    tables = {name: np.atleast_1d(array) for name, array in arrays.items()}
    if len({len(table) for table in tables.values()}) > 1:
        raise ValueError("the outputs differ in their first axes, so make no one table. Use .npz")
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    if len(tables) > 1:
        writer.writerow(
            name + "".join(f"[{n}]" for n in index)
            for name, table in tables.items()
            for index in np.ndindex(table.shape[1:])
        )
    for samples in zip(*tables.values(), strict=True):
        writer.writerow(map(str, itertools.chain.from_iterable(map(np.ravel, samples))))
    stream.write(text.getvalue().encode())
