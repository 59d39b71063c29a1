"""Draws a stratified holdout without dividing groups."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

from rlseg.data.pairs import Pair
from rlseg.data.splitting.grouping import Grouping, LabelValues
from rlseg.data.statistics.duplicates import group_similar_images, strip_copy_suffix
from rlseg.data.statistics.inspection import PairStats

Stats = Mapping[Pair, PairStats]
_MIN_HOLDOUT_SIZE = 3


def list_label_values(stats: Stats) -> LabelValues:
    """Returns the values in each example's labels, except those that occur only along edges."""
    return {
        pair: {
            (count.value, count.colour, count.name) for count in mask.counts if count.interior_count
        }
        for pair, (_, mask) in stats.items()
    }


def draw_validation_pairs(
    stats: Stats, fraction: float, previous_splits: Mapping[Pair, str], grouping: Grouping
) -> set[Pair]:
    """Selects about `fraction` of the examples, such that rare classes and strata are included.

    Args:
        stats: The examples to select from.
        fraction: The target size of the holdout.
        previous_splits: Examples that keep their split, as does the rest of their group.
        grouping: The groups and strata, in addition to near-duplicates and label values.
    """
    selected = {pair for pair, split in previous_splits.items() if split == "val"}
    if len(previous_splits) == len(stats) and 0 < len(selected) < len(stats):
        return selected
    groups = _merge_groups(stats, grouping.groups)
    candidates = []
    for group in groups:
        splits = {previous_splits[pair] for pair in group if pair in previous_splits}
        if splits == {"val"}:
            selected.update(group)
        elif not splits:
            candidates.append(group)
    if len(selected) == len(stats):
        selected = set()
        candidates = groups
    features = {
        pair: {*values, grouping.strata.get(pair)}
        for pair, values in list_label_values(stats).items()
    }
    target_size = max(round(fraction * len(stats)), min(_MIN_HOLDOUT_SIZE, len(stats) // 4), 1)
    holdout = _Holdout(features, selected, min(target_size, len(stats) - 1))
    holdout.fill(candidates, fraction)
    return holdout.pairs


class _Holdout:
    """A growing holdout. A feature is a label value or a stratum."""

    def __init__(
        self, features: Mapping[Pair, set[Hashable]], pairs: set[Pair], target_size: int
    ) -> None:
        self.features = features
        self.pairs = pairs
        self.target_size = target_size
        self.total_counts = self._count_features(list(features))
        self.counts = self._count_features(list(pairs))

    def fill(self, candidates: list[list[Pair]], fraction: float) -> None:
        """Adds one group with each feature, then each feature's fraction, the rarest first."""
        groups_by_feature = defaultdict(list)
        for group in candidates:
            for feature in self._count_features(group):
                groups_by_feature[feature].append(group)
        rarest_first = sorted(groups_by_feature, key=lambda x: (self.total_counts[x], repr(x)))
        for quota_fraction in (0, fraction, 1):
            # The last pass only fills up, which must not favour the rare features.
            for feature in rarest_first[::-1] if quota_fraction == 1 else rarest_first:
                quota = max(round(quota_fraction * self.total_counts[feature]), 1)
                for group in groups_by_feature[feature]:
                    if self.counts[feature] >= quota or len(self.pairs) >= self.target_size:
                        break
                    if len(self.pairs) + len(group) <= self.target_size and self._can_add(group):
                        self._add(group)
        self._add_oversized_group([group for group in candidates if group[0] not in self.pairs])

    def _add_oversized_group(self, candidates: list[list[Pair]]) -> None:
        """Adds the smallest group if that is nearer to the target size than stopping short."""
        allowed = [group for group in candidates if self._can_add(group)]
        group = min(allowed or ([] if self.pairs else candidates), key=len, default=[])
        is_nearer = not self.pairs or len(self.pairs) + len(group) / 2 < self.target_size
        if is_nearer and len(self.pairs) + len(group) < len(self.features):
            self._add(group)

    def _can_add(self, group: list[Pair]) -> bool:
        """Returns whether the group is new, and leaves training an example of every feature."""
        return group[0] not in self.pairs and all(
            self.counts[feature] + count < self.total_counts[feature]
            for feature, count in self._count_features(group).items()
        )

    def _add(self, group: list[Pair]) -> None:
        self.pairs.update(group)
        self.counts.update(self._count_features(group))

    def _count_features(self, pairs: list[Pair]) -> Counter[Hashable]:
        return Counter(feature for pair in pairs for feature in self.features[pair])


def _merge_groups(stats: Stats, group_keys: Mapping[Pair, str]) -> list[list[Pair]]:
    """Joins slices, copies, near-duplicates and `group_keys`, in an order set by content alone."""
    pairs = sorted(stats, key=lambda pair: (stats[pair].image.digest, pair.page or 0))
    keys = []
    for pair in pairs:
        base_path = f"{pair.image.parent}/{strip_copy_suffix(pair.image.stem)}"
        keys.append((stats[pair].image.digest, base_path, group_keys.get(pair, base_path)))
    groups = defaultdict(list)
    group_indices = group_similar_images([stats[pair].image.thumbnail for pair in pairs], keys)
    for pair, index in zip(pairs, group_indices.tolist(), strict=True):
        groups[index].append(pair)

    def hash_group(group: list[Pair]) -> bytes:
        # The minimum of many digests is small, which would sort large groups first.
        return hashlib.sha256(stats[group[0]].image.digest.encode()).digest()

    return sorted(groups.values(), key=hash_group)
