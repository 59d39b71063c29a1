"""Infers a data set's classes from its labels and, if there is one, its class table."""

from collections.abc import Sequence
from typing import Any

from rlseg.data.labels.classes import Classes, is_negligible
from rlseg.data.labels.masks import GREY_MULTIPLIER, ValueCount, pack_colour, unpack_colour
from rlseg.data.labels.merging import ClassMappingBuilder
from rlseg.data.labels.rasterization import BACKGROUND, BOX, UNLABELLED, normalize_class_name
from rlseg.data.labels.table_matching import (
    VOID_NAMES,
    WHITE_VALUES,
    are_indices,
    has_default_values,
    make_binary_table,
    make_default_table,
    match_table_to_codes,
)
from rlseg.data.labels.table_parsing import ClassEntry
from rlseg.data.pairs import Pair
from rlseg.data.statistics import mask_values
from rlseg.data.statistics.inspection import MaskStats
from rlseg.data.statistics.mask_values import MaskStatsByPair
from rlseg.utils.errors import check_argument

VOC_BORDER = pack_colour((224, 224, 192))


def infer_drawing_classes(
    masks: MaskStatsByPair, declared: Sequence[str], table: list[ClassEntry]
) -> ClassMappingBuilder:
    """Returns the background, the `declared` or `table` classes, and any other drawn classes."""
    counts = [count for mask in masks.values() for count in mask.counts]
    check_argument(
        any(
            normalize_class_name(count.name or "") not in (BACKGROUND, UNLABELLED, BOX)
            for count in counts
        ),
        f"Nothing is drawn in {next(iter(masks)).mask} or in the other labels. Check the export.",
    )
    declared_names = declared or [entry.name for entry in table]
    names: dict[str, str] = {}
    for name in [*declared_names, *sorted({count.name or "" for count in counts})]:
        names.setdefault(normalize_class_name(name), name.strip())
    background = names.pop(BACKGROUND, BACKGROUND).strip("_")
    foreground_names = [name for key, name in names.items() if key not in (UNLABELLED, BOX)]
    # If the outlines tile the image, the background is only the thin gaps between them.
    background_counts = [count for count in counts if count.name == BACKGROUND]
    background_pixels = sum(count.pixel_count for count in background_counts)
    interior_pixels = sum(count.interior_count for count in background_counts)
    has_only_gaps = (
        BACKGROUND not in map(normalize_class_name, declared_names)
        and background_pixels < 0.05 * sum(count.pixel_count for count in counts)
        and interior_pixels <= background_pixels / 2
    )
    ordered_names = (
        [*foreground_names, background] if has_only_gaps else [background, *foreground_names]
    )
    colours = {normalize_class_name(entry.name): entry.colour for entry in table}
    entries = [
        ClassEntry(name, index, colours.get(normalize_class_name(name)))
        for index, name in enumerate(ordered_names)
    ]
    return ClassMappingBuilder(entries, ignored_names=[background] if has_only_gaps else [])


