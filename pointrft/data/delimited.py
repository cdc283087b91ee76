"""CSV and TSV. Every cell stays text: type inference would turn "007" into 7 and "None" into nothing."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

_DELIMITERS = ",\t;|"
_MAX_CELL_CHARACTERS = 1 << 28  # enough for a base64 image of the maximum size
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+ ?%?")
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_FILE_NAME = re.compile(r"\S\.[A-Za-z]{3,4}\Z")

Line = tuple[int, str]  # number and text


class DelimitedFileError(Exception):
    """The file cannot be split into rows. The message starts with the line number."""


def iter_delimited_rows(stream: Iterable[str]) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Each row's first line number, and its cells by column name or the reason why it has none."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    lines = enumerate(stream, 1)
    header, delimiter = _read_header(lines)
    for line_number, cells in _iter_records(lines, delimiter, len(header)):
        if not any(cell.strip() for cell in cells):
            continue
        try:
            if any(header[len(cells) :]) or any(cells[len(header) :]):
                raise ValueError(f"has {len(cells)} cells under {len(header)} column names")
            if delimiter == ";":
                cells = list(map(_replace_decimal_comma, cells))
            yield line_number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
        except ValueError as error:
            yield line_number, error


def _read_header(lines: Iterator[Line]) -> tuple[list[str], str]:
    """The first line with two or more cells, and its delimiter. Titles and `sep=` lines have one cell."""
    first_line = None
    for number, text in lines:
        if text.strip():
            first_line = first_line or (number, text.strip())
        splits = {
            delimiter: [
                name.strip() for name in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            ]
            for delimiter in _DELIMITERS
        }
        delimiter, header = max(splits.items(), key=lambda item: sum(map(bool, item[1])))
        names = list(filter(None, header))
        if len(set(names)) < len(names):
            raise DelimitedFileError(f"line {number}: a column name appears twice in {header[:8]}")
        if len(names) > 1:
            return header, delimiter
    if first_line:
        raise DelimitedFileError(
            f"line {first_line[0]}: expected two or more column names, separated by commas, semicolons or "
            f"tabs, not {first_line[1][:80]!r}"
        )
    return [], ","


def _iter_records(lines: Iterator[Line], delimiter: str, cell_count: int) -> Iterator[tuple[int, list[str]]]:
    """Many TSV writers never quote, so there a line that is not validly quoted is split at every tab."""
    returned_lines: deque[Line] = deque()
    record_lines: list[Line] = []

    def iter_text() -> Iterator[str]:
        while line := returned_lines.popleft() if returned_lines else next(lines, None):
            record_lines.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(iter_text(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if _spans_several_rows(record_lines, delimiter, cell_count):
                    raise DelimitedFileError(
                        f"line {record_lines[0][0]}: a quote that opens here closes only on line "
                        f'{record_lines[-1][0]}, which looks like another row. Write a literal quote as "" '
                        "inside a quoted cell, or use JSON Lines"
                    )
                yield record_lines[0][0], cells
                record_lines.clear()
            return
        except csv.Error as error:
            (number, text), *following_lines = record_lines
            if delimiter != "\t":
                raise DelimitedFileError(f"line {number}: {error}; check this row's quotes") from None
            returned_lines.extendleft(reversed(following_lines))
            record_lines.clear()
            yield number, text.rstrip("\r\n").split(delimiter)


def _spans_several_rows(lines: list[Line], delimiter: str, cell_count: int) -> bool:
    """Whether a record's first and last lines are each a whole row, which a stray quote has joined."""
    if len(lines) < 2:
        return False
    first_cells, last_cells = (text.rstrip("\r\n").split(delimiter) for _, text in (lines[0], lines[-1]))
    if not len(first_cells) == len(last_cells) == cell_count:
        return False
    # In a multi-line cell of prose, a space follows each comma or semicolon.
    is_prose = delimiter != "\t" and all(cell.startswith(" ") for cell in last_cells[1:])
    return not is_prose or any(_FILE_NAME.search(cell) for cell in last_cells)


def _replace_decimal_comma(cell: str) -> str:
    """Spreadsheets separate cells with semicolons in the locales that write 1,5 for 1.5."""
    if _AMBIGUOUS_NUMBER.fullmatch(cell):
        decimal, integer = cell.replace(",", "."), cell.replace(",", "")
        raise ValueError(f"{cell} is ambiguous in a file with semicolons; write {decimal} or {integer}")
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
