"""Parses class tables that have one class per line: CSV files, lists and label maps."""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rlseg.data.labels.masks import pack_colour
from rlseg.data.labels.rasterization import UNLABELLED
from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import read_text

_BLANK_OR_COMMENT = re.compile(r'[\s,;"=-]*((#(?![0-9a-fA-F]{6}\b)|//).*)?|sep=.')
_LABELMAP_LINE = re.compile(r":[^:,]*,[^:,]*,[^:,]*:")
_HEADING = re.compile(r"(?<![a-z])(class(es)?|labels?|names?|categor(y|ies))(?![a-z])|:$", re.I)
_NOT_A_HEADING = re.compile(r"\d|^(no|not|un|other|without)[\W_]|background", re.I)
_SEPARATOR = r"[\s,;:=()\[\]]"
_NUMBER = r"-?\d{1,9}"
_NUMBERS_FIRST = re.compile(
    rf"{_SEPARATOR}*((?:{_NUMBER}(?:{_SEPARATOR}+|\. +)){{1,4}})(?:- )?(.*)"
)
_NUMBERS_LAST = re.compile(rf"(.*?)((?:{_SEPARATOR}{{1,9}}{_NUMBER}){{0,4}}){_SEPARATOR}*")
# For each column, its header patterns in order of precedence.
_COLUMN_PREFIX = r"(class|label|category|object|mask)_?"
_COLUMN_PATTERNS = {
    "name": (
        rf"({_COLUMN_PREFIX})?names?",
        r"class(es)?|category|structure",
        r"labels?",
        r"description",
    ),
    "value": (
        r"(pixel|gr[ae]y|mask)_?(value|level|scale)?s?|intensity",
        rf"({_COLUMN_PREFIX})?(value|code)s?",
        rf"({_COLUMN_PREFIX})?(id|number)|labels?|class",
        rf"({_COLUMN_PREFIX})?(index|idx)",
    ),
    "colour": (r"((rgb|hex)_?)?(colou?r|rgb|hex)(_?(code|values?|rgb|hex))?",),
    **{name[0]: (rf"{name[0]}|{name}",) for name in ("red", "green", "blue")},
}
_MAX_LINE_LENGTH = 1000
Lines = dict[int, str]  # by line number


class ClassEntry(NamedTuple):
    """One class of a table: its name, its mask value and optionally its packed colour."""

    name: str
    value: int
    colour: int | None = None


Parser = Callable[[str, int], ClassEntry]


def parse_table_file(path: Path, strict: bool = True) -> list[ClassEntry]:
    """Returns the entries of a text or CSV class table.

    Args:
        path: the table file.
        strict: whether an unrecognised format raises a UserError, rather than returning [].
    """
    numbered_lines = enumerate(read_text(path).split("\n"), 1)
    lines = {line_number: line.strip() for line_number, line in numbered_lines if line.strip()}
    has_long_line = any(len(line) > _MAX_LINE_LENGTH for line in lines.values())
    check_argument(
        not (has_long_line and strict), f"{path} has a line of over {_MAX_LINE_LENGTH} characters."
    )
    lines = {
        line_number: line
        for line_number, line in lines.items()
        if not _BLANK_OR_COMMENT.fullmatch(line)
    }
    if has_long_line or not lines:
        return []
    parse: Parser
    if any(map(_LABELMAP_LINE.search, lines.values())):
        lines = _strip_heading(lines)
        parse = _parse_labelmap_entry
    elif table := _detect_csv_format(lines, min_columns=2):
        lines, parse = table
    elif path.suffix.lower() == ".txt":
        lines = _strip_heading(lines)
        if len(lines) == 1 and not _split_line(only_line := next(iter(lines.values())))[1]:
            lines = dict(enumerate(filter(None, _split_cells(only_line, ",")), 1))
        lines, parse = _detect_list_format(lines)
    elif not strict:
        return []
    else:
        lines, parse = _detect_csv_format(lines, min_columns=1) or _detect_list_format(lines)
        check_argument(
            parse is not _parse_name_entry or not re.search("[,;\t]", "".join(lines.values())),
            f"{path} needs a header with a `name` column, and `value` or `r, g, b`.",
        )
    entries: list[ClassEntry] = []
    for line_number, line in lines.items():
        try:
            entries.append(parse(line, len(entries)))
        except (ValueError, IndexError, csv.Error):
            raise UserError(
                f"{path}, line {line_number}: {line!r} does not match the format of the other lines. "
                "A value is an integer, and a colour is three integers up to 255. Fix or delete it."
            ) from None
    return entries


def _strip_heading(lines: Lines) -> Lines:
    """Drops leading lines that contain a heading word such as `class`, unless the last does too."""
    rows = list(lines.items())
    while len(rows) > 1 and _HEADING.search(first_line := rows[0][1]):
        if _NOT_A_HEADING.search(first_line) or _HEADING.search(rows[-1][1].rstrip(":")):
            break
        del rows[0]
    return dict(rows)


