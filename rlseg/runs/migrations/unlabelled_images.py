"""Selects the unlabelled images that a run of format 1 or 2 began with, so that it can resume."""

from collections.abc import Collection, Sequence
from pathlib import Path

from rlseg.data.dataset import Dataset
from rlseg.data.image_io.images import COMMON_SUFFIXES, list_images
from rlseg.data.pairs import Pair
from rlseg.data.splitting.split_record import RecordedImage
from rlseg.data.statistics.duplicates import find_copies
from rlseg.data.unlabelled_images import UnlabelledImageFinder
from rlseg.runs.migrations.split_records import StoredSplitRecord


def create_unlabelled_finder(dataset: Dataset) -> UnlabelledImageFinder:
    """Returns the finder for the run format by whose rules `dataset` was split."""
    record = dataset.split_record
    if isinstance(record, StoredSplitRecord) and record.format_1:
        return _Format1Finder(dataset)
    if isinstance(record, StoredSplitRecord) and record.format_2:
        return _Format2Finder(dataset)
    return UnlabelledImageFinder(dataset)


class _Format1Finder(UnlabelledImageFinder):
    """Excludes only exact copies of the training and validation files."""

    def list_paths(self, directory: Path) -> list[Path]:
        return list_images(directory, COMMON_SUFFIXES)

    def list_test_pairs(self) -> Sequence[Pair]:
        return ()

    def match_scored_images(
        self, images: Sequence[RecordedImage], scored: Sequence[RecordedImage]
    ) -> Collection[int]:
        return ()


class _Format2Finder(UnlabelledImageFinder):
    """Matches scored images by their thumbnails only."""

    def match_scored_images(
        self, images: Sequence[RecordedImage], scored: Sequence[RecordedImage]
    ) -> Collection[int]:
        return find_copies([image.pixels for image in images], [image.pixels for image in scored])
