"""Computes statistics of each image and mask, and caches them until the files change."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from rlseg.data.decoding import Decoder
from rlseg.data.image_io import images, pixels
from rlseg.data.labels import masks
from rlseg.data.labels.alignment import Alignment, choose_label_size
from rlseg.data.labels.masks import ValueCount
from rlseg.data.labels.rasterization import BACKGROUND, rasterize_drawing
from rlseg.data.pairs import Pair, Size
from rlseg.data.statistics.duplicates import THUMBNAIL_SIZE, make_thumbnail
from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import atomic_write, get_home_directory, hash_file
from rlseg.utils.logging import create_progress_bar

_CACHE_VERSION = 3


class ImageStats(NamedTuple):
    """The statistics of one image, or of one slice of a stack.

    Attributes:
        digest: a hash of the file.
        size: the stored width and height.
        orientation: the EXIF orientation.
        thumbnail: greyscale pixels, for finding near-duplicates.
        band_count: the number of bands, without alpha.
        has_alpha: whether the last band is alpha.
        is_float: whether the values are floats.
        ranges: the value range of each band, if the image has more than 8 bits.
    """

    digest: str
    size: Size
    orientation: int
    thumbnail: bytes
    band_count: int
    has_alpha: bool
    is_float: bool
    ranges: list[pixels.Range | None]


class MaskStats(NamedTuple):
    """The statistics of one example's labels.

    Attributes:
        digest: a hash of the mask file, or of the rasterized drawing.
        size: the width and height after resizing to the image.
        counts: the value counts at the image's valid pixels.
        has_palette: whether the mask file has a palette.
        is_lossy: whether the mask file is a JPEG.
        nodata_count: the number of the image's nodata pixels.
        nodata_value: the value that the mask file declares as nodata.
    """

    digest: str
    size: Size
    counts: list[ValueCount]
    has_palette: bool = False
    is_lossy: bool = False
    nodata_count: int = 0
    nodata_value: float | None = None


class PairStats(NamedTuple):
    image: ImageStats
    mask: MaskStats


_Cache = dict[str, tuple[str, list[PairStats]]]


def inspect_pairs(
    root: Path, pairs: Sequence[Pair], decoder: Decoder
) -> tuple[dict[Pair, dict[Pair, PairStats]], dict[Pair, str]]:
    """Inspects the `pairs` of the data directory `root`, using cached results where possible.

    Returns:
        For each valid pair, the statistics of its examples (one per slice), and for each invalid
        pair, an error message.
    """
    cache_name = (
        f"{_compute_digest(os.fsencode(root))}-{_CACHE_VERSION}-{decoder.cache_key}.msgpack"
    )
    cache_path = get_home_directory() / "datasets" / ".surveys" / cache_name
    cache = _Cache()
    with contextlib.suppress(OSError, ValueError):
        cache = msgspec.msgpack.decode(cache_path.read_bytes(), type=_Cache)
    get_signature = functools.cache(_get_file_signature)
    signatures = {
        pair: "|".join(map(get_signature, (pair.image, *pair.label_files)))
        + _format_region_names(pair)
        for pair in pairs
    }
    keys = {pair: _compute_digest(os.fsencode(f"{pair.image}|{pair.mask}")) for pair in signatures}
    uncached_pairs = [
        pair for pair in signatures if cache.get(keys[pair], [None])[0] != signatures[pair]
    ]
    errors = {}
    if uncached_pairs:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            inspect = functools.partial(_inspect_pair, decoder=decoder)
            results = pool.map(inspect, uncached_pairs)
            progress_bar = create_progress_bar(
                results, desc="Checking", total=len(uncached_pairs), unit="pair"
            )
            for pair, result in zip(uncached_pairs, progress_bar, strict=True):
                if isinstance(result, str):
                    errors[pair] = result
                else:
                    cache[keys[pair]] = signatures[pair], result
        # Without the cache, the next start is only slower.
        with contextlib.suppress(OSError), atomic_write(cache_path) as temporary_path:
            temporary_path.write_bytes(msgspec.msgpack.encode(cache))
    examples = {
        pair: _expand_slices(pair, cache[keys[pair]][1])
        for pair in signatures
        if pair not in errors
    }
    return examples, errors


def inspect_image(path: Path, page: int | None, decoder: Decoder) -> ImageStats:
    return _inspect_image(path, page, None, decoder)[0]


def _inspect_image(
    path: Path, page: int | None, digest: str | None, decoder: Decoder
) -> tuple[ImageStats, np.ndarray | None]:
    """Returns the statistics of one slice, and its valid mask."""
    decoded = decoder.decode_image(path, page, min_size=4 * THUMBNAIL_SIZE)
    valid_mask = decoder.find_valid_mask(path, page, decoded)
    is_8_bit = not isinstance(decoded, np.ndarray) and not pixels.is_high_bit_depth(decoded)
    bands = np.zeros((1, 1, 3), np.uint8) if is_8_bit else pixels.to_band_array(decoded)
    has_alpha = pixels.has_alpha_band(bands)
    band_count = bands.shape[2] - has_alpha
    measured_bands = range(0 if bands.dtype == np.uint8 else band_count)
    stats = ImageStats(
        digest or compute_file_digest(path),
        images.get_stored_size(decoded),
        images.get_orientation(decoded),
        make_thumbnail(pixels.PixelFormat().to_rgb(decoded, path)),
        band_count,
        has_alpha,
        bands.dtype.kind == "f",
        [pixels.measure_robust_range(bands[..., band], valid_mask) for band in measured_bands],
    )
    return stats, valid_mask


def compute_file_digest(path: Path) -> str:
    return hash_file(path)[:20]


def _expand_slices(pair: Pair, slices: list[PairStats]) -> dict[Pair, PairStats]:
    if len(slices) == 1:
        return {pair: slices[0]}
    return {dataclasses.replace(pair, page=page): stats for page, stats in enumerate(slices)}


def _inspect_pair(pair: Pair, decoder: Decoder) -> list[PairStats] | str:
    """Returns the statistics of each slice, or an error message."""
    try:
        slice_count = decoder.count_slices(pair.image)
        mask_count = 1 if pair.drawing else decoder.count_slices(pair.mask)
        check_argument(
            slice_count == mask_count,
            f"{pair.image} has {slice_count} slices, but its labels {pair.mask} have {mask_count}. Give "
            "each slice a mask in one stack or, if the pages are bands, save them as channels.",
        )
        digests = (
            compute_file_digest(pair.image),
            "" if pair.drawing else compute_file_digest(pair.mask),
        )
        return [_inspect_slice(pair, page, *digests, decoder) for page in range(slice_count)]
    except UserError as error:
        return str(error)


def _inspect_slice(
    pair: Pair, page: int, image_digest: str, mask_digest: str, decoder: Decoder
) -> PairStats:
    image, valid_mask = _inspect_image(pair.image, page, image_digest, decoder)
    displayed_size = image.size[::-1] if image.orientation > 4 else image.size
    mask = None if pair.drawing else decoder.read_mask(pair.mask, page)
    size = (
        (decoder.read_drawing_size(pair) or displayed_size)
        if mask is None
        else images.get_stored_size(mask)
    )
    if page == 0:
        for path in pair.drawing.masks if pair.drawing else [pair.mask]:
            decoder.check_same_grid(pair.image, path, image.size, size)
    alignment = Alignment(choose_label_size(pair, size, (image.size, displayed_size)), valid_mask)
    if mask is None:
        return PairStats(image, _inspect_drawing(pair, size, alignment, decoder))
    mask_stats = MaskStats(
        mask_digest,
        alignment.size,
        masks.count_values(pair.mask, mask, alignment),
        masks.has_palette(mask),
        masks.is_lossy(mask),
        alignment.count_nodata(),
        decoder.read_nodata_value(pair.mask),
    )
    return PairStats(image, mask_stats)


def _inspect_drawing(pair: Pair, size: Size, alignment: Alignment, decoder: Decoder) -> MaskStats:
    assert pair.drawing
    names = [BACKGROUND, *sorted({region.name for region in pair.drawing.regions})]
    check_argument(
        len(names) <= masks.MAX_CLASSES, f"{pair.mask} has over {masks.MAX_CLASSES} classes."
    )
    try:
        labels = rasterize_drawing(decoder.bind_drawing(pair.drawing), size, names.index, 0)
    except (ValueError, OverflowError) as error:
        raise UserError(f"{pair.mask} is damaged where it labels {pair.name}: {error}.") from None
    counts = [
        ValueCount(None, None, pixel_count, interior_count, name=names[index])
        for index, pixel_count, interior_count in masks.count_codes(labels, alignment)
    ]
    digest = _compute_digest(ascii(names).encode() + labels.tobytes())
    return MaskStats(digest, alignment.size, counts, nodata_count=alignment.count_nodata())


def _format_region_names(pair: Pair) -> str:
    """Returns a drawing's region names for the cache key: another file or a setting may change them."""
    return ascii([region.name for region in pair.drawing.regions]) if pair.drawing else ""


def _get_file_signature(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
