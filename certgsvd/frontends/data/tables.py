"""Reads CSV and TSV files of numbers: a sample on each line, with or without a header."""

import csv
import itertools
import math
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

import torch

from certgsvd.core.errors import InputError
from certgsvd.files import Limit
from certgsvd.frontends.data.arrays import Arrays

SUFFIXES = (".csv", ".tsv")
LIMIT = Limit(2**30, "split it into parts, or save it as .npz")

_QUOTED = re.compile(r'"[^"]*"')
_PADDING = ",;\t "
_INDEX_NAME = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_NOT_A_NAME = re.compile(r"na|n/a|null|none|true|false|\?|-|#[a-z/0]+[!?]?", re.IGNORECASE)
_MARKED_NUMBER = re.compile(r"(?<![\w.,])\d*[.,]\d+(?:[eE][-+]?\d+)?")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_TOP_ROWS = 20  # checked first, so that a note with a comma in it is not mistaken for the header
_LONG_COUNT = 32  # no real sample counts 0, 1, 2, ... this far

Row = tuple[int, list[str]]  # the line's number, and its cells


def read_table(path: Path, label_column: str | int | None, limit: int | None) -> Arrays:
    """The first `limit` rows as a float64 matrix, and the label column if one is named."""
    LIMIT.check(path.stat().st_size)
    # Numbers are ASCII, so a Windows code page can garble nothing but names.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError("it is UTF-16 or binary, not UTF-8 text; save it as 'CSV UTF-8'")
    lines = text.replace("\N{MINUS SIGN}", "-").split("\n")
    delimiter, titles = _opening(lines)
    # Blanked, so that the other lines keep their numbers.
    lines[:titles] = [""] * titles
    rows = _rows(lines, delimiter)
    top = list(itertools.islice(rows, _TOP_ROWS))
    if not top:
        raise InputError("it holds no samples")
    for row in top:
        _require_width(row, top[0])
    header = top[0][1] if _is_header(top) else None
    body = itertools.chain(top[1:] if header else top, rows)
    comma = delimiter != "," and _has_decimal_commas(lines[top[0][0] if header else 0 :], delimiter)
    columns = _value_columns(top[0][1], header)
    label = None if label_column is None else _find_column(str(label_column), header, columns)
    if label is not None:
        columns = [*(column for column in columns if column != label), label]
    values = array("d")
    for row in itertools.islice(body, limit):
        _require_width(row, top[0])
        values.extend(_numbers(row, columns, comma))
    if not values:
        raise InputError("it holds a header and no samples")
    table = torch.frombuffer(values, dtype=torch.float64).view(-1, len(columns)).clone()
    return (table, None) if label is None else (table[:, :-1], table[:, -1])


def _opening(lines: list[str]) -> tuple[str, int]:
    """The delimiter, and how many lines of titles, one cell of words each, stand above a wider table."""
    count = len(list(itertools.takewhile(_is_blank_or_title, lines)))
    top = [_QUOTED.sub("", line) for line in lines[: count + 1] if line.strip()]
    delimiter = next((mark for mark in "\t;" if any(mark in line for line in top)), ",")
    is_wider = count < len(lines) and delimiter in lines[count].rstrip(_PADDING)
    return delimiter, count if is_wider else 0


def _is_blank_or_title(line: str) -> bool:
    cell = line.rstrip(_PADDING)
    words = cell.strip('" ')
    is_value = _number(words) is not None or _NOT_A_NAME.fullmatch(words)
    is_alone = not any(mark in _QUOTED.sub("", cell) for mark in ",;\t")
    return not cell or (is_alone and not is_value and any(map(str.isalpha, words)))


