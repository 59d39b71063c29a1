"""Combines an image's several masks, one for each class or object, and rejects conflicting ones."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from rlseg.data.labels.regions import MaskLayer, read_foreground
from rlseg.data.pairs import Drawing, Pair
from rlseg.data.sources.label_source import DirectoryListing, PairingError
from rlseg.data.sources.pairing.correspondence import Match, Words
from rlseg.data.sources.pairing.series import build_glob
from rlseg.data.sources.path_tokens import (
    AUXILIARY_WORDS,
    MASK_WORDS,
    SPLIT_ALIASES,
    parse_split,
    tokenize_name,
)
from rlseg.utils.errors import check_argument
from rlseg.utils.sampling import sample_at_odd_stride

_HINT = "Set MaskFiles.layers = 'classes' if each name is a class, or 'objects' if all are one."
_ORDINAL_PREFIX = re.compile(r"^\d+\. +")  # as in "1. Microaneurysms"
_MAX_REPORTED_NAMES = 9
_MAX_SINGLE_USE_CLASS_WORDS = 8

_SAMPLED_SERIES_COUNT = 20
_SAMPLED_MASKS_PER_SERIES = 4
_SAMPLED_IMAGE_COUNT = 5
_SAMPLE_SIZE = (256, 256)

# A field-of-view mask, as fractions of the image's pixels.
_MIN_FIELD_OF_VIEW_AREA = 0.35
_MIN_FIELD_OF_VIEW_AGREEMENT = 0.85

# The intersection of two series, as a fraction of the area of the larger or the smaller one.
_MIN_OVERLAP_OF_LARGER = 0.3
_MAX_NESTED_OVERLAP_OF_LARGER = 0.7
_MIN_NESTED_OVERLAP_OF_SMALLER = 0.97

_Foregrounds = dict[Words, np.ndarray]  # one image's boolean masks, by series


class _PathDifference(NamedTuple):
    """What a mask's path has that its image's path lacks."""

    directories: dict[str, str]  # each directory's name, keyed by the words that only it has
    stem_words: list[str]
    number: str


class _Mask(NamedTuple):
    image: Path
    path: Path
    series: Words  # the words of its path that its image's path lacks, without numbers
    name: str  # the class name in `series`, if any
    number: str  # the class or object number in its stem, if any


def combine_masks(
    listing: DirectoryListing, matches: Mapping[Path, Match], layers: str | None, notes: list[str]
) -> list[Pair]:
    """Returns one pair for each image.

    Args:
        listing: the data directory.
        matches: the single image that each mask matches.
        layers: the value of `MaskFiles.layers`.
        notes: messages for the user, to which this appends.

    Raises:
        UserError: if `layers` is `None`, and the masks conflict or their meaning is ambiguous.
    """
    masks = _parse_masks(listing, matches)
    if _has_layers(masks) and listing.masks is None and not layers:
        masks = _drop_auxiliary_series(listing, masks, notes)
    names = sorted({mask.name for mask in masks})
    has_layers = _has_layers(masks)
    if not has_layers and (len(names) == 1 or layers == "objects" or not _is_binary(masks)):
        return [Pair(mask.image, mask.path) for mask in masks]
    if not layers:
        example_names = ", ".join(filter(None, names[:_MAX_REPORTED_NAMES]))
        check_argument(has_layers, f"The masks are named {example_names}. {_HINT}")
        _check_no_conflict(listing, masks, len(names))
        layers = _infer_layers(masks) if len(names) == 1 else "classes"

    def get_class_name(mask: _Mask) -> str:
        if layers != "classes":
            return "foreground"
        if len(names) == 1:
            return f"class {mask.number}"
        return mask.name or "foreground"

    pairs = []
    for image, group in _group_by("image", masks).items():
        regions = [MaskLayer(get_class_name(mask), mask.path) for mask in group]
        paths = [mask.path for mask in group]
        pairs.append(Pair(image, paths[0], drawing=Drawing(regions, masks=paths)))
    notes.append(f"{len(masks):,} masks, each of a class or an object, are combined.")
    return pairs


def _has_layers(masks: list[_Mask]) -> bool:
    """Returns whether any image has several masks."""
    return len({mask.image for mask in masks}) < len(masks)


def _check_no_conflict(listing: DirectoryListing, masks: list[_Mask], name_count: int) -> None:
    """Raises PairingError unless the series are binary, distinctly named and do not overlap."""
    groups = _group_by("series", masks).values()
    if name_count < len(groups) or _find_overlapping_series(masks) or not _is_binary(masks):
        raise PairingError(
            f"{listing.root} has several masks for one image, which do not appear to be one for "
            f"each class or object. If they are: {_HINT} Otherwise select some with --masks.",
            [([mask.image for mask in group], [mask.path for mask in group]) for group in groups],
        )


def _parse_masks(listing: DirectoryListing, matches: Mapping[Path, Match]) -> list[_Mask]:
    """Derives each mask's series, class name and number from its path."""
    differences = {path: _compare_paths(listing, path, match) for path, match in matches.items()}
    common_keys = set.intersection(
        *({*difference.directories, *difference.stem_words} for difference in differences.values())
    )
    # Words that occur once are object ids, and name no class.
    counts = Counter(word for difference in differences.values() for word in difference.stem_words)
    single_use_count = sum(count == 1 for count in counts.values())
    has_object_ids = single_use_count > max(len(differences) / 2, _MAX_SINGLE_USE_CLASS_WORDS)
    first_spellings: dict[str, str] = {}
    masks = []
    for path, (directories, stem_words, number) in differences.items():
        if has_object_ids:
            stem_words = []
            number = ""
        series = tuple(key for key in (*directories, *stem_words) if key and key not in common_keys)
        name_keys = [key for key in series if key not in MASK_WORDS]
        if directory_keys := [key for key in name_keys if key in directories]:
            key = directory_keys[-1]
            name = first_spellings.setdefault(key, _ORDINAL_PREFIX.sub("", directories[key]))
        else:
            name = " ".join(name_keys)
        masks.append(_Mask(matches[path].images[0], path, series, name, number))
    return masks


