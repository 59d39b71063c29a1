"""Reproduces the splits of a run of format 1, which did not record them, by its rules."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlseg.data.pairs import Pair
from rlseg.data.sources.label_source import DiscoveryResult
from rlseg.data.sources.pairing.layouts import Layout
from rlseg.data.sources.pairing.pair_lists import apply_pair_list, find_split_files, is_pair_list
from rlseg.data.sources.path_tokens import SPLIT_ALIASES
from rlseg.data.splitting.examples import Examples, fingerprint_pairs
from rlseg.data.splitting.pair_finder import PairFinder
from rlseg.data.splitting.split_record import SplitRecord
from rlseg.data.splitting.splitter import SplitRequest, Splits, Splitter
from rlseg.data.statistics.inspection import PairStats
from rlseg.runs.migrations.format_2_decoding import Format2Decoder
from rlseg.utils.errors import UserError

_LAYOUTS = [
    *(
        Layout(pattern.replace("*", images), pattern.replace("*", masks))
        for pattern in ("*/{split}", "{split}/*", "*")
        for images in ("images", "imgs", "img")
        for masks in ("masks", "annotations", "labels")
    ),
    Layout("img_dir/{split}", "ann_dir/{split}"),
    Layout("{split}", "{split}annot"),
    Layout("{split}", "{split}_labels"),
    Layout("{split}", "{split}", mask_suffix="_mask"),
    Layout("JPEGImages", "SegmentationClass", name_lists="ImageSets/Segmentation"),
]


@dataclass(frozen=True)
class Format1Splits:
    """All that a run of format 1 recorded: its data directory and two fingerprints."""

    directory: str | None
    train: str
    val: str


class Format1Splitter(Splitter):
    def __init__(self, record: SplitRecord, stored: Format1Splits) -> None:
        super().__init__(record)
        self._stored = stored

    def reproduce_splits(self, request: SplitRequest) -> Splits | None:
        """Splits the run's data set by its original rules. Returns None for any other data."""
        root = request.finder.directory.root
        if not (pairing := _find_pairs(request.finder, root)):
            return None
        inspected = [split for split in SPLIT_ALIASES if split != "test" or split in request.splits]
        examples = Examples.from_pairing(root, pairing, inspected, _FirstSliceDecoder())
        if "val" not in pairing.splits and "train" in pairing.splits:
            holdout = _draw_holdout(examples.get_split_stats("train"), request.holdout_fraction)
            examples = examples.with_holdout(holdout)
            pairing.notes.append(
                "It has no validation split, so the run's holdout rule is applied."
            )
        if _matches_fingerprints(examples, self._stored):
            return Splits(pairing, examples, self._complete_record(examples))
        if Path(self._stored.directory or root) != root or self.recover_record(request).train:
            return None
        pairing.notes.append(
            "Its files have changed, so the run may have trained on some of these."
        )
        return Splits(pairing, examples, self.record)

    def recover_record(self, request: SplitRequest) -> SplitRecord:
        """Lists the run's images, if its data directory or the requested one has all of them."""
        if self.record.train:
            return self.record
        requested_root = request.finder.directory.root
        roots = dict.fromkeys([Path(self._stored.directory or requested_root), requested_root])
        for root in filter(Path.is_dir, roots):
            with contextlib.suppress(UserError):
                if pairing := _find_pairs(request.finder, root):
                    examples = Examples.from_pairing(
                        root, pairing, ("train", "val"), _FirstSliceDecoder()
                    )
                    if recorded := _recover_splits(examples, self._stored):
                        return self._complete_record(recorded)
        return self.record

    def _complete_record(self, examples: Examples) -> SplitRecord:
        images = SplitRecord.from_splits(examples.splits, examples.stats)
        return dataclasses.replace(self.record, train=images.train, val=images.val)


class _FirstSliceDecoder(Format2Decoder):
    """Format 1 trained on only the first slice of a stack."""

    cache_key = "2-flat"

    def count_slices(self, path: Path) -> int:
        return 1


def _find_pairs(finder: PairFinder, root: Path) -> DiscoveryResult | None:
    return finder.apply_lists(root, lambda: _match_layouts(root, finder.layouts))


def _match_layouts(root: Path, layouts: Sequence[Layout] | None) -> DiscoveryResult | None:
    """Pairs the files of `root`, or of a subdirectory, by list files and known layouts."""
    for directory in (root, *sorted(path for path in root.iterdir() if path.is_dir())):
        lists = {
            split: path
            for split, path in find_split_files(directory.iterdir()).items()
            if is_pair_list(path)
        }
        candidates = () if {"train", "val"} <= lists.keys() else layouts or _LAYOUTS
        pairing = next(
            filter(None, (layout.find(directory) for layout in candidates)), DiscoveryResult("")
        )
        for split, path in lists.items():
            apply_pair_list(pairing, split, path, [directory])
        if pairing.splits:
            return pairing
    return None


def _draw_holdout(
    stats: Mapping[Pair, PairStats], fraction: float, count: int | None = None
) -> set[Pair]:
    """Maps digests to [0, 1), and selects the lowest `count`, or else those up to `fraction`."""
    hashes = {
        pair: int(pair_stats.image.digest[:8], 16) / 2**32 for pair, pair_stats in stats.items()
    }
    sorted_hashes = sorted(set(hashes.values()))
    if count is not None:
        return set(sorted(hashes, key=hashes.__getitem__)[:count])
    threshold = (
        min(max(fraction, sorted_hashes[0]), sorted_hashes[-2]) if len(sorted_hashes) > 1 else -1
    )
    return {pair for pair, value in hashes.items() if value <= threshold}


def _matches_fingerprints(examples: Examples, recorded: Format1Splits) -> bool:
    fingerprints = [
        fingerprint_pairs(examples.splits.get(split, []), examples.stats)
        for split in ("train", "val")
    ]
    return fingerprints == [recorded.train, recorded.val]


def _recover_splits(examples: Examples, recorded: Format1Splits) -> Examples | None:
    """Returns the run's splits, or None. If files were added, the run's are the oldest ones."""
    counts = [text.partition(" ")[0] for text in (recorded.train, recorded.val)]
    if "val" not in examples.splits and all(map(str.isdecimal, counts)):
        stats = examples.get_split_stats("train")
        oldest_first = sorted(
            stats, key=lambda p: max(p.image.stat().st_mtime, p.mask.stat().st_mtime)
        )
        oldest = {pair: stats[pair] for pair in oldest_first[: sum(map(int, counts))]}
        examples = Examples({"train": [pair for pair in stats if pair in oldest]}, oldest, {})
        examples = examples.with_holdout(_draw_holdout(oldest, 0, int(counts[1])))
    return examples if _matches_fingerprints(examples, recorded) else None