def _rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank, without the empty cells that spreadsheets leave at their ends."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            # Excel reads a first line such as "sep=;" as the separator's name.
            if cells and not (reader.line_num == 1 and cells == ["sep="]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV ({error}); check its quotes") from error


def _is_header(top: list[Row]) -> bool:
    """Names are a header, and so are the numbers 0, 1, 2, ... that pandas writes for unnamed columns."""
    line, cells = top[0][0], [cell.strip() for cell in top[0][1]]
    numbers = [cell for cell in cells if _number(cell.replace(",", ".")) is not None]
    if any(_NOT_A_NAME.fullmatch(cell) for cell in cells) or numbers != list(map(str, range(len(numbers)))):
        return False
    if len(numbers) < len(cells):
        # One 0 beside text is a damaged sample sooner than a header.
        return not numbers or (all(cells[1:]) and (len(numbers) > 1 or not cells[0]))
    if len(top) == 1 or len(cells) == 1:
        return False
    # pandas writes every float with a point; a label may lack one.
    if len(cells) >= _LONG_COUNT or sum("." in cell for cell in top[1][1]) >= max(len(cells) - 1, 3):
        return True
    raise InputError(
        f"line {line} counts 0, 1, ..., so it may be a header or a sample; "
        "give the columns a header of names, such as x0, x1"
    )


def _has_decimal_commas(lines: list[str], delimiter: str) -> bool:
    """Whether commas mark decimals. Either mark may group thousands, so some number must rule that out."""
    marks = [mark for mark in ",." if any(mark in line for line in lines)]
    if len(marks) == 2:
        raise InputError("its numbers hold both points and commas; save them with decimal points only")
    if marks == [","] or (marks and delimiter == ";"):
        numbers = (number for line in lines for number in _MARKED_NUMBER.findall(line))
        first = next(numbers, "")
        if all(map(_GROUPED_NUMBER.fullmatch, itertools.chain([first], numbers))):
            raise InputError(
                f"'{marks[0]}' in numbers such as {first} may mark decimals or thousands; "
                "save it with commas between the columns, decimal points and no thousands separators"
            )
    return marks == [","]


def _value_columns(first: list[str], header: list[str] | None) -> list[int]:
    """All columns but the unnamed ones in front, where pandas and R write the row index."""
    names = (name.strip() for name in header or [])
    return list(range(len(list(itertools.takewhile(_INDEX_NAME.fullmatch, names))), len(first)))


def _find_column(wanted: str, header: list[str] | None, columns: list[int]) -> int:
    # numpy.savetxt starts its header with "# ".
    names = {column: header[column].removeprefix("#").strip() for column in columns} if header else {}
    found = [column for column, name in names.items() if name == wanted] or [
        column for column, name in names.items() if name.casefold() == wanted.strip().casefold()
    ]
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are named {wanted!r}; give --label-column a position from 0")
    if found:
        return found[0]
    if re.fullmatch(r"-?\d{1,9}", wanted) and -len(columns) <= int(wanted) < len(columns):
        return columns[int(wanted)]
    shown = [repr(name[:40]) for name in names.values()]
    listed = ", ".join(shown if len(shown) <= 6 else [*shown[:3], "...", *shown[-2:]])
    choice = f"one of {listed}, or" if header else "there is no header, so give"
    raise InputError(
        f"--label-column {wanted!r} names no column; {choice} a position from 0 to {len(columns) - 1}"
    )


def _require_width(row: Row, first: Row) -> None:
    if len(row[1]) != len(first[1]):
        raise InputError(
            f"line {row[0]} has {len(row[1])} values, but line {first[0]} has {len(first[1])}; "
            "fill in missing values, and remove titles and notes"
        )


def _numbers(row: Row, columns: list[int], decimal_comma: bool) -> Iterator[float]:
    line, cells = row
    for column in columns:
        cell = cells[column]
        number = _number(cell.replace(",", ".") if decimal_comma else cell)
        if number is None or not math.isfinite(number):
            content = f"holds {cell[:40]!r}" if cell.strip() else "is empty"
            raise InputError(
                f"line {line}, column {column + 1} {content}; below one optional header line, every cell "
                "must be a plain finite number such as -1234.5, with commas, semicolons or tabs between cells"
            )
        yield number


def _number(cell: str) -> float | None:
    try:
        # Python would read 1_0 as 10.
        return None if "_" in cell else float(cell)
    except ValueError:
        return None