def _compare_paths(listing: DirectoryListing, mask: Path, match: Match) -> _PathDifference:
    (image,), extra_words = match
    image_directories = listing.get_parts(image)[:-1]
    known_words = {word for part in image_directories for word in tokenize_name(part)}
    known_words.update(SPLIT_ALIASES)
    directories = {}
    for part in listing.get_parts(mask)[:-1]:
        # A directory with the image's name is a class only if the file has that name too: 1/1.png.
        is_per_image = part == image.stem and tokenize_name(mask.stem) == extra_words
        if part not in image_directories and not is_per_image:
            key = " ".join(word for word in tokenize_name(part) if word not in known_words)
            directories[key] = part
    image_words = tokenize_name(image.stem)
    stem_words = [word for word in extra_words if word.isalpha() and word not in image_words]
    return _PathDifference(directories, stem_words, "".join(filter(str.isdecimal, extra_words)))


def _drop_auxiliary_series(
    listing: DirectoryListing, masks: list[_Mask], notes: list[str]
) -> list[_Mask]:
    """Drops previews, instance maps, fields of view, and series that only the test split has."""
    groups = _group_by("series", masks)
    samples = _read_samples(masks)
    overlapping = _find_overlapping_series(masks) if _is_binary(masks) else set(groups)
    for series, group in list(groups.items()):
        other_images = {mask.image for key in groups if key != series for mask in groups[key]}
        is_redundant = sum(mask.image in other_images for mask in group) > len(group) / 2
        has_auxiliary_name = not AUXILIARY_WORDS.isdisjoint(" ".join(series).split())
        is_auxiliary = has_auxiliary_name and series in overlapping
        is_test = all("test" in map(parse_split, listing.get_parts(mask.image)) for mask in group)
        if (is_redundant and (is_auxiliary or is_test)) or (
            other_images and _is_field_of_view(series, samples)
        ):
            pattern = build_glob(listing, [mask.path for mask in group])
            notes.append(f"{pattern} is not read as labels.")
            del groups[series]
    return [mask for mask in masks if mask.series in groups]


