"""Checks a pairing that was inferred from names against the pixels of a sample of its files.

Here `labels` are a mask's packed RGB codes, [height, width], and images are float arrays resized to
[height, width, 3].
"""

import contextlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlseg.data.image_io.images import decode_image, get_stored_size
from rlseg.data.image_io.pixels import PixelFormat
from rlseg.data.labels.masks import get_codes, read_mask
from rlseg.data.pairs import Pair, Size
from rlseg.data.sources.label_source import DirectoryListing, PairingError, Selection
from rlseg.data.sources.pairing.series import Series
from rlseg.data.sources.path_tokens import AUXILIARY_WORDS, SPLIT_ALIASES, tokenize_name
from rlseg.utils.errors import UserError
from rlseg.utils.sampling import sample_at_odd_stride

_SAMPLE_COUNT = 5
_MAX_RELATED_FILES = 3
_MAX_SIZE = 384  # masks are subsampled to at most this many rows and columns
_MAX_LABEL_VALUES = 64
_MIN_TEXTURE_CORRELATION = 0.5  # between two versions of one scene

# A greyscale image's channels differ by less than this everywhere; a colour image's by more on average.
_GREY_TOLERANCE = 3

# Labels painted over an image.
_PEAK_DIFFERENCE_QUANTILE = 0.995
_FLATTENED_VARIANCE_RATIO = 0.7
_MIN_EDGE_GAIN = 0.08
_MIN_STRICT_EDGE_GAIN = 0.25

# Label colours blended over a greyscale image. Errors are relative to the strongest blended chroma.
_MIN_OPACITY = 0.2
_MAX_OPACITY = 0.9
_MAX_BLEND_ERROR = 0.1
_MAX_COLOURED_BLEND_ERROR = 0.25


class _Fault(NamedTuple):
    suggested_image: Path  # the version of the scene that is best to use
    description: str


def verify_pairs(
    listing: DirectoryListing, pairs: list[Pair], images: list[Path], series: Series
) -> None:
    """Checks that the paired images are not previews, derived versions or duplicates.

    Args:
        listing: the data directory.
        pairs: the inferred pairs.
        images: all image files that are not masks, paired or not.
        series: the series of `listing`, from which the error suggests selections.

    Raises:
        PairingError: if most of the sampled pairs have a fault.
    """
    mask_by_image = {pair.image: pair.mask for pair in pairs}
    words_by_image = {path: set(listing.get_words(path)) for path in images}
    word_counts = Counter(word for words in words_by_image.values() for word in words)
    candidates = {
        path: words
        for path, words in words_by_image.items()
        if path in mask_by_image or AUXILIARY_WORDS.isdisjoint(words)
    }
    results = []
    for pair in sample_at_odd_stride(pairs, _SAMPLE_COUNT):
        related = _find_related_images(pair.image, candidates, word_counts)
        with contextlib.suppress(UserError):  # inspection reports unreadable files
            labels = _read_labels(pair.mask)
            if 1 < len(np.unique(labels)) <= _MAX_LABEL_VALUES:
                results.append(_find_fault(listing, pair, labels, related, mask_by_image))
    faults = {fault.suggested_image: fault.description for fault in results if fault}
    if len(faults) > len(results) / 2:
        raise PairingError(
            f"The pairing inferred from the names is wrong: {next(iter(faults.values()))}. "
            "Select the files with --images and --masks.",
            _suggest_selections(pairs, series, set(faults), mask_by_image),
        )


def _find_related_images(
    image: Path, words_by_image: dict[Path, set[str]], word_counts: Counter[str]
) -> list[Path]:
    """Returns possible other versions of `image`: those with its rarest word, split and numbers."""
    image_words = words_by_image[image]
    rarest_word = min(sorted(image_words), key=lambda word: word_counts[word])
    required_words = {rarest_word, *SPLIT_ALIASES} & image_words
    numbers = _list_numbers(image)
    return [
        path
        for path, words in words_by_image.items()
        if required_words <= words and path != image and _list_numbers(path) == numbers
    ]


def _suggest_selections(
    pairs: list[Pair], series: Series, suggested_images: set[Path], mask_by_image: dict[Path, Path]
) -> list[Selection]:
    """Returns a selection of all series that contain `suggested_images`, then one for each."""
    groups = [paths for paths in series.values() if not suggested_images.isdisjoint(paths)]
    all_masks = [path for pair in pairs for path in pair.label_files]
    selections: list[Selection] = [([path for paths in groups for path in paths], all_masks)]
    for paths in groups:
        masks = [mask_by_image[path] for path in paths if path in mask_by_image]
        selections.append((paths, masks or all_masks))
    return selections


