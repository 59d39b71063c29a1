"""Finds the pairs of a run of format 2, whose pairing rules differed, by its recorded images."""

import contextlib
import dataclasses
from collections.abc import Iterator

from rlseg.data.sources import discovery
from rlseg.data.sources.label_source import DirectoryListing
from rlseg.data.sources.path_tokens import SPLIT_ALIASES
from rlseg.data.splitting.examples import Examples, fingerprint_pairs
from rlseg.data.splitting.split_record import SplitRecord
from rlseg.data.splitting.splitter import SplitRequest, Splits, Splitter
from rlseg.data.statistics.inspection import compute_file_digest
from rlseg.runs.migrations.format_2_decoding import Format2Decoder
from rlseg.utils.errors import UserError


class Format2Splitter(Splitter):
    """Selects the images of `record`, paired so that their splits have the given `fingerprints`."""

    def __init__(self, record: SplitRecord, fingerprints: tuple[str, str]) -> None:
        super().__init__(record)
        self._fingerprints = fingerprints

    def reproduce_splits(self, request: SplitRequest) -> Splits | None:
        """Returns the run's examples, or None if the data directory lacks any of them."""
        sources = request.finder.sources or [source() for source in discovery.DEFAULT_SOURCE_TYPES]
        inspected = [split for split in SPLIT_ALIASES if split != "test" or split in request.splits]
        for directory in _list_candidates(request.finder.directory, self.record):
            for source in sources:
                finder = dataclasses.replace(request.finder, directory=directory, sources=[source])
                with contextlib.suppress(UserError):
                    if not (pairing := finder.find_pairs()):
                        continue
                    examples = Examples.from_pairing(
                        directory.root, pairing, inspected, Format2Decoder()
                    )
                    if recorded := _select_recorded(examples, self.record, self._fingerprints):
                        pairing.notes.append(
                            "The run's recorded images and holdout are used, and no others."
                        )
                        return Splits(pairing, recorded, self.record)
        return None


def _list_candidates(listing: DirectoryListing, record: SplitRecord) -> Iterator[DirectoryListing]:
    yield dataclasses.replace(listing, verify=False)
    digests = {image.digest for image in (*record.train, *record.val)}
    images = [path for path in listing.image_files if compute_file_digest(path) in digests]
    if len(images) >= len(digests):
        yield dataclasses.replace(listing, images=images, verify=False)


def _select_recorded(
    examples: Examples, record: SplitRecord, fingerprints: tuple[str, str]
) -> Examples | None:
    splits = {}
    for split, images in (("train", record.train), ("val", record.val)):
        digests = {image.digest for image in images}
        stats = examples.get_split_stats(split if split in examples.splits else "train")
        splits[split] = [pair for pair in stats if stats[pair].image.digest in digests]
    if tuple(fingerprint_pairs(pairs, examples.stats) for pairs in splits.values()) != fingerprints:
        return None
    splits = examples.splits | splits
    kept_pairs = {pair for pairs in splits.values() for pair in pairs}
    stats = {pair: stats for pair, stats in examples.stats.items() if pair in kept_pairs}
    return Examples(splits, stats, examples.errors)
