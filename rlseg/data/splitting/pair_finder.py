"""Finds the pairs of each split from list files and label sources."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlseg.data.sources import discovery
from rlseg.data.sources.label_source import DirectoryListing, DiscoveryResult, LabelSource
from rlseg.data.sources.pairing.layouts import Layout
from rlseg.data.sources.pairing.pair_lists import apply_pair_list


@dataclass(frozen=True)
class PairFinder:
    """The settings that assign files to splits.

    Attributes:
        directory: The listed data directory.
        sources: The label sources to try, or None for the default ones.
        layouts: Fixed layouts that replace `sources`.
        list_names: By split, the name of a list file in the data directory.
        external_lists: By split, a list file at any path. If there is one, no source is tried.
    """

    directory: DirectoryListing
    sources: Sequence[LabelSource] | None
    layouts: Sequence[Layout] | None
    list_names: Mapping[str, str | None]
    external_lists: Mapping[str, Path] = field(default_factory=dict)

    def find_pairs(self) -> DiscoveryResult | None:
        return self.apply_lists(
            self.directory.root,
            lambda: discovery.find_pairs(self.directory, self.sources, self.layouts),
        )

    def apply_lists(
        self, root: Path, find_pairs: Callable[[], DiscoveryResult | None]
    ) -> DiscoveryResult | None:
        """Reads the splits that have list files from those, and the others from `find_pairs`."""
        paths = {split: root / name for split, name in self.list_names.items() if name}
        lists = {split: (path, [root, path.parent]) for split, path in paths.items()}
        # An external list refers to the files near it, even if `root` has the same names.
        for split, path in self.external_lists.items():
            lists[split] = path, [*path.parents[:2], root]
        is_complete = self.external_lists or {"train", "val"} <= lists.keys()
        pairing = None if is_complete else find_pairs()
        for split, (path, roots) in lists.items():
            pairing = pairing or DiscoveryResult("")
            apply_pair_list(pairing, split, path, roots)
        return pairing
