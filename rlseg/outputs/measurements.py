"""Writes measurements.csv: the area, object count and confidence of each class in each image."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from rlseg.data.image_io.images import list_images
from rlseg.data.pairs import escape_non_utf8
from rlseg.inference.prediction import Prediction
from rlseg.outputs.names import find_summary_path
from rlseg.utils.output_directory import Transaction
from rlseg.utils.output_manifest import OutputManifest
from rlseg.visualization.drawing import fill_nodata

COLUMNS = ("image", "class", "pixels", "share", "objects", "confidence", "slice", "mask")
Row = dict[str, object]


def measure_classes(
    prediction: Prediction, class_names: Sequence[str], valid_mask: np.ndarray | None = None
) -> Iterator[Row]:
    """Yields a row for each class, over the pixels of `valid_mask`. Objects are 8-connected."""
    labels = fill_nodata(prediction.labels, valid_mask, len(class_names))
    valid_count = labels.size if valid_mask is None else np.count_nonzero(valid_mask)
    # SciPy returns no bounding box for the value 0 or for an absent class.
    class_boxes = ndimage.find_objects(labels, len(class_names))[:-1]
    boxes = [(slice(None),), *(box or (slice(1),) for box in class_boxes)]
    # Count objects before the confidence is computed, since each needs four bytes per pixel.
    object_counts = [
        ndimage.label(labels[box] == i, np.ones((3, 3)))[1] for i, box in enumerate(boxes)
    ]
    for index, (name, box) in enumerate(zip(class_names, boxes, strict=True)):
        class_mask = labels[box] == index
        pixel_count = np.count_nonzero(class_mask)
        confidence_sum = prediction.confidence[box].sum(where=class_mask, dtype=np.float64)
        yield {
            "class": _escape_formula(name),
            "pixels": pixel_count,
            "share": f"{pixel_count / valid_count:.8g}" if valid_count else "",
            "objects": object_counts[index],
            "confidence": f"{confidence_sum / pixel_count:.4f}" if pixel_count else "",
        }


class MaskMeasurements(NamedTuple):
    """One mask's rows as CSV text, which needs far less memory than dictionaries."""

    mask: Path
    lines: str


def format_measurements(
    slices: Sequence[Sequence[Row]], image: Path, mask: Path
) -> MaskMeasurements:
    """Formats the rows of an image's `slices` as CSV. Only a stack's are numbered, from 1."""
    path_columns = {"image": _escape_formula(_format_path(image)), "mask": _format_path(mask)}
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, COLUMNS)
    for slice_number, rows in enumerate(slices, 1):
        writer.writerows(
            {**row, **path_columns, "slice": slice_number if len(slices) > 1 else ""}
            for row in rows
        )
    return MaskMeasurements(mask, buffer.getvalue())


class MeasurementTable:
    """Updates measurements.csv, which has rows only for masks that are still as predicted."""

    def __init__(self, manifest: OutputManifest) -> None:
        self._manifest = manifest
        masks = filter(manifest.is_unchanged, list_images(manifest.directory / "masks"))
        self._valid_masks = {_format_path(mask.relative_to(manifest.directory)) for mask in masks}

    def find_path(self) -> Path:
        return find_summary_path(self._manifest, self._manifest.directory / "measurements", ".csv")

    def stage(self, transaction: Transaction, measurements: Sequence[MaskMeasurements]) -> None:
        """Stages the table with `measurements` instead of the earlier rows of the same images."""
        path = self.find_path()
        new_masks = {_format_path(measured.mask) for measured in measurements}
        self._valid_masks |= new_masks
        # A mask can replace one with another suffix.
        replaced_stems = {mask.rpartition(".")[0] for mask in new_masks}
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, COLUMNS)
        writer.writeheader()
        if path.exists():  # version 0.2.0 wrote a byte-order mark in some tables
            with path.open(encoding="utf-8-sig", newline="") as file:
                writer.writerows(
                    row
                    for row in csv.DictReader(file)
                    if row["mask"] in self._valid_masks
                    and row["mask"].rpartition(".")[0] not in replaced_stems
                )
        text = buffer.getvalue() + "".join(measured.lines for measured in measurements)
        # No byte-order mark, which `csv.DictReader` would make part of the first column's name.
        transaction.write(path, text.encode("utf-8"))


def _format_path(path: Path) -> str:
    return escape_non_utf8(path.as_posix())


def _escape_formula(name: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would evaluate `name` as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