def infer_mask_classes(
    masks: MaskStatsByPair,
    table: list[ClassEntry],
    encoding: str | None,
    ignore: Sequence[Any],
    void_values: Sequence[int],
    has_merge_rules: bool,
) -> ClassMappingBuilder:
    """Infers the classes of mask files.

    Args:
        masks: the value counts of each mask.
        table: the class table, which may be empty.
        encoding: DataSource.encoding.
        ignore: DataSource.ignore.
        void_values: the values to ignore, unless the masks or `table` use them as classes.
        has_merge_rules: whether DataSource.merge is set, which permits many distinct values.

    Raises:
        UserError: if the mask values are ambiguous.
    """
    check_argument(
        encoding in (None, "index", "colour"),
        f"DataSource.encoding must be 'index', 'colour' or None, not {encoding!r}.",
    )
    ignored = {item for item in ignore if isinstance(item, int)}
    uses_alpha = _uses_alpha(masks)
    if uses_alpha:
        masks = {
            pair: mask._replace(counts=[count for count in mask.counts if not count.is_transparent])
            for pair, mask in masks.items()
        }
        opaque_counts = [count for mask in masks.values() for count in mask.counts]
        # Opaque pixels without uniform areas, such as a cut-out photograph, are one class.
        if (
            len({count.colour for count in opaque_counts}) > 16
            and sum(2 * count.interior_count - count.pixel_count for count in opaque_counts) < 0
        ):
            return ClassMappingBuilder(
                make_binary_table(table[:2], 0, 255), threshold=0, transparent_code=0
            )
    elif (
        len(table) <= 2
        and not (encoding or has_merge_rules)
        and (levels := mask_values.find_binary_levels(masks, ignored))
    ):
        return ClassMappingBuilder(
            make_binary_table(table, *levels), threshold=(sum(levels) + 1) // 2
        )
    for pair, mask in masks.items():
        check_argument(not mask.is_lossy, _describe_lossy_mask(pair, mask))

    by_colour = encoding == "colour" if encoding else _uses_colours(masks, table)
    present_codes = {
        code
        for mask in masks.values()
        for count in mask.counts
        if (code := count.get_code(by_colour)) is not None
    }
    builder = ClassMappingBuilder(table, by_colour)
    ignored = {
        builder.parse_code_range(item, "DataSource.ignore")[0]
        for item in ignore
        if not isinstance(item, str)
    }
    present_codes -= ignored
    unlabelled = (
        set()
        if has_merge_rules
        else _find_unlabelled_values(masks, present_codes, builder, void_values)
    )
    present_codes -= unlabelled
    if uses_alpha:
        # Transparent pixels take the first class's code, or else one that no opaque pixel has.
        candidate_codes = [
            *map(builder.get_code, table[:1]),
            0,
            255 * GREY_MULTIPLIER if by_colour else 255,
            *range(1, 256),
        ]
        builder.transparent_code = next(
            (code for code in candidate_codes if code not in present_codes), 256
        )
    void_values = (
        [VOC_BORDER]
        if by_colour
        else _find_void_values(masks, present_codes, table, void_values, uses_alpha)
    )
    builder.ignored = {
        code for code in void_values if code in present_codes or code == 255
    } | unlabelled
    codes = sorted(present_codes.difference(void_values))
    if not (by_colour or has_merge_rules) and void_values:
        mask_values.check_consistent_foreground(masks, present_codes)
    if not (table or has_merge_rules):
        mask_values.check_not_instance_masks(
            masks, by_colour, {*void_values, *ignored, *unlabelled}
        )
        mask_values.check_no_edge_only_values(masks, by_colour, codes)
    codes = codes if builder.transparent_code is None else [builder.transparent_code, *codes]
    builder.table = (
        match_table_to_codes(table, codes, builder, void_values)
        if table
        else make_default_table(codes, builder)
    )
    return builder


def describe_invalid_values(pair: Pair, mask: MaskStats, classes: Classes) -> str | None:
    """Returns an error message if the labels contain values unknown to `classes`, or else None."""

    def format_count(count: ValueCount) -> str:
        is_colour = count.colour is not None and (classes.by_colour or count.value is None)
        value = count.name or (unpack_colour(count.colour or 0) if is_colour else count.value)
        return f"{value} ({count.pixel_count:,} pixels)"

    if mask.is_lossy and classes.threshold is None:
        return _describe_lossy_mask(pair, mask)
    unknown_counts = [count for count in mask.counts if classes.get_label(count) is None]
    if not unknown_counts or (
        not pair.drawing
        and is_negligible(sum(count.pixel_count for count in unknown_counts), mask.size)
    ):
        return None
    summary = ", ".join(map(format_count, unknown_counts[:5]))
    if len(unknown_counts) > 5:
        summary += f" and {len(unknown_counts) - 5} more"
    allowed = ", ".join(classes.names[:20]) if pair.drawing else classes.format_allowed_codes()
    return (
        f"{pair.mask} holds {summary}; allowed are {allowed}. Fix the labels or the class table, "
        "or list the value in DataSource.ignore or DataSource.merge."
    )


