"""Reads the split record of any run format, and creates the splitter that honours it."""

import ast
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rlseg.data.splitting.split_record import SplitRecord
from rlseg.data.splitting.splitter import Splitter
from rlseg.runs.migrations.format_1_splits import Format1Splits, Format1Splitter
from rlseg.runs.migrations.format_2_splits import Format2Splitter
from rlseg.utils.files import get_home_directory

_PATH_SETTINGS = ("DATA_DIR", "DataSource.folder", "WEIGHTS", "TEACHER")
_FINGERPRINT_KEYS = ("the training data", "the validation data")


@dataclass(frozen=True)
class StoredSplitRecord(SplitRecord):
    """The contents of splits.json. A run keeps the field of the format that it began in.

    Attributes:
        format_1: The data directory and fingerprints of a run of format 1.
        format_2: The fingerprints of the training and validation pairs of a run of format 2.
    """

    format_1: Format1Splits | None = None
    format_2: tuple[str, str] | None = None

    def create_splitter(self) -> Splitter:
        if self.format_1:
            return Format1Splitter(self, self.format_1)
        return Format2Splitter(self, self.format_2) if self.format_2 else Splitter(self)


def is_current_format(stored: Mapping[str, object]) -> bool:
    """Returns whether the JSON object of a splits.json needs no migration."""
    return "inherited" in stored


def migrate_record(
    record: StoredSplitRecord | None,
    settings: Mapping[str, str],
    fingerprints: Mapping[str, str],
    read_ancestor: Callable[[Path], SplitRecord | None],
) -> StoredSplitRecord:
    """Completes the record of a run of format 1 or 2, which names ancestors only in its settings.

    Args:
        record: The contents of splits.json. Format 1 has no such file.
        settings: The bindings of config.gin, as text.
        fingerprints: The "identity" of run.json.
        read_ancestor: Returns the record of the run in a directory, or None if there is none.
    """
    paths = {
        name: ast.literal_eval(text)
        for name, text in settings.items()
        if name in _PATH_SETTINGS and text.startswith(("'", '"'))
    }
    train, val = (fingerprints.get(key, "") for key in _FINGERPRINT_KEYS)
    if record is None:
        name = paths.get("DataSource.folder")
        directory = paths.get("DATA_DIR") or (
            name and str(get_home_directory() / "datasets" / name)
        )
        record = StoredSplitRecord(format_1=Format1Splits(directory, train, val))
    elif record.format_1 is None:
        record = dataclasses.replace(record, format_2=(train, val))
    sources = [Path(paths[name]) for name in ("WEIGHTS", "TEACHER") if name in paths]
    directories = [path.parent.parent if path.suffix == ".npz" else path for path in sources]
    ancestors = list(filter(None, map(read_ancestor, directories)))
    return dataclasses.replace(record, inherited=SplitRecord.from_ancestors(ancestors).inherited)
