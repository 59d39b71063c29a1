"""The stored record of the images that a run trained and validated on."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rlseg.data.pairs import Pair
from rlseg.data.statistics.duplicates import (
    THUMBNAIL_SIZE,
    compute_correlation,
    find_copies,
)
from rlseg.data.statistics.inspection import ImageStats, PairStats

Stats = Mapping[Pair, PairStats]


@dataclass(frozen=True)
class RecordedImage:
    """Identifies an image, even after it is moved or re-encoded.

    Attributes:
        name: The display name of the example.
        digest: The hash of the image file.
        thumbnail: Greyscale pixels, in base64.
    """

    name: str
    digest: str
    thumbnail: str  # grey pixels, in base 64

    def __post_init__(self) -> None:
        if len(self.pixels) != THUMBNAIL_SIZE**2:
            raise ValueError(f"the thumbnail of {self.name} has the wrong size")

    @classmethod
    def from_stats(cls, pair: Pair, stats: PairStats) -> "RecordedImage":
        return cls.from_image(pair.name, stats.image)

    @classmethod
    def from_image(cls, name: str, stats: ImageStats) -> "RecordedImage":
        return cls(name, stats.digest, base64.b64encode(stats.thumbnail).decode())

    @property
    def stem(self) -> str:
        return _get_stem(self.name)

    @property
    def pixels(self) -> bytes:
        return base64.b64decode(self.thumbnail)


@dataclass(frozen=True)
class SplitRecord:
    """The images that a run trained and validated on, which later commands must respect.

    Attributes:
        train: The labelled training images.
        val: The validation images.
        inherited: The training images of the --weights and --teacher runs and of their ancestors.
        unlabelled: The unlabelled training images.
    """

    train: list[RecordedImage] = field(default_factory=list)
    val: list[RecordedImage] = field(default_factory=list)
    inherited: list[RecordedImage] = field(default_factory=list)
    unlabelled: list[RecordedImage] = field(default_factory=list)

    @property
    def trained(self) -> list[RecordedImage]:
        """Every image that the run or an ancestor trained on."""
        return [*self.train, *self.unlabelled, *self.inherited]

    @classmethod
    def from_splits(cls, splits: Mapping[str, Sequence[Pair]], stats: Stats) -> "SplitRecord":
        train, val = (
            [
                RecordedImage.from_stats(pair, stats[pair])
                for pair in splits.get(split, [])
                if pair in stats
            ]
            for split in ("train", "val")
        )
        return cls(train, val)

    @classmethod
    def from_ancestors(cls, ancestors: Sequence["SplitRecord"]) -> "SplitRecord":
        """Returns the constraints on a new run: its ancestors' holdouts and training images."""
        trained = (image for ancestor in ancestors for image in ancestor.trained)
        val = [image for ancestor in ancestors for image in ancestor.val]
        return cls(val=val, inherited=list(dict.fromkeys(trained)))

    def match_splits(self, stats: Stats) -> tuple[dict[Pair, str], bool]:
        """Matches pairs to recorded images by digest, by thumbnail and by file stem.

        Returns:
            The recorded split of each matched pair, and whether the pairs are the run's data set.
        """
        entries = [_Entry("val", image) for image in self.val]
        entries += [_Entry("train", image) for image in self.trained]
        split_by_digest = {image.digest: split for split, image in entries}
        exact_matches = {
            pair: split_by_digest[image.digest]
            for pair, (image, _) in stats.items()
            if image.digest in split_by_digest
        }
        thumbnails = {
            pair: stats[pair].image.thumbnail for pair in stats if pair not in exact_matches
        }
        copies = find_copies(list(thumbnails.values()), [image.pixels for _, image in entries])
        visual_matches = {
            pair: entries[copies[index]] for index, pair in enumerate(thumbnails) if index in copies
        }
        entry_by_stem = {entry.image.stem: entry for entry in entries}
        stem_matches = {
            pair: entry_by_stem[_get_stem(pair.name)]
            for pair in thumbnails
            if _get_stem(pair.name) in entry_by_stem
        }
        # If the stems are equal, a copy may differ in brightness or bit depth.
        confirmed_matches = {
            pair: entry
            for pair, entry in stem_matches.items()
            if compute_correlation(thumbnails[pair], entry.image.pixels) > 0.99
        }
        matches = visual_matches | confirmed_matches
        matched_digests = {stats[pair].image.digest for pair in exact_matches}
        matched_digests.update(entry.image.digest for entry in matches.values())
        covers_record = 2 * len(matched_digests) > len(split_by_digest)
        covers_data = 2 * (len(exact_matches) + len(matches)) > len(stats)
        is_same_dataset = covers_record or covers_data
        if not is_same_dataset:
            matches = confirmed_matches  # in other data, a visual match may be a coincidence
        elif len(entry_by_stem) == len(split_by_digest):
            fallback_matches = {
                pair: entry
                for pair, entry in stem_matches.items()
                if entry.image.digest not in matched_digests
            }
            matches = fallback_matches | matches
        splits = exact_matches | {pair: entry.split for pair, entry in matches.items()}
        return splits, is_same_dataset


class _Entry(NamedTuple):
    split: str
    image: RecordedImage


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0]