def _detect_list_format(lines: Lines) -> tuple[Lines, Parser]:
    """Returns the lines and their parser, according to whether most contain values or colours."""
    lines = {n: line for n, line in lines.items() if line != UNLABELLED}
    parts = [_split_line(line) for line in lines.values()]
    numbered_names = [name for name, numbers in parts if numbers]
    # In `grade 1` and `grade 2`, the number is a part of the name.
    if len(numbered_names) * 3 < len(parts) * 2 or len(set(numbered_names)) < len(numbered_names):
        return lines, _parse_name_entry
    return lines, _parse_numbered_entry


def _split_line(line: str) -> tuple[str, list[int]]:
    """Splits a line into its name and the value or colour before or after it."""
    line = line.replace('"', "")
    leading_match = _NUMBERS_FIRST.fullmatch(line)
    prefix, remainder = leading_match.groups() if leading_match and leading_match[2] else ("", line)
    trailing_match = _NUMBERS_LAST.fullmatch(remainder)
    name, suffix = trailing_match.groups() if trailing_match else (remainder, "")
    prefix_numbers, suffix_numbers = (
        list(map(int, re.findall(_NUMBER, text))) for text in (prefix, suffix)
    )
    if len(prefix_numbers) + len(suffix_numbers) not in (1, 3, 4) or not suffix_numbers:
        return remainder.strip(" ,;"), prefix_numbers
    return name.strip(), prefix_numbers + suffix_numbers


def _parse_name_entry(line: str, index: int) -> ClassEntry:
    name = line.rstrip(",; \t")
    return ClassEntry(_split_cells(name, ",")[0] if name.startswith('"') else name, index)


def _parse_numbered_entry(line: str, index: int) -> ClassEntry:
    name, numbers = _split_line(line)
    if len(numbers) not in (1, 3, 4):
        raise ValueError(line)
    colour = _parse_colour(list(map(str, numbers[-3:]))) if len(numbers) > 1 else None
    return ClassEntry(name, index if len(numbers) == 3 else numbers[0], colour)


def _parse_labelmap_entry(line: str, index: int) -> ClassEntry:
    name, colour = line.strip('"').split(":")[:2]
    return ClassEntry(name.strip(), index, _parse_colour(colour.split(",")))


def _detect_csv_format(lines: Lines, min_columns: int) -> tuple[Lines, Parser] | None:
    """Returns the lines below a header and their parser, or None. A title may precede it."""
    rows = list(lines.items())
    for header_index, (_, header) in enumerate(rows[: min(len(rows) - 1, 5)]):
        delimiter = max(",;\t", key=header.count)
        data_lines = {number: row for number, row in rows[header_index + 1 :] if row != header}
        first_row = _split_cells(rows[header_index + 1][1], delimiter)
        columns = _find_columns(_split_cells(header, delimiter), first_row)
        if "name" in columns and len(columns) >= min_columns:
            break
    else:
        return None

    def parse(line: str, index: int) -> ClassEntry:
        cells = _split_cells(line, delimiter)
        value = _parse_integer(cells[columns["value"]]) if "value" in columns else index
        channels = [cells[columns[channel]] for channel in "rgb" if channel in columns]
        if "colour" in columns and not channels:
            channels = _split_channels(cells[columns["colour"]])
        return ClassEntry(
            cells[columns["name"]], value, _parse_colour(channels) if channels else None
        )

    return data_lines, parse


def _find_columns(header: list[str], first_row: list[str]) -> dict[str, int]:
    """Returns the index of each column. `first_row` decides if `label` holds names or values."""
    titles = ["_".join(re.findall(r"[^\W_]+", cell.lower())) for cell in header]
    numeric = {i for i, cell in enumerate(first_row) if re.fullmatch(r"-?[\d.,]+", cell)}
    columns: dict[str, int] = {}
    for column, patterns in _COLUMN_PATTERNS.items():
        indices = [
            i
            for pattern in patterns
            for i, title in enumerate(titles)
            if re.fullmatch(pattern, title)
        ]
        indices = [index for index in indices if index not in columns.values()]
        if column == "name":
            indices.sort(key=numeric.__contains__)
        elif column == "value":
            indices = [i for i in indices if i in numeric or titles[i] not in ("label", "class")]
        if indices:
            columns[column] = indices[0]
    return columns


def _split_cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _split_channels(cell: str) -> list[str]:
    """Splits a colour such as #3C1098 or (60, 16, 152). A name such as `red` returns []."""
    if digits := re.fullmatch(r"#?([0-9a-fA-F]{6})", cell):
        return list(map(str, bytes.fromhex(digits[1])))
    return re.findall(r"\d+", cell)


def _parse_integer(text: str) -> int:
    """Parses an integer, which a spreadsheet may write as 128.0 or 128,0."""
    number = float(text.replace(",", "."))
    if not (number.is_integer() and abs(number) < 2**32):
        raise ValueError(text)
    return int(number)


def _parse_colour(channels: list[str]) -> int:
    red, green, blue = bytes(map(_parse_integer, channels))
    return pack_colour((red, green, blue))
