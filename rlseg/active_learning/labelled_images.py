"""Identifies images that already have labels, so that they are not suggested."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlseg.data.data_source import DataSource
from rlseg.data.image_io.pixels import PixelFormat
from rlseg.data.labels.classes import Classes
from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.data.sources.path_tokens import SPLIT_ALIASES
from rlseg.data.statistics.duplicates import find_copies
from rlseg.data.statistics.inspection import ImageStats
from rlseg.runs.trained_run import TrainedRun
from rlseg.utils.errors import UserError

logger = logging.getLogger(__name__)

_PLACEHOLDER_CLASSES = Classes(["background", "object"], [0, 1], [0, 1], [])  # no labels are read


class LabelledData(NamedTuple):
    """The images that already have labels.

    Attributes:
        train: The training pairs. Candidates that are similar to them rank lower.
        files: The image and label paths of every split.
        thumbnails: For detecting resized or re-encoded copies.
        digests: For detecting exact copies.
        class_areas: [classes], each class's area fraction summed over the training images.
        reader: Decodes these images and the unlabelled ones.
    """

    train: Sequence[Pair]
    files: set[Path]
    thumbnails: list[bytes]
    digests: set[str]
    class_areas: np.ndarray
    reader: SampleReader

    def sample_train_pairs(self, max_count: int) -> list[Pair]:
        """Returns at most `max_count` training pairs, evenly spaced."""
        count = min(max_count, len(self.train))
        return [self.train[index * len(self.train) // count] for index in range(count)]

    def find_labelled_indices(
        self, images: Sequence[Path], stats: Sequence[ImageStats]
    ) -> set[int]:
        """Returns the indices of the `images` that have labels or are copies of labelled images."""
        indices = {index for index, path in enumerate(images) if _has_label_file(path.absolute())}
        indices |= {index for index, image in enumerate(stats) if image.digest in self.digests}
        thumbnails = [image.thumbnail for image in stats]
        return indices.union(
            find_copies(thumbnails, self.thumbnails + [thumbnails[i] for i in indices])
        )


def load_labelled_data(
    data_dir: str | None, source: DataSource, run: TrainedRun | None
) -> LabelledData:
    """Loads `data_dir`, or else the run's dataset, and adds the fingerprints in its splits.json.

    The fingerprints identify the run's images even if its dataset no longer exists.
    """
    stored_splits = run.run_directory.read_splits() if run else None
    fingerprints = [*stored_splits.train, *stored_splits.val] if stored_splits else []
    thumbnails = [image.pixels for image in fingerprints]
    digests = {image.digest for image in fingerprints}
    pixel_format = PixelFormat(tuple(source.bands or ()), source.value_range)
    reader = run.reader if run else SampleReader(_PLACEHOLDER_CLASSES, pixel_format)
    fingerprints_only = LabelledData(
        [], set(), thumbnails, digests, np.zeros(len(reader.classes)), reader
    )
    if not (data_dir or run):
        return fingerprints_only
    source = dataclasses.replace(source, directory=data_dir or source.directory, create=None)
    try:
        splitter = stored_splits.create_splitter() if stored_splits else None
        dataset = source.load(list(SPLIT_ALIASES), run.reader if run else None, splitter)
    except UserError as error:
        if data_dir:
            raise
        logger.info(f"Skipping the run's dataset, which cannot be loaded. {error}")
        return fingerprints_only
    pairs = [pair for split in dataset.splits.values() for pair in split]
    counts = dataset.count_class_pixels("train")
    return LabelledData(
        dataset.list_valid_pairs("train"),
        {path.resolve() for pair in pairs for path in (pair.image, *pair.label_files)},
        thumbnails + [stats.image.thumbnail for stats in dataset.stats.values()],
        digests | {stats.image.digest for stats in dataset.stats.values()},
        (counts / np.maximum(counts.sum(1, keepdims=True), 1)).sum(0)[:-1],
        dataset.reader,
    )


def _has_label_file(image: Path) -> bool:
    """Returns whether `image` has a Labelme file, or a label file in a sibling of `images/`."""
    labelme_path = image.with_suffix(".json")
    if labelme_path.is_file() and b'"shapes"' in labelme_path.read_bytes():
        return True
    return any(
        (parent.with_name(sibling_name) / image.relative_to(parent)).with_suffix(suffix).is_file()
        for parent in image.parents
        if parent.name.lower() == "images"
        for sibling_name in ("masks", "annotations", "labels")
        for suffix in (".png", ".tif", ".txt")
    )
