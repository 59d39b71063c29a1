"""Selects the sample reader of a stored run by its `version`."""

from typing import Any

from rlseg.data.sample_reader import SampleReader
from rlseg.runs.migrations.format_1_decoding import Format1SampleReader
from rlseg.runs.migrations.format_2_decoding import Format2SampleReader

_READER_TYPES: dict[int, type[SampleReader]] = {1: Format1SampleReader, 2: Format2SampleReader}


def migrate_reader(stored: dict[str, Any]) -> dict[str, Any]:
    """Converts the "reading" of a format 2 run.json, whose "pixels" is null if it began as format 1."""
    if stored.get("pixels") is None:
        return {key: value for key, value in stored.items() if key != "pixels"} | {"version": 1}
    return stored | {"version": 2}


def restore_reader(reader: SampleReader) -> SampleReader:
    """Returns a deserialized `reader` as an instance of the class that implements its version."""
    return _READER_TYPES.get(reader.version, SampleReader)(**vars(reader))
