"""The inspected pairs of each split, with one pair for each slice of a stack."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlseg.data.decoding import Decoder
from rlseg.data.pairs import Pair
from rlseg.data.sources.label_source import DiscoveryResult
from rlseg.data.statistics.inspection import PairStats, inspect_pairs


@dataclass
class Examples:
    """The inspected examples of some splits.

    Attributes:
        splits: The pairs of each split.
        stats: The statistics of each readable pair.
        errors: The error message of each invalid pair.
    """

    splits: dict[str, list[Pair]]
    stats: dict[Pair, PairStats]
    errors: dict[Pair, str]

    @classmethod
    def from_pairing(
        cls, root: Path, pairing: DiscoveryResult, split_names: Iterable[str], decoder: Decoder
    ) -> "Examples":
        """Inspects the named splits of `pairing`, and expands each stack into its slices."""
        file_pairs = {name: pairing.splits[name] for name in split_names if name in pairing.splits}
        all_pairs = [pair for pairs in file_pairs.values() for pair in pairs]
        slice_stats, errors = inspect_pairs(root, all_pairs, decoder)
        splits = {
            split: [example for pair in pairs for example in slice_stats.get(pair, [pair])]
            for split, pairs in file_pairs.items()
        }
        stats = dict(item for slices in slice_stats.values() for item in slices.items())
        return cls(splits, stats, errors)

    def get_split_stats(self, split: str) -> dict[Pair, PairStats]:
        return {pair: self.stats[pair] for pair in self.splits.get(split, []) if pair in self.stats}

    def remove(self, split: str, pairs: set[Pair]) -> list[Pair]:
        """Removes `pairs` from `split`, and returns them in their order there."""
        removed = [pair for pair in self.splits.get(split, []) if pair in pairs]
        if removed:
            self.splits[split] = [pair for pair in self.splits[split] if pair not in pairs]
        return removed

    def drop_split(self, split: str) -> None:
        for pair in set(self.splits.pop(split, [])).difference(*self.splits.values()):
            self.stats.pop(pair, None)

    def with_holdout(self, holdout: set[Pair]) -> "Examples":
        """Returns a copy whose validation split is `holdout`, taken from the training split."""
        splits = {
            "train": [pair for pair in self.splits["train"] if pair not in holdout],
            "val": [pair for pair in self.splits["train"] if pair in holdout],
        }
        other_splits = {name: pairs for name, pairs in self.splits.items() if name not in splits}
        return dataclasses.replace(self, splits=splits | other_splits)


def fingerprint_pairs(pairs: Sequence[Pair], stats: Mapping[Pair, PairStats]) -> str:
    pair_stats = [stats[pair] for pair in pairs if pair in stats]
    return fingerprint_digests([image.digest + mask.digest for image, mask in pair_stats], "pairs")


def fingerprint_digests(digests: Sequence[str], unit: str) -> str:
    """Returns the count of `digests`, in `unit`, and a hash of their values and order."""
    return f"{len(digests)} {unit}, {hashlib.sha256(''.join(digests).encode()).hexdigest()[:12]}"