def _find_fault(
    listing: DirectoryListing,
    pair: Pair,
    labels: np.ndarray,
    related: list[Path],
    mask_by_image: dict[Path, Path],
) -> _Fault | None:
    """Compares the pair's image with the `related` images, and then with its own `labels`."""
    colours = np.stack([labels >> 16, (labels >> 8) & 255, labels & 255], axis=-1)
    is_coloured = np.ptp(colours, axis=-1) > 0
    if not (related or is_coloured.any()):
        return None
    image, size = _read_rgb(pair.image, labels)
    edges = _find_edges(labels)
    for path in related[:_MAX_RELATED_FILES]:
        other, other_size = _read_rgb(path, labels)
        if other_size != size or _is_other_scene(image, other, labels, edges):
            continue
        if np.array_equal(image, other):
            continue
        if path not in mask_by_image:
            is_preferred = listing.select_photographs([pair.image, path]) == [pair.image]
            if _is_derived(image, other, labels, is_strict=is_preferred):
                return _Fault(path, f"{pair.image} is derived from {path}, which would be skipped")
            continue
        other_labels = _read_labels(mask_by_image[path])
        if np.array_equal(edges, _find_edges(other_labels)):
            # An augmented copy has its own file of the same labels, and nothing painted on it.
            is_augmented = mask_by_image[path] != pair.mask and np.array_equal(labels, other_labels)
            if (
                not is_augmented
                or _is_derived(image, other, labels, is_strict=True)
                or _is_derived(other, image, labels, is_strict=True)
            ):
                return _Fault(pair.image, f"{pair.image} and {path} use one scene twice")
    if _is_blended_preview(image, colours, is_coloured):
        description = f"{pair.image} contains the colours of its own labels {pair.mask}"
        return _Fault(pair.image, description)
    return None


def _is_other_scene(
    image: np.ndarray, other: np.ndarray, labels: np.ndarray, edges: np.ndarray
) -> bool:
    """Returns whether the images' textures, away from the labels' edges, are weakly correlated."""
    texture = _extract_texture(image, labels, ~edges).sum(axis=-1)
    other_texture = _extract_texture(other, labels, ~edges).sum(axis=-1)
    norm_product = np.sqrt((texture @ texture) * (other_texture @ other_texture))
    return bool(texture @ other_texture <= _MIN_TEXTURE_CORRELATION * norm_product)


def _is_blended_preview(image: np.ndarray, colours: np.ndarray, is_coloured: np.ndarray) -> bool:
    """Returns whether `image` is the mask's `colours` blended over a greyscale photograph."""
    chroma = image - image.mean(axis=-1, keepdims=True)
    label_chroma = colours - colours.mean(axis=-1, keepdims=True)
    # The least-squares fit of chroma = opacity * label_chroma.
    opacity = (chroma * label_chroma).sum() / max(np.square(label_chroma).sum(), 1)
    if not _MIN_OPACITY < opacity < _MAX_OPACITY:
        return False
    error = np.linalg.norm(chroma - opacity * label_chroma, axis=-1)
    error /= opacity * np.linalg.norm(label_chroma, axis=-1).max() + 1e-6
    return bool(
        np.median(error) < _MAX_BLEND_ERROR
        and np.median(error[is_coloured]) < _MAX_COLOURED_BLEND_ERROR
    )


def _is_derived(image: np.ndarray, other: np.ndarray, labels: np.ndarray, is_strict: bool) -> bool:
    """Returns whether `image` is a greyscale or painted version of `other`.

    With `is_strict`, greyscale does not count, and paint must change the edges more.
    """
    if not is_strict and np.ptp(image, -1).max() < _GREY_TOLERANCE < np.ptp(other, -1).mean():
        return True
    # Paint flattens the texture under it, and changes the contrast on the labels' edges.
    difference = abs(image - other).sum(axis=-1)
    is_changed = difference >= np.quantile(difference, _PEAK_DIFFERENCE_QUANTILE) / 2
    variance = _extract_texture(image, labels, is_changed).var()
    other_variance = _extract_texture(other, labels, is_changed).var()
    if other_variance < _FLATTENED_VARIANCE_RATIO * variance:
        return False  # `other` is the flattened one
    edges = _find_edges(labels)
    edge_gain = _measure_edge_contrast(image, edges) - _measure_edge_contrast(other, edges)
    is_flattened = variance < _FLATTENED_VARIANCE_RATIO * other_variance
    edge_gain = abs(edge_gain) if is_flattened else edge_gain / 2
    return bool(edge_gain > (_MIN_STRICT_EDGE_GAIN if is_strict else _MIN_EDGE_GAIN))


def _measure_edge_contrast(image: np.ndarray, edges: np.ndarray) -> float:
    """Returns the log ratio of the mean gradient magnitude on `edges` to that of all pixels."""
    differences = [image - np.roll(image, 1, axis) for axis in (0, 1)]
    gradient = np.abs(differences).sum(axis=(0, 3))
    return np.log((gradient[edges].mean() + 1) / (gradient.mean() + 1))


def _read_labels(path: Path) -> np.ndarray:
    codes = get_codes(read_mask(path), by_colour=True)
    stride = max(codes.shape) // _MAX_SIZE + 1
    return codes[::stride, ::stride].astype(np.int64)


def _read_rgb(path: Path, labels: np.ndarray) -> tuple[np.ndarray, Size]:
    """Returns the image resized to the shape of `labels`, and its size in the file."""
    decoded = decode_image(path, min_size=_MAX_SIZE)
    image = PixelFormat().to_rgb(decoded, path).resize((labels.shape[1], labels.shape[0]))
    return np.asarray(image, float), get_stored_size(decoded)


def _extract_texture(image: np.ndarray, labels: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Returns the `selected` pixels minus the mean colour of their class, as [count, 3]."""
    _, class_indices = np.unique(labels[selected], return_inverse=True)
    pixels = image[selected]
    class_sums = np.array([np.bincount(class_indices, channel) for channel in pixels.T])
    class_means = class_sums / np.bincount(class_indices)
    return pixels - class_means.T[class_indices]


def _find_edges(labels: np.ndarray) -> np.ndarray:
    return np.any(np.gradient(np.pad(labels, 1, "edge")), axis=0)[1:-1, 1:-1]


def _list_numbers(path: Path) -> list[str]:
    return list(filter(str.isdecimal, tokenize_name(path.stem)))
