"""The splits of a data directory, with their reader and their inspection results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlseg.data.label_values import IGNORED
from rlseg.data.labels.classes import Classes
from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.data.splitting.examples import fingerprint_pairs
from rlseg.data.splitting.split_record import SplitRecord
from rlseg.data.statistics.class_inference import describe_invalid_values
from rlseg.data.statistics.inspection import PairStats
from rlseg.utils.errors import check_argument, format_list


@dataclass(frozen=True)
class Dataset:
    """An inspected data set.

    Attributes:
        splits: The pairs of each loaded split.
        reader: Decodes the pairs.
        stats: The statistics of each readable pair.
        problems: By split, the errors that stop a run that uses it.
        description: A summary for the user of how the directory was read.
        split_record: The images that a run on this data trains and validates on.
        test_pairs: The pairs of the test split, even if it was not requested and inspected.
    """

    splits: dict[str, list[Pair]]
    reader: SampleReader
    stats: dict[Pair, PairStats]
    problems: dict[str, list[str]]
    description: str
    split_record: SplitRecord
    test_pairs: Sequence[Pair] = ()

    @property
    def classes(self) -> Classes:
        return self.reader.classes

    def validate_splits(self, *splits: str) -> None:
        """Raises UserError if any of `splits` has problems, is empty or is missing."""
        problems = [problem for split in splits for problem in self.problems.get(split, [])]
        noun = "problem" if len(problems) == 1 else "problems"
        check_argument(
            not problems,
            f"The data has {len(problems):,} {noun}; "
            f"`python -m rlseg.check_data` lists them all.{format_list(problems)}",
        )
        for split in splits:
            hint = " Add images, or set VALIDATE_EVERY = 0." if split == "val" else ""
            check_argument(
                self.splits.get(split), f"There is no {split} split.{hint} {self.description}"
            )

    def count_class_pixels(self, split: str) -> np.ndarray:
        """Returns int64 [pairs, classes + 1] pixel counts, with ignored pixels in the last column."""
        counts = np.zeros((len(self.splits[split]), len(self.classes) + 1), np.int64)
        for row, pair in zip(counts, self.splits[split], strict=True):
            if pair not in self.stats:
                continue
            mask = self.stats[pair].mask
            row[IGNORED] = mask.nodata_count
            for count in mask.counts:
                label = self.classes.get_label(count)
                row[IGNORED if label is None else label] += count.pixel_count
        return counts

    def list_image_shapes(self, split: str) -> list[tuple[int, int]]:
        """Returns the (height, width) of each readable example."""
        pairs = self.splits.get(split, [])
        return [self.stats[pair].mask.size[::-1] for pair in pairs if pair in self.stats]

    def list_valid_pairs(self, split: str) -> list[Pair]:
        """Returns the readable pairs whose masks have only valid values."""
        return [
            pair
            for pair in self.splits.get(split, [])
            if pair in self.stats
            and not describe_invalid_values(pair, self.stats[pair].mask, self.classes)
        ]

    def compute_fingerprint(self, split: str) -> str:
        """Returns a hash of the contents and order of a split's files, independent of their paths."""
        return fingerprint_pairs(self.splits.get(split, []), self.stats)