def _describe_lossy_mask(pair: Pair, mask: MaskStats) -> str:
    return (
        f"{pair.mask} is a JPEG, whose compression has blurred its labels into {len(mask.counts)} "
        "values. Only binary JPEG masks can be read. Export the masks again as PNG."
    )


def _uses_alpha(masks: MaskStatsByPair) -> bool:
    """Returns whether only alpha separates foreground from background. Usually colour does too."""
    transparent_colours = {
        count.colour for mask in masks.values() for count in mask.counts if count.is_transparent
    }
    mixed_masks = (
        mask for mask in masks.values() if len({count.is_transparent for count in mask.counts}) > 1
    )
    return any(
        len({count.colour for count in mask.counts}) < len(mask.counts)
        or len(transparent_colours) > 1
        for mask in mixed_masks
    )


def _uses_colours(masks: MaskStatsByPair, table: list[ClassEntry]) -> bool:
    colours = {count.colour for mask in masks.values() for count in mask.counts}
    has_colour = [any(count.value is None for count in mask.counts) for mask in masks.values()]
    table_colours = {entry.colour for entry in table} - {None}
    if table_colours and colours <= table_colours | {VOC_BORDER}:
        return True
    # A few coloured files among grey ones are errors, and are reported as invalid values.
    multi_value_count = sum(len(mask.counts) > 1 for mask in masks.values())
    if any(has_colour) and (table_colours or sum(has_colour) >= multi_value_count / 2):
        return True
    palette_entries = {
        count[:2] for mask in masks.values() if mask.has_palette for count in mask.counts
    }
    if len({value for value, _ in palette_entries}) == len(palette_entries):
        return False
    # GIF writers list an image's grey levels in any order.
    check_argument(
        all(colour is not None and colour % GREY_MULTIPLIER == 0 for colour in colours),
        "The masks' palettes differ: one index has several colours. Set DataSource.encoding to "
        "'index' or 'colour', whichever marks the class.",
    )
    return True


def _find_unlabelled_values(
    masks: MaskStatsByPair,
    present_codes: set[int],
    builder: ClassMappingBuilder,
    void_values: Sequence[int],
) -> set[int]:
    """Returns the noise and declared nodata values that the class table does not make classes."""
    values = present_codes.difference(void_values)
    noise = mask_values.find_noise_values(masks, builder.by_colour) & present_codes
    table_values = set(map(builder.get_code, builder.table))
    if not table_values and values and max(values) - min(values) < len(values):
        table_values = values  # consecutive indices are classes, however rare
    noise -= table_values
    if builder.by_colour or (builder.table and values - noise <= table_values):
        return noise
    return noise | mask_values.find_nodata_values(masks, present_codes - noise)


def _find_void_values(
    masks: MaskStatsByPair,
    present_codes: set[int],
    table: list[ClassEntry],
    void_values: Sequence[int],
    uses_alpha: bool,
) -> list[int]:
    """Returns the values of unlabelled pixels. White is one only if the others are small indices."""
    table_values = {entry.value for entry in table if entry.name.lower() not in VOID_NAMES}
    negative = {value for value in present_codes if value < 0} - table_values
    other_values = present_codes - negative - set(void_values)
    if len(present_codes - negative) <= 1:
        negative = set(sorted(negative)[:-1])
    is_palette = any(
        count.colour and count.colour % GREY_MULTIPLIER
        for mask in masks.values()
        for count in mask.counts
    )
    table_allows_white = not table or (
        len(table) == len(other_values) + 1 and has_default_values(table)
    )
    are_grey_levels = table_allows_white and not (is_palette or are_indices(other_values))
    white_values = [
        white for white in WHITE_VALUES if white in void_values and white in present_codes
    ]
    white_is_class = len(white_values) == 1 and (
        other_values <= {0} or are_grey_levels or (uses_alpha and not other_values)
    )
    class_values = table_values.union(white_values if white_is_class else ())
    if max(other_values, default=0) > 255 and (
        not table or (len(table) > len(other_values) and has_default_values(table))
    ):
        class_values.add(255)  # it is white only in 8 bits
    return [*(value for value in void_values if value not in class_values), *negative]
