"""Detects mask values that are not classes: blurred edges, noise, nodata and instance IDs."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from skimage.measure import label

from rlseg.data.labels.masks import get_codes, read_mask, unpack_colour
from rlseg.data.pairs import Pair
from rlseg.data.statistics.inspection import MaskStats
from rlseg.utils.errors import check_argument, format_list

MaskStatsByPair = Mapping[Pair, MaskStats]
_MAX_NOISE_FRACTION = 0.01


@dataclass
class _ValueTotals:
    pixel_count: int = 0
    interior_count: int = 0
    file_count: int = 0

    @property
    def has_area(self) -> bool:
        return self.interior_count * 4 >= self.pixel_count


def find_binary_levels(masks: MaskStatsByPair, ignored: Collection[int]) -> tuple[int, int] | None:
    """Returns the two grey levels of binary masks that JPEG or smoothing blurred, or else None."""
    totals: dict[tuple[int, int | None], _ValueTotals] = defaultdict(_ValueTotals)
    grey_counts: Counter[int] = Counter()
    for count in (count for mask in masks.values() for count in mask.counts):
        if count.value in ignored:
            continue
        total = totals[count.grey, count.colour]
        total.pixel_count += count.pixel_count
        total.interior_count += count.interior_count
        total.file_count += 1
        grey_counts[count.grey] += count.pixel_count
    is_lossy = any(mask.is_lossy for mask in masks.values())
    min_level_count = 2 if is_lossy else 3
    if (
        len(grey_counts) < min_level_count
        or min(grey_counts) < 0
        or max(grey_counts) - min(grey_counts) < 64
    ):
        return None
    middle = (min(grey_counts) + max(grey_counts)) / 2
    low = max((grey for grey in grey_counts if grey <= middle), key=grey_counts.__getitem__)
    high = max((grey for grey in grey_counts if grey > middle), key=grey_counts.__getitem__)
    tolerance = (high - low) / 8
    is_noisy = is_lossy or sum(low + tolerance < grey != high for grey in grey_counts) >= 3
    rare_limit = min(grey_counts[low], grey_counts[high]) / (20 if is_noisy else 200)
    hues: dict[int, set[tuple[bool, ...]]] = {low: set(), high: set()}
    for (grey, colour), total in totals.items():
        level = min((low, high), key=lambda level: abs(level - grey))
        if abs(level - grey) > tolerance:
            min_interior_count = max(4 * total.file_count, rare_limit * _MAX_NOISE_FRACTION)
            is_class = not is_noisy or (
                total.has_area and total.interior_count > min_interior_count
            )
        elif level == high and abs(level - grey) <= 2:
            is_class = False
        else:
            is_outlier = total.pixel_count < rare_limit and (
                is_noisy or total.file_count <= max(len(masks) / 10, 1)
            )
            is_class = not (
                is_lossy or grey == level or is_outlier or (is_noisy and not total.has_area)
            )
        if is_class:
            return None
        if (
            grey > 24
            and total.has_area
            and total.pixel_count > rare_limit
            and abs(level - grey) <= tolerance
        ):
            channels = unpack_colour(colour or 0)
            hues[level].add(tuple(channel * 2 > max(channels) for channel in channels))
    return (low, high) if all(len(level_hues) < 2 for level_hues in hues.values()) else None


def find_noise_values(masks: MaskStatsByPair, by_colour: bool) -> set[int]:
    """Returns the values that never cover an area, if together they are a negligible fraction.

    That is 1% of the rarest other value's pixels, and 0.1% of all pixels.
    """
    pixel_counts = Counter[int]()
    area_codes = set[int]()
    for count in (count for mask in masks.values() for count in mask.counts):
        if (code := count.get_code(by_colour)) is not None:
            pixel_counts[code] += count.pixel_count
            if count.interior_count:
                area_codes.add(code)
    if len(area_codes) < 2:
        return set()
    noise_codes = pixel_counts.keys() - area_codes
    limit = min(pixel_counts.total() / 10, *(pixel_counts[code] for code in area_codes))
    noise_pixels = sum(pixel_counts[code] for code in noise_codes)
    return noise_codes if noise_pixels <= limit * _MAX_NOISE_FRACTION else set()


def find_nodata_values(masks: MaskStatsByPair, values: set[int]) -> set[int]:
    """Returns those of `values` that every mask that holds them declares as nodata.

    Binary masks often declare their background as nodata, only to display it as transparent. So
    the result is empty unless two other values remain.
    """
    labelled = {c.value for m in masks.values() for c in m.counts if c.value != m.nodata_value}
    return values - labelled if len(values & labelled) > 1 else set()


def check_not_instance_masks(
    masks: MaskStatsByPair, by_colour: bool, ignored: Collection[int]
) -> None:
    """Raises a UserError if the values are instance IDs: each one component, in few masks."""
    codes_by_pair = {
        pair: {code for count in mask.counts if (code := count.get_code(by_colour))} - set(ignored)
        for pair, mask in masks.items()
    }
    codes_by_pair = {pair: codes for pair, codes in codes_by_pair.items() if codes}
    file_counts = Counter(code for codes in codes_by_pair.values() for code in codes)
    code_counts = [len(codes) for codes in codes_by_pair.values()]
    if len(file_counts) < 4:
        return
    # Instance IDs start at 1 in each image, or are unique in the data set, or are random.
    starts_at_one = sum(
        max(codes) <= 1.1 * len(codes) for codes in codes_by_pair.values()
    ) >= 0.9 * len(codes_by_pair)
    is_sequential = starts_at_one and len(set(code_counts)) >= (3 if len(file_counts) < 16 else 2)
    is_unique = len(file_counts) >= 24 and sum(n == 1 for n in file_counts.values()) >= 0.75 * len(
        file_counts
    )
    has_many_codes = statistics.median(code_counts) >= 24 and min(code_counts) < len(file_counts)
    if not (is_sequential or is_unique or has_many_codes):
        return
    pair = max(codes_by_pair, key=lambda pair: len(codes_by_pair[pair]))
    codes = get_codes(read_mask(pair.mask, pair.page), by_colour)
    component_count = label(
        np.where(np.isin(codes, list(codes_by_pair[pair])), codes, 0), return_num=True
    )[1]
    check_argument(
        component_count > 1.5 * len(codes_by_pair[pair]),
        f"The masks hold {len(file_counts):,} values that seem to be instance IDs: {pair.mask} has "
        f"{len(codes_by_pair[pair]):,}, in {component_count:,} connected components. If they are "
        "classes, set DataSource.table to a class table. To merge them into one class, add:\n"
        "  --gin_param \"DataSource.merge={'object': '1-'}\"",
    )


def check_no_edge_only_values(masks: MaskStatsByPair, by_colour: bool, codes: list[int]) -> None:
    """Raises a UserError if `codes` occur only on edges, where interpolation creates them."""
    area_codes = set()
    max_occurrences = dict[int | None, tuple[int, Path]]()
    for pair, mask in masks.items():
        for count in mask.counts:
            code = count.get_code(by_colour)
            if count.pixel_count > max_occurrences.get(code, (0,))[0]:
                max_occurrences[code] = count.pixel_count, pair.mask
            if count.interior_count:
                area_codes.add(code)
    edge_values = []
    for code in codes:
        if code not in area_codes:
            pixel_count, path = max_occurrences[code]
            edge_values.append(
                f"{unpack_colour(code) if by_colour else code}: {pixel_count:,} pixels in {path}"
            )
    # Scribbles are thin too, but smoothing needs two values to blend, and a gap between them.
    is_dense = bool(codes) and codes[-1] - codes[0] < len(codes) < 32
    check_argument(
        not edge_values
        or is_dense
        or (len(codes) - len(edge_values) < 2 and len(edge_values) < 16),
        "Some mask values occur only as isolated pixels or thin lines, as after smoothing. Export the "
        "masks without smoothing, list the values in DataSource.ignore or, if they are classes, "
        f"set DataSource.table to a class table.{format_list(edge_values)}",
    )


def check_consistent_foreground(masks: MaskStatsByPair, present: set[int]) -> None:
    """Raises a UserError if some masks store the foreground as 1 and others as 255."""
    if present != {0, 1, 255}:
        return
    values_by_pair = {pair: {count.value for count in mask.counts} for pair, mask in masks.items()}
    white_paths = [str(pair.mask) for pair, values in values_by_pair.items() if 255 in values]
    check_argument(
        any({1, 255} <= values for values in values_by_pair.values()),
        "Some masks mark objects with 1 and others with 255. Save them all one way; or, if 255 means "
        "unlabelled, set DataSource.ignore = [255]; or set DataSource.merge = {'object': '1-'}. "
        f"With 255:{format_list(white_paths)}",
    )
