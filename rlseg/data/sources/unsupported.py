"""Describes the files that may contain labels or images in a format that no source reads."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rlseg.data.image_io.images import UNSUPPORTED_SUFFIXES
from rlseg.data.sources.label_source import DirectoryListing

ARRAY_SUFFIXES = (*UNSUPPORTED_SUFFIXES, ".npy", ".npz", ".mat", ".h5")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_VECTOR_SUFFIXES = (".shp", ".gpkg", ".kml", ".svg")
_DESCRIPTIONS = {
    **{suffix: f"{suffix}; convert to PNG or TIFF" for suffix in ARRAY_SUFFIXES},
    **{suffix: f"{suffix} archive; extract it" for suffix in _ARCHIVE_SUFFIXES},
    **{suffix: f"{suffix} vectors; rasterize to masks" for suffix in _VECTOR_SUFFIXES},
    ".geojson": "GeoJSON; rasterize to masks",
    ".roi": "ImageJ regions; export them as masks",
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON without COCO or Labelme outlines"),
    ".xml": "XML without CVAT outlines",
    **dict.fromkeys((".csv", ".tsv", ".parquet", ".xlsx"), "table"),
}
_RUN_LENGTHS = re.compile(rb"EncodedPixels|\brle|[,;\t\"\[]\d+ \d+ \d+ \d+", re.IGNORECASE)
_MAX_OPENED_FILES = 20
_MAX_EXAMPLE_FILES = 3
_HEADER_BYTES = 4096


def describe_unsupported_files(
    listing: DirectoryListing, suffixes: Iterable[str] = _DESCRIPTIONS
) -> list[str]:
    """Returns a line for each format among `suffixes`, with its file count and example names."""
    suffixes = tuple(suffixes)
    paths_by_suffix = defaultdict(list)
    for path in listing.label_files(*suffixes):
        suffix = next(filter(path.name.lower().endswith, suffixes))
        paths_by_suffix[suffix].append(path)
    lines = []
    for suffix, paths in paths_by_suffix.items():
        detected = {
            path: description
            for path in paths[:_MAX_OPENED_FILES]
            if (description := _detect_format(path))
        }
        # Files that were identified by their content come first.
        examples = list(dict.fromkeys([*detected, *paths]))[:_MAX_EXAMPLE_FILES]
        format_description = next(iter(detected.values()), _DESCRIPTIONS[suffix])
        names = ", ".join(map(listing.format_path, examples))
        lines.append(f"{len(paths):,} {format_description} ({names})")
    return lines


def _detect_format(path: Path) -> str | None:
    """Returns a description of the file's format, if its content identifies one."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                has_regions = any(name.lower().endswith(".roi") for name in archive.namelist())
            return f".zip of {_DESCRIPTIONS['.roi']}" if has_regions else None
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES).replace(b"\0", b"")
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    if path.suffix.lower() in (".csv", ".tsv") and _RUN_LENGTHS.search(header):
        return "CSV of run lengths; decode to masks"
    return _DESCRIPTIONS[".geojson"] if b'"Feature' in header else None
