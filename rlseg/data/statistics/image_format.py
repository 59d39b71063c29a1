"""Infers the pixel format and the EXIF handling from a data set's training split."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rlseg.data.image_io.pixels import PixelFormat, Range, round_to_bit_depth
from rlseg.data.pairs import Pair
from rlseg.data.statistics.inspection import ImageStats, PairStats
from rlseg.utils.errors import UserError, check_argument


def infer_pixel_format(
    images: Sequence[ImageStats], bands: Sequence[int] | None, value_range: Range | None
) -> tuple[PixelFormat, list[str]]:
    """Returns the pixel format, and notes about it for the user.

    Args:
        images: the statistics of the training images.
        bands: DataSource.bands.
        value_range: DataSource.value_range. If None, the range is measured.
    """
    try:
        band_format = PixelFormat(tuple(bands or ()))
        range_format = value_range and PixelFormat(
            (), (float(value_range[0]), float(value_range[1]))
        )
    except (ValueError, TypeError, IndexError) as error:
        raise UserError(f"Check DataSource.bands and DataSource.value_range: {error}.") from None
    data_image_count = sum(image.band_count in (2, 4) for image in images)
    alpha_image_count = sum(image.has_alpha for image in images)
    resolved_range = (
        range_format.value_range if range_format else _measure_common_range(images, band_format)
    )
    pixel_format = PixelFormat(
        band_format.bands, resolved_range, transparency=alpha_image_count >= data_image_count
    )
    notes = []
    max_band_count = max(image.band_count for image in images)
    if max_band_count > 3 or band_format.bands:
        band_numbers = ", ".join(
            str(channel + 1) for channel in pixel_format.get_channel_indices(max_band_count)
        )
        notes.append(
            f"Of {max_band_count} bands, {band_numbers} are used; DataSource.bands chooses others."
        )
    if resolved_range:
        notes.append(
            f"Image values from {resolved_range[0]:.6g} to {resolved_range[1]:.6g} are scaled "
            "from black to white; DataSource.value_range chooses others."
        )
    return pixel_format, notes


def labels_follow_exif(stats: Mapping[Pair, PairStats]) -> bool:
    """Returns whether labels match the EXIF-rotated images, judging by those with swapped axes."""
    rotated_paths: list[Path] = []
    unrotated_paths: list[Path] = []
    ambiguous_paths: list[Path] = []
    for pair, (image, mask) in stats.items():
        if image.orientation > 4 and image.size[0] != image.size[1]:
            (unrotated_paths if mask.size == image.size else rotated_paths).append(pair.image)
        elif image.orientation > 1:
            ambiguous_paths.append(pair.image)
    if rotated_paths and unrotated_paths and ambiguous_paths:
        raise UserError(
            f"The mask of {rotated_paths[0]} follows its EXIF rotation and that of "
            f"{unrotated_paths[0]} does not, so it is unclear whether to rotate "
            f"{ambiguous_paths[0]}. Set DataSource.exif to True or False."
        )
    return not unrotated_paths


def _measure_common_range(images: Sequence[ImageStats], pixel_format: PixelFormat) -> Range | None:
    ranges: dict[bool, list[Range]] = {}
    for image in images:
        band_ranges = [
            band_range
            for band, band_range in enumerate(image.ranges)
            if band_range and band in pixel_format.get_channel_indices(image.band_count)
        ]
        if band_ranges:
            ranges.setdefault(image.is_float, []).append(
                (min(band_ranges)[0], max(band_range[1] for band_range in band_ranges))
            )
    if not ranges:
        return None
    maxima = sorted(max(high for _, high in dtype_ranges) for dtype_ranges in ranges.values())
    check_argument(
        len(maxima) == 1 or maxima[1] < 20 * maxima[0],
        f"Some images hold floats and others integers, up to {maxima[0]:.4g} and {maxima[-1]:.4g}. "
        "Save them all on one scale, or set DataSource.value_range.",
    )
    lows, highs = np.concatenate(list(ranges.values())).T
    # A few outlier images must not darken all of the others.
    low = np.quantile(lows, 0.05, method="higher")
    high = np.quantile(highs, 0.95, method="lower")
    return round_to_bit_depth(float(low), float(high))
