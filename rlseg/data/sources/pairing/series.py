"""Groups image files into series of similar paths, and classifies each as masks or photographs."""

import glob
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from rlseg.data.image_io.images import count_slices, decode_image
from rlseg.data.image_io.pixels import to_band_array
from rlseg.data.sources.label_source import DirectoryListing
from rlseg.data.sources.path_tokens import IMAGE_WORDS, MASK_WORDS, SPLIT_ALIASES
from rlseg.utils.errors import UserError
from rlseg.utils.sampling import sample_at_odd_stride

_SeriesKey = tuple[str, ...]  # the files' suffix, and then their sorted keywords
Series = dict[_SeriesKey, list[Path]]

# Keywords occur in one of this many files, or name a directory if there are at most this many.
_MAX_SERIES_COUNT = 50
_SAMPLE_COUNT = 6
_SAMPLED_ROW_COUNT = 200
_MAX_DECODED_FILES = 2000

_MAX_MASK_LEVELS = 16  # a file with at most this many values is a mask without further checks
_MIN_FLAT_FRACTION = 0.7  # of the foreground pixels, which equal their left neighbour

# A binary mask with noise or soft edges. Contrasts are fractions of the maximum contrast.
_MAX_LOW_CONTRAST = 0.2
_MIN_HIGH_CONTRAST = 0.7
_HIGH_LEVEL_TOLERANCE = 0.04
_MIN_HIGH_FRACTION = 0.25  # of the pixels whose contrast is not low


def group_series(listing: DirectoryListing) -> Series:
    """Groups the image files by their suffix and by the frequent words of their paths."""
    paths = listing.image_files
    path_words = [set(filter(str.isalpha, listing.get_words(path))) for path in paths]
    counts = Counter(word for words in path_words for word in words)
    min_count = max(len(paths) / _MAX_SERIES_COUNT, 2)
    keywords = {word for word, count in counts.items() if count >= min_count}
    directories = {path.parent for path in paths}
    if len(directories) <= _MAX_SERIES_COUNT:
        keywords.update(word for path in directories for word in listing.get_words(path))
    keywords = (keywords | MASK_WORDS | IMAGE_WORDS) - SPLIT_ALIASES.keys()
    keywords -= {word for word, count in counts.items() if count == len(paths)}
    series = defaultdict(list)
    for path, words in zip(paths, path_words, strict=True):
        series[(path.suffix.lower(), *sorted(words & keywords))].append(path)
    return series


def propose_masks(series: Series) -> Iterator[set[Path]]:
    """Yields candidate sets of mask files, the most probable first, decoding files on demand."""
    mask_named_keys = {key for key in series if not MASK_WORDS.isdisjoint(key)}

    def select_by_vote(votes: dict[_SeriesKey, list[bool]]) -> set[Path]:
        masks: set[Path] = set()
        for key, series_votes in votes.items():
            margin = series_votes.count(True) - series_votes.count(False)
            if margin > 0 or (margin == 0 and key in mask_named_keys):
                masks.update(series[key])
        return masks

    # By content, among the series that are not named as images.
    votes = {
        key: _sample_votes(paths)
        for key, paths in series.items()
        if key in mask_named_keys or IMAGE_WORDS.isdisjoint(key)
    }
    yield select_by_vote(votes)
    # By name alone.
    yield {path for key in mask_named_keys for path in series[key]}
    # By content, among all series.
    votes |= {key: _sample_votes(paths) for key, paths in series.items() if key not in votes}
    masks = select_by_vote(votes)
    yield masks
    # File by file, in the series that contain both masks and photographs.
    mixed = [path for key in votes if len(set(votes[key])) > 1 for path in series[key]]
    if len(mixed) <= _MAX_DECODED_FILES:
        yield masks.difference(mixed).union(path for path in mixed if is_mask(path) is not False)


def is_mask(path: Path) -> bool | None:
    """Returns whether a file has flat areas or two levels; `None` if constant or unreadable."""
    try:
        decoded = decode_image(path, count_slices(path) // 2)
    except UserError:
        return None
    is_indexed = isinstance(decoded, Image.Image) and decoded.mode == "P"
    bands = np.atleast_3d(np.asarray(decoded)) if is_indexed else to_band_array(decoded)
    row_stride = max(len(bands) // _SAMPLED_ROW_COUNT, 1)
    rows = np.nan_to_num(bands[::row_stride].astype(float))
    values = rows @ np.sqrt(np.arange(2, rows.shape[2] + 2))  # one number for each colour
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) <= 1:
        return None
    if len(levels) <= _MAX_MASK_LEVELS:
        return True
    # A photograph may have a flat background too, so only the foreground counts.
    contrast = abs(values - levels[counts.argmax()])
    is_flat = (values[:, 1:] == values[:, :-1])[contrast[:, 1:] > 0]
    return bool(is_flat.sum() > _MIN_FLAT_FRACTION * is_flat.size) or _has_two_levels(contrast)


def build_glob(listing: DirectoryListing, paths: Sequence[Path]) -> str:
    """Returns a pattern that matches `paths`, and few other files."""
    directories = [listing.get_parts(path)[:-1] for path in paths]
    patterns = [_build_pattern(names) for names in zip(*directories, strict=False)]
    if len(set(map(len, directories))) > 1:
        patterns.append("**")
    return "/".join([*patterns, _build_pattern([path.name for path in paths])])


def find_affixes(names: Sequence[str]) -> tuple[str, str]:
    """Returns the common prefix and suffix of distinct names, without splitting a number."""
    if len(set(names)) < 2:
        return "", ""
    prefix = _find_common_prefix(names)
    reversed_remainders = [name[len(prefix) :][::-1] for name in names]
    return prefix, _find_common_prefix(reversed_remainders)[::-1]


def _sample_votes(paths: list[Path]) -> list[bool]:
    """Returns `is_mask` for a sample of `paths`."""
    results = map(is_mask, sample_at_odd_stride(paths, _SAMPLE_COUNT))
    # A constant file does not vote, but a series of them is all-background masks.
    return [result for result in results if result is not None] or [True]


def _has_two_levels(contrast: np.ndarray) -> bool:
    """Returns whether `contrast`, each pixel's distance from the mode, clusters at 0 and one level."""
    low = contrast[contrast < _MAX_LOW_CONTRAST * contrast.max()]
    high = contrast[contrast > _MIN_HIGH_CONTRAST * contrast.max()]
    return bool(
        np.mean(low == 0) > 0.5
        and np.mean(abs(high / np.median(high) - 1) < _HIGH_LEVEL_TOLERANCE) > 0.5
        and high.size > _MIN_HIGH_FRACTION * (contrast.size - low.size)
    )


def _find_common_prefix(names: Sequence[str]) -> str:
    columns = zip(min(names), max(names), strict=False)
    equal_columns = itertools.takewhile(lambda column: column[0] == column[1], columns)
    return "".join(character for character, _ in equal_columns).rstrip("0123456789")


def _build_pattern(names: Sequence[str]) -> str:
    if len(set(names)) == 1:
        return glob.escape(names[0])
    return "*".join(map(glob.escape, find_affixes(names)))