def _is_field_of_view(series: Words, samples: list[_Foregrounds]) -> bool:
    """Returns whether `series` is large, nearly constant across images, and covers the others."""
    samples = [sample for sample in samples if series in sample]
    for sample in samples:
        foreground = sample[series]
        is_large = foreground.mean() > _MIN_FIELD_OF_VIEW_AREA
        is_constant = (foreground == samples[0][series]).mean() > _MIN_FIELD_OF_VIEW_AGREEMENT
        covers_all = all((foreground & other).sum() >= other.sum() / 2 for other in sample.values())
        if not (is_large and is_constant and covers_all):
            return False
    return bool(samples)


def _find_overlapping_series(masks: list[_Mask]) -> set[Words]:
    """Returns the series that mark mostly the same pixels as another, without being nested in it."""
    # For each two series: the pixel counts of their intersection, the first and the second.
    totals: dict[tuple[Words, Words], np.ndarray] = defaultdict(lambda: np.zeros(3))
    for sample in _read_samples(masks):
        for series, other_series in itertools.combinations(sorted(sample), 2):
            first = sample[series]
            second = sample[other_series]
            totals[series, other_series] += (first & second).sum(), first.sum(), second.sum()
    overlapping: set[Words] = set()
    for series_pair, (intersection, *areas) in totals.items():
        is_nested = (
            _MIN_NESTED_OVERLAP_OF_SMALLER * min(areas)
            <= intersection
            <= _MAX_NESTED_OVERLAP_OF_LARGER * max(areas)
        )
        if intersection > _MIN_OVERLAP_OF_LARGER * max(areas) and not is_nested:
            overlapping.update(series_pair)
    return overlapping


def _infer_layers(masks: list[_Mask]) -> str:
    """Returns 'classes' or 'objects' for masks that differ only in their numbers."""
    stem_words = tokenize_name(masks[0].path.stem)
    if "class" in stem_words:
        return "classes"
    if "object" in stem_words or "instance" in stem_words:
        return "objects"
    groups = _group_by("image", masks).values()
    id_sets = [{int(mask.number) for mask in group if mask.number} for group in groups]
    all_ids = set().union(*id_sets)
    first_id = min(all_ids, default=0)
    # Object ids never repeat across images, or are consecutive with a count that varies.
    is_unique = sum(map(len, id_sets)) == len(all_ids)
    is_consecutive = all(ids == set(range(first_id, first_id + len(ids))) for ids in id_sets)
    has_varying_count = len(set(map(len, id_sets))) > 1
    check_argument(
        is_unique or (is_consecutive and has_varying_count),
        f"Masks such as {masks[0].path} are numbered, by class or by object. {_HINT}",
    )
    return "objects"


def _group_by(field: str, masks: list[_Mask]) -> dict:
    groups = defaultdict(list)
    for mask in masks:
        groups[getattr(mask, field)].append(mask)
    return groups


def _is_binary(masks: list[_Mask]) -> bool:
    """Returns whether every mask in a sample of each series is binary."""
    groups = list(_group_by("series", masks).values())
    for group in sample_at_odd_stride(groups, _SAMPLED_SERIES_COUNT):
        for mask in sample_at_odd_stride(group, _SAMPLED_MASKS_PER_SERIES):
            _, is_binary = read_foreground(mask.path)
            if not is_binary:
                return False
    return True


def _read_samples(masks: list[_Mask]) -> list[_Foregrounds]:
    """Returns each series' foreground at `_SAMPLE_SIZE`, for a few images with several series."""
    groups = _group_by("image", masks).values()
    paths_by_image = [{mask.series: mask.path for mask in group} for group in groups]
    candidates = [paths for paths in paths_by_image if len(paths) > 1]
    return [
        {series: _read_resized_foreground(path) for series, path in paths.items()}
        for paths in sample_at_odd_stride(candidates, _SAMPLED_IMAGE_COUNT)
    ]


def _read_resized_foreground(path: Path) -> np.ndarray:
    foreground, _ = read_foreground(path)
    return np.asarray(Image.fromarray(foreground).resize(_SAMPLE_SIZE))
