"""Matches masks to images by name.

Directory rules and stem rules are combined, the strictest first. A looser combination wins only if
it matches clearly more files, so that one unrelated file cannot cause a wrong match.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rlseg.data.image_io.images import SUFFIXES
from rlseg.data.sources.label_source import DirectoryListing
from rlseg.data.sources.pairing.series import find_affixes
from rlseg.data.sources.path_tokens import SPLIT_ALIASES, parse_split, tokenize_name

Words = tuple[str, ...]

_MIN_IMPROVEMENT_RATIO = 1.25  # of a looser rule's match count to the best count so far
_MAX_EXTRA_WORDS = 7
_MAX_EXTRA_NUMBERS = 1  # an object's number


class Match(NamedTuple):
    """The images that a mask's name matches."""

    images: list[Path]  # several, if the names are ambiguous
    extra_words: Words  # the words of the mask's stem that the image's name lacks


class _Name(NamedTuple):
    path: Path
    directories: Words
    stem: str
    core: str  # the stem without the affixes of all images, or of all masks
    local_core: str  # the stem without the affixes of its directory's files


_Candidate = tuple[Words, Words]  # a mask's candidate key, and the extra words that it omits


class _StemRule(NamedTuple):
    """A mask matches the images whose key equals its first candidate key that any image has."""

    get_image_key: Callable[[_Name], Words]
    list_mask_keys: Callable[[_Name], Iterable[_Candidate]]


# Maps a file's name to its scope. A mask matches only images of an equal scope.
_DirectoryRule = Callable[[_Name], Hashable]


def match_names(
    listing: DirectoryListing, images: Sequence[Path], masks: Sequence[Path]
) -> dict[Path, Match]:
    """Returns a match for each mask that has at least one candidate image."""
    image_names = _parse_names(listing, images)
    mask_names = _parse_names(listing, masks)
    rules = itertools.product(
        _list_stem_rules(image_names, mask_names), _list_directory_rules(image_names, mask_names)
    )
    # The best possible result: every mask is matched, to as many distinct images as there are.
    upper_bound = [index % len(images) for index in range(len(masks))]
    best_matches: dict[Path, Match] = {}
    best_images: list[Path] = []
    for stem_rule, directory_rule in rules:
        matches = _apply_rules(listing, image_names, mask_names, stem_rule, directory_rule)
        matched_images = [match.images[0] for match in matches.values() if len(match.images) == 1]
        if len(matched_images) >= len(best_images) and _is_improvement(matched_images, best_images):
            best_matches = matches
            best_images = matched_images
        if not _is_improvement(upper_bound, best_images):
            break
    if len(best_images) <= len(best_matches) / 2:
        return best_matches
    # A minority of ambiguous masks take the image in a directory that the majority uses.
    directories = {image.parent for image in best_images}
    return {
        mask: Match([image for image in tied if image.parent in directories] or tied, extra_words)
        for mask, (tied, extra_words) in best_matches.items()
    }


def _apply_rules(
    listing: DirectoryListing,
    images: list[_Name],
    masks: list[_Name],
    stem_rule: _StemRule,
    get_scope: _DirectoryRule,
) -> dict[Path, Match]:
    images_by_key: dict[Hashable, list[Path]] = defaultdict(list)
    for image in images:
        images_by_key[get_scope(image), stem_rule.get_image_key(image)].append(image.path)

    @functools.cache
    def select_images(scope: Hashable, key: Words) -> list[Path]:
        return listing.select_photographs(images_by_key[scope, key])

    matches = {}
    for mask in masks:
        scope = get_scope(mask)
        for key, extra_words in stem_rule.list_mask_keys(mask):
            if (scope, key) in images_by_key:
                matches[mask.path] = Match(select_images(scope, key), extra_words)
                break
    return matches


def _is_improvement(images: Sequence[Hashable], previous: Sequence[Hashable]) -> bool:
    """Returns whether clearly more masks, or clearly more distinct images, are matched."""
    return _is_clearly_greater(len(images), len(previous)) or _is_clearly_greater(
        len(set(images)), len(set(previous))
    )


def _is_clearly_greater(count: int, previous_count: int) -> bool:
    if previous_count == 0:
        return count > 0
    return count > max(_MIN_IMPROVEMENT_RATIO * previous_count, previous_count + 1)


def _parse_names(listing: DirectoryListing, paths: Sequence[Path]) -> list[_Name]:
    stems_by_directory: dict[Words, dict[Path, str]] = defaultdict(dict)
    for path in paths:
        # x.jpg.png is the mask of x.jpg.
        stem = Path(path.stem).stem if path.stem.lower().endswith(SUFFIXES) else path.stem
        stems_by_directory[listing.get_parts(path)[:-1]][path] = stem
    affixes = find_affixes(
        [stem for stems in stems_by_directory.values() for stem in stems.values()]
    )
    names = []
    for directories, stems in stems_by_directory.items():
        local_affixes = find_affixes(list(stems.values())) if len(stems) > 1 else affixes
        for path, stem in stems.items():
            core = _strip_affixes(stem, *affixes)
            local_core = _strip_affixes(stem, *local_affixes)
            names.append(_Name(path, directories, stem, core, local_core))
    return names


