"""Reads a table of ratings as people save it, or makes one up.

A file has a user, an item and a rating on each line. A header names those columns; without one
they are the first three. A name may have a type after it, as in `user_id:token`.
"""

import codecs
import csv
import dataclasses
import io
import math
import re
import unicodedata
from pathlib import Path

import numpy as np

# In a tie the first wins: a file with semicolons may also have decimal commas.
SEPARATORS = ("\t", ";", "|", "::", ",", " ")
HEADINGS = {
    "user": r"(user|customer|reviewer)(s|id|name)?|uid",
    "item": r"(item|movie|film|product|book|song)(s|id)?|iid|isbn|asin",
    "rating": r"(user|book|movie)?(ratings?|scores?|stars)",
}
TYPE = re.compile(r"\s*:\s*(token|u?int(eger)?|long|float|double|str(ing)?|text)\d*$")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
GROUPED = re.compile(r"[1-9]\d{0,2}([,.' ])\d{3}(\1\d{3})*")


class RatingsError(ValueError):
    """The file cannot be read without guessing."""


@dataclasses.dataclass(frozen=True)
class Ratings:
    """Ids are text, so they may be numbers of any length, or names."""

    users: np.ndarray
    items: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]


def read(path: Path) -> Ratings:
    try:
        lines = _lines(_decode(path.read_bytes()))
        columns, first, body = _find_columns(lines)
        users, items, values = zip(*(_parse(line, columns, first) for line in body), strict=True)
    except (RatingsError, csv.Error, UnicodeError) as error:
        raise RatingsError(f"{path}: {error}") from None
    return Ratings(np.array(users), np.array(items), np.array(values, np.float32))


def invent(count: int = 40_000, seed: int = 0) -> Ratings:
    """Ratings from hidden tastes and biases, with noise of 0.5."""
    random = np.random.default_rng(seed)
    people, things = random.normal(0, 0.5, (300, 4)), random.normal(0, 0.5, (400, 4))
    users, items = random.integers(300, size=count), random.integers(400, size=count)
    taste = (people[users, 1:] * things[items, 1:]).sum(axis=1)
    values = 3 + people[users, 0] + things[items, 0] + taste + random.normal(0, 0.5, count)
    return Ratings(users.astype(str), items.astype(str), values.astype(np.float32))


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise RatingsError("this is a workbook or an archive; unpack it, or save it as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data:
        raise RatingsError("this is not UTF-8 text; save it as CSV in UTF-8")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _lines(text: str) -> list[Line]:
    """Splits on the separator that gives the most lines a rating's three cells."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
    sample = "\n".join(text.splitlines()[:200])
    separator = max(
        SEPARATORS,
        key=lambda each: sum(len(line.cells) >= 3 for line in _split(sample, each)),
    )
    return _split(text, separator)


def _split(text: str, separator: str) -> list[Line]:
    if separator == "::":  # The older MovieLens files.
        text, separator = text.replace("::", "\t"), "\t"
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    lines = []
    for cells in reader:
        line = Line(reader.line_num, [cell.strip() for cell in cells])
        if line.cells and re.match(r"```|#(?![A-Z/0]+[!?]?$)", line.cells[0]):  # Not "#N/A".
            # Of the comments, only a header counts, such as numpy.savetxt writes.
            line = Line(line.number, line.cells[line.cells[0] == "#" and separator == " " :])
            if not all(_matches(line).values()):
                continue
        if any(line.cells):
            lines.append(line)
    return lines


def _find_columns(lines: list[Line]) -> tuple[list[int], Line, list[Line]]:
    """The positions of the user, item and rating; the table's first line; and its data."""
    start = next((i for i, line in enumerate(lines) if _looks_like_data(line)), None)
    if start is None:
        raise RatingsError("found no line with a user, an item and a rating")
    headers = [line for line in lines[:start] if sum(map(bool, line.cells)) >= 3]
    if not headers:
        return [0, 1, 2], lines[start], lines[start:]
    header = max(reversed(headers), key=lambda line: sum(map(bool, _matches(line).values())))
    columns = _matches(header)
    for role, found in columns.items():
        if len(found) != 1:
            raise RatingsError(
                f"line {header.number}: the header {header.cells} has {len(found)} columns for the "
                f"{role}; name exactly one of them '{role}'"
            )
    below = [line for line in lines if line.number > header.number and line.cells != header.cells]
    return [found[0] for found in columns.values()], header, below


def _looks_like_data(line: Line) -> bool:
    return sum(map(bool, line.cells)) >= 3 and any(map(NUMBER.fullmatch, line.cells))


def _matches(header: Line) -> dict[str, list[int]]:
    untyped = [TYPE.sub("", cell.lower()) for cell in header.cells]
    names = [re.sub(r"\(.*\)|\[.*\]|[^a-z]", "", cell) for cell in untyped]
    return {
        role: [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]
        for role, pattern in HEADINGS.items()
    }


def _parse(line: Line, columns: list[int], first: Line) -> tuple[str, str, float]:
    cells = line.cells
    if len(cells) <= max(columns) or any(cells[len(first.cells) :]):
        raise RatingsError(
            f"line {line.number} has {len(cells)} cells, but line {first.number} has "
            f"{len(first.cells)}: {cells}"
        )
    user, item, rating = (cells[column] for column in columns)
    value = float(rating.replace(",", ".")) if NUMBER.fullmatch(rating) else math.nan
    if not math.isfinite(value):
        raise RatingsError(f"line {line.number}: the rating {rating!r} is not a number")
    return _id(user, line), _id(item, line), value


def _id(cell: str, line: Line) -> str:
    """Undoes what a spreadsheet does to whole numbers, where that loses nothing."""
    if not cell or cell.startswith("#"):
        raise RatingsError(f"line {line.number} has no user or no item: {line.cells}")
    if GROUPED.fullmatch(cell):
        return re.sub(r"\D", "", cell)
    if re.fullmatch(r"\d[.,]\d+e\+\d+", cell, re.IGNORECASE):
        raise RatingsError(
            f"line {line.number}: the id {cell!r} has lost digits; save the column as text"
        )
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)
