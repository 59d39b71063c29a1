"""Finds and reads class tables, which list class names and optionally values or colours."""

import re
from collections.abc import Iterable
from pathlib import Path

from rlseg.data.image_io.images import SUFFIXES
from rlseg.data.labels.masks import MAX_CLASSES
from rlseg.data.labels.rasterization import UNLABELLED
from rlseg.data.labels.table_parsing import ClassEntry, parse_table_file
from rlseg.utils.documents import read_json
from rlseg.utils.errors import UserError, check_argument, format_list

_TABLE_NAME = re.compile(
    r"(label_?map|classes|class_?names)\.txt|_?class(es|_?(dict|names|map))\.[ct]sv", re.I
)
# Files with these names may instead contain results or per-image labels.
_POSSIBLE_TABLE_NAME = re.compile(
    r"[^.]*(class(?!ifi)|label)[^.]*\.[ct]sv|(labels|label_colou?rs)\.txt|dataset\.json", re.I
)
_MAX_DEPTH = 3
_MAX_TABLE_BYTES = 2**20


def find_class_table(root: Path, files: Iterable[Path]) -> Path | None:
    """Returns the class table among `files` that is nearest to `root`, or None.

    Raises:
        UserError: if tables at the same depth differ in names or values.
    """
    candidates = [
        path
        for path in files
        if _TABLE_NAME.fullmatch(path.name) or _POSSIBLE_TABLE_NAME.fullmatch(path.name)
    ]
    for depth in range(1, _MAX_DEPTH + 1):
        paths = [path for path in candidates if len(path.parts) == len(root.parts) + depth]
        tables = {
            path: read_class_table(path) for path in paths if _TABLE_NAME.fullmatch(path.name)
        }
        tables = tables or {path: table for path in paths if (table := _try_read_table(path))}
        check_argument(
            len({tuple(entry[:2] for entry in table) for table in tables.values()}) < 2,
            "These class tables disagree. Choose one with DataSource.table."
            + format_list([str(path) for path in tables]),
        )
        if tables:
            return max(tables, key=lambda path: tables[path][0].colour is not None)
    return None


def read_class_table(path: Path) -> list[ClassEntry]:
    """Reads a text, CSV or nnU-Net JSON class table, and raises a UserError if it is invalid."""
    check_argument(path.is_file(), f"The class table {path} is missing. Check DataSource.table.")
    check_argument(
        path.stat().st_size < _MAX_TABLE_BYTES, f"{path} is over 1 MB: too large for a class table."
    )
    entries = _read_nnunet(path) if path.suffix.lower() == ".json" else parse_table_file(path)
    check_argument(
        0 < len(entries) <= MAX_CLASSES, f"{path} must list from 1 to {MAX_CLASSES} classes."
    )
    check_argument(all(entry.name for entry in entries), f"{path} has a class without a name.")
    return entries


def _try_read_table(path: Path) -> list[ClassEntry] | None:
    """Returns None unless the file starts like a class table. If it does, errors are raised."""
    if path.stat().st_size >= _MAX_TABLE_BYTES:
        return None
    if path.suffix.lower() == ".json":
        document = read_json(path, object)
        is_table = isinstance(document, dict) and isinstance(document.get("labels"), dict)
        return read_class_table(path) if is_table else None
    entries = parse_table_file(path, strict=False)
    names = [entry.name.lower() for entry in entries]
    is_per_image = any(name.endswith(SUFFIXES) for name in names) or len(set(names)) < len(names)
    return read_class_table(path) if entries and not is_per_image else None


def _read_nnunet(path: Path) -> list[ClassEntry]:
    """Reads `labels`, which maps names to values, or in nnU-Net's first version the reverse."""
    document = read_json(path, dict[str, object])
    labels = document.get("labels", document)
    check_argument(isinstance(labels, dict), f"{path} needs `labels`, with a value for each name.")
    entries = []
    for key, item in labels.items() if isinstance(labels, dict) else ():
        name, value = (
            (item, key) if re.fullmatch(r"\d+", key) and isinstance(item, str) else (key, item)
        )
        if not re.fullmatch(r"\d{1,9}", str(value)):
            raise UserError(
                f"{path} assigns the class {name} the value {value}, but expected one integer. "
                "Fix it, or set DataSource.table = '' to infer the classes from the masks."
            )
        entries.append(ClassEntry(UNLABELLED if name == "ignore" else name.strip(), int(value)))
    return sorted(entries, key=lambda entry: entry.value)