def _strip_affixes(stem: str, prefix: str, suffix: str) -> str:
    return stem.removeprefix(prefix).removesuffix(suffix)


def _list_directory_rules(images: list[_Name], masks: list[_Name]) -> list[_DirectoryRule]:
    """Returns rules that compare shared directory names; shared words; the split; and nothing."""
    image_parts = {part for name in images for part in name.directories}
    mask_parts = {part for name in masks for part in name.directories}
    shared_parts = set(map(str.lower, image_parts)) & set(map(str.lower, mask_parts))
    shared_words = _collect_words(image_parts) & _collect_words(mask_parts)
    shared_splits = frozenset(_collect_splits(images) & _collect_splits(masks))

    @functools.cache
    def compute_scopes(directories: Words, stem_split: str | None) -> tuple[Hashable, ...]:
        splits = shared_splits.intersection([*map(parse_split, directories), stem_split])
        # A directory that only names a split is covered by `splits`, under any alias.
        parts = tuple(
            part.lower()
            for part in directories
            if part.lower() in shared_parts
            and (not parse_split(part) or len(tokenize_name(part)) > 1)
        )
        words = _tokenize("/".join(directories), shared_words)
        return (splits, parts), (splits, words), splits, None

    def get_scope(level: int, name: _Name) -> Hashable:
        return compute_scopes(name.directories, parse_split(name.stem))[level]

    return [functools.partial(get_scope, level) for level in range(4)]


def _list_stem_rules(images: list[_Name], masks: list[_Name]) -> list[_StemRule]:
    """Returns the stem rules, the strictest first."""
    image_words = _collect_words(name.stem for name in images)
    mask_words = _collect_words(name.stem for name in masks)
    numbers = set(filter(str.isdecimal, image_words | mask_words))
    shared_words = (image_words & mask_words) | numbers

    def get_exact_key(name: _Name) -> Words:
        return (name.stem.lower(),)

    def list_stem_spans(mask: _Name) -> Iterator[_Candidate]:
        return _list_spans(_tokenize(mask.stem))

    def list_shared_word_spans(mask: _Name) -> Iterator[_Candidate]:
        for key, _ in _list_spans(_tokenize(mask.stem, shared_words)):
            yield key, tuple(word for word in _tokenize(mask.stem) if word not in key)

    def list_directory_keys(mask: _Name) -> Iterator[_Candidate]:
        for directory in reversed(mask.directories):
            yield (directory.lower(),), _tokenize(mask.stem)

    return [
        # The stems are equal.
        _StemRule(get_exact_key, lambda mask: [(get_exact_key(mask), ())]),
        # The mask's stem contains the image's: x and x_mask.
        _StemRule(lambda image: _tokenize(image.stem), list_stem_spans),
        # The mask lacks the image's affix: case_1_0000 and case_1, x_sat and x_mask.
        _StemRule(lambda image: _tokenize(image.core), list_stem_spans),
        _StemRule(lambda image: _tokenize(image.local_core), list_stem_spans),
        # The stems are equal without their affixes.
        _StemRule(lambda image: _tokenize(image.core), lambda mask: [(_tokenize(mask.core), ())]),
        # Only numbers, and words that both images and masks use, are compared.
        _StemRule(lambda image: _tokenize(image.stem, shared_words), list_shared_word_spans),
        # A directory has the image's name and contains its masks.
        _StemRule(get_exact_key, list_directory_keys),
        # The image is the only one in its scope.
        _StemRule(lambda image: (), lambda mask: [((), _tokenize(mask.stem))]),
    ]


def _collect_words(names: Iterable[str]) -> set[str]:
    return {word for name in names for word in tokenize_name(name)}


def _collect_splits(names: list[_Name]) -> set[str | None]:
    return {parse_split(part) for name in names for part in (*name.directories, name.stem)} - {None}


def _tokenize(name: str, allowed: set[str] | None = None) -> Words:
    """Returns the words of `name` that are not splits and, if it is given, are in `allowed`."""
    return tuple(
        word
        for word in tokenize_name(name)
        if word not in SPLIT_ALIASES and (allowed is None or word in allowed)
    )


def _list_spans(words: Words) -> Iterator[_Candidate]:
    """Yields contiguous spans of `words`, longest first, each with the words outside it."""
    min_length = max(len(words) - _MAX_EXTRA_WORDS, 1)
    for length in range(len(words), min_length - 1, -1):
        for start in range(len(words) - length + 1):
            extra_words = words[:start] + words[start + length :]
            if sum(map(str.isdecimal, extra_words)) <= _MAX_EXTRA_NUMBERS:
                yield words[start : start + length], extra_words
