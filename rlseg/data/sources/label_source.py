"""The interface of a label source, which finds the pairs of one label format in a directory."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from rlseg.data.image_io.images import SUFFIXES
from rlseg.data.labels.table_parsing import ClassEntry
from rlseg.data.pairs import Pair
from rlseg.data.sources.path_tokens import (
    AUXILIARY_WORDS,
    IMAGE_WORDS,
    MASK_WORDS,
    find_first_split,
    parse_split,
    tokenize_name,
)
from rlseg.utils.errors import UserError

Selection = tuple[Sequence[Path], Sequence[Path]]  # the files for --images and for --masks


class PairingError(UserError):
    """Reports an ambiguous or wrong pairing, with `selections` of files that may resolve it."""

    def __init__(self, message: str, selections: Sequence[Selection] = ()) -> None:
        super().__init__(message)
        self.selections = selections


class UnsupportedLabelsError(UserError):
    """Reports labels that any other source would misread, so that no other source is tried."""


@dataclass
class DiscoveryResult:
    """The pairs that a label source found.

    Attributes:
        description: the format or files that the pairs came from, for messages.
        splits: the pairs of each split.
        problems: for each split, the errors that must be fixed before it is used.
        notes: informational messages for the user.
        class_names: the class names, in the order that annotation files declare them.
        listed_splits: the splits that were read from pair lists.
        has_typed_names: whether class names are free text, typed for each shape.
        class_table: the class table that the source declares for its mask files.
        value_mapping: maps mask values to values of `class_table`, or to `None` if ignored.
    """

    description: str
    splits: dict[str, list[Pair]] = field(default_factory=dict)
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    listed_splits: set[str] = field(default_factory=set)
    has_typed_names: bool = False
    class_table: list[ClassEntry] = field(default_factory=list)
    value_mapping: dict[int, int | None] = field(default_factory=dict)

    @property
    def pairs(self) -> list[Pair]:
        """The pairs of all splits."""
        return [pair for pairs in self.splits.values() for pair in pairs]

    @property
    def pair_count(self) -> int:
        return sum(map(len, self.splits.values()))

    def filter_by_images(self, images: Sequence[Path]) -> "DiscoveryResult":
        """Returns a copy with only the pairs of `images`, and no empty split."""
        allowed = set(images)
        splits = {}
        for split, pairs in self.splits.items():
            if selected := [pair for pair in pairs if pair.image in allowed]:
                splits[split] = selected
        return replace(self, splits=splits)

    def add_pair(self, split: str | None, pair: Pair) -> None:
        """Adds `pair` to `split`, which defaults to train."""
        self.splits.setdefault(split or "train", []).append(pair)

    def add_problem(self, split: str | None, problem: str) -> None:
        """Records an error message for `split`, which defaults to train."""
        self.splits.setdefault(split or "train", [])
        self.problems[split or "train"].append(problem)


@dataclass(frozen=True)
class DirectoryListing:
    """The files of the data directory, listed once for all sources.

    Attributes:
        root: the data directory.
        files: the files under `root`.
        images: the files that --images selected, if it was given.
        masks: the files that --masks selected, if it was given.
        verify: if false, sources pair the files as for run format 2, which verified no pairing, and
            read no tool layout, label_names.txt or masks_dir.
    """

    root: Path
    files: Sequence[Path]
    images: Sequence[Path] | None = None
    masks: Sequence[Path] | None = None
    verify: bool = True

    @functools.cached_property
    def image_files(self) -> list[Path]:
        """The files in an image format. Without --images, they include the masks."""
        return _filter_by_suffix(self.files if self.images is None else self.images, SUFFIXES)

    def label_files(self, *suffixes: str) -> list[Path]:
        """Returns the candidate label files that end in one of the lower-case `suffixes`."""
        return _filter_by_suffix(self.files if self.masks is None else self.masks, suffixes)

    def get_parts(self, path: Path) -> tuple[str, ...]:
        """Returns the components of `path`, relative to `root` if it is under `root`."""
        depth = len(self.root.parts)
        return path.parts[depth if path.parts[:depth] == self.root.parts else 1 :]

    def format_path(self, path: Path) -> str:
        """Returns `get_parts(path)` joined by forward slashes."""
        return "/".join(self.get_parts(path))

    def get_words(self, path: Path) -> list[str]:
        """Returns the words of a path below the data directory."""
        return [word for part in self.get_parts(path) for word in tokenize_name(part)]

    def select_photographs(self, paths: list[Path]) -> list[Path]:
        """Returns the `paths` whose names most suggest a photograph, and not a preview or a mask."""
        if len(paths) < 2:
            return paths
        ranks = [
            (
                AUXILIARY_WORDS.isdisjoint(words),
                MASK_WORDS.isdisjoint(words),
                "test" not in words,
                not IMAGE_WORDS.isdisjoint(words),
            )
            for words in map(self.get_words, paths)
        ]
        return _select_top_ranked(paths, ranks)

    def locate_image(self, reference: str, document: Path) -> Path | None:
        """Resolves an image path that was written in an annotation file.

        Args:
            reference: the path as written, which may be from another machine.
            document: the annotation file.

        Returns:
            The image file, or `None` if no file or several files match.
        """
        if self.images is not None and self.masks is None:
            # An excluded image must not resolve to an included one of the same name.
            path = self._unfiltered.locate_image(reference, document)
            return path if path and _normalize_path(str(path)) in self._images_by_tail else None
        parts = _normalize_path(reference.replace("\\", "/")).split("/")
        exact_path = _normalize_path(os.path.normpath(document.parent.joinpath(*parts)))
        if exact_matches := self._images_by_tail.get(exact_path):
            return exact_matches[0]
        tails = _list_tails(parts)
        # Images are often converted to another format after they were labelled.
        tails += [tail.rpartition(".")[0] for tail in tails]
        candidates = next(filter(None, map(self._images_by_tail.get, tails)), [])
        # The candidate nearest to the document is preferred, and then one of the document's split.
        allowed_splits = {None, *map(parse_split, self.get_parts(document))}
        ranks = [
            (
                len(os.path.commonpath([path, document])),
                allowed_splits.issuperset(map(parse_split, self.get_parts(path)[:-1])),
            )
            for path in candidates
        ]
        best = _select_top_ranked(candidates, ranks)
        if self.verify and len({find_first_split(self.get_parts(path)[:-1]) for path in best}) == 1:
            best = self.select_photographs(best)  # an exported mask may have its image's name
        return best[0] if len(best) == 1 else None

    @functools.cached_property
    def _unfiltered(self) -> "DirectoryListing":
        return replace(self, images=None)

    @functools.cached_property
    def _images_by_tail(self) -> dict[str, list[Path]]:
        """The image files by full path, and by each tail of it with and without its suffix."""
        index = defaultdict(list)
        for path in self.image_files:
            index[_normalize_path(str(path))].append(path)
            for tail in _list_tails(_normalize_path(self.format_path(path)).split("/")):
                index[tail].append(path)
                index[tail.rpartition(".")[0]].append(path)
        return index


class LabelSource(Protocol):
    """A label format: a gin-configurable class with this method, listed in `DataSource.sources`."""

    def find(self, listing: DirectoryListing, /) -> DiscoveryResult | None:
        """Returns the pairs in `listing`, or `None` if it has no labels of this format.

        Raises:
            UserError: if the labels are of this format, but invalid.
        """


def _filter_by_suffix(paths: Sequence[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in paths if path.name.lower().endswith(suffixes)]


def _select_top_ranked(paths: list[Path], ranks: Sequence[tuple[int, ...]]) -> list[Path]:
    top_rank = max(ranks, default=None)
    return [path for path, rank in zip(paths, ranks, strict=True) if rank == top_rank]


def _list_tails(parts: list[str]) -> list[str]:
    """Returns a/b/c, b/c and c for the `parts` a, b and c."""
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _normalize_path(path: str) -> str:
    """Folds case, which Windows ignores, and composes accents, which macOS decomposes."""
    return unicodedata.normalize("NFC", path).lower()
