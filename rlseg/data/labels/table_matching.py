"""Matches the codes found in masks to the entries of a class table, or generates a table."""

import math
from collections.abc import Sequence

from rlseg.data.labels.masks import unpack_colour
from rlseg.data.labels.merging import ClassMappingBuilder
from rlseg.data.labels.rasterization import BACKGROUND, normalize_class_name
from rlseg.data.labels.table_parsing import ClassEntry
from rlseg.utils.errors import check_argument

WHITE_VALUES = (255, 65535)
VOID_NAMES = ("ignore", "ignored", "void", "unlabeled", "unlabelled")


def has_default_values(table: list[ClassEntry]) -> bool:
    """Returns whether each entry's value is its index, as in a plain list of names."""
    return all(entry.value == index for index, entry in enumerate(table))


def are_indices(values: set[int]) -> bool:
    """Returns whether `values` are small enough to be class indices rather than grey levels."""
    return max(values, default=0) < max(32, 4 * len(values))


def match_table_to_codes(
    table: list[ClassEntry],
    codes: list[int],
    builder: ClassMappingBuilder,
    void_values: Sequence[int],
) -> list[ClassEntry]:
    """Returns `table` with the masks' codes as its values, if only one assignment is possible.

    Args:
        table: the entries of the class table.
        codes: the codes found in the masks, with any transparent code first.
        builder: provides the encoding and the transparent code.
        void_values: the values of unlabelled pixels.

    Raises:
        UserError: if the assignment is ambiguous.
    """
    if not builder.by_colour:
        table = [
            entry
            for entry in table
            if not (entry.value in void_values and entry.name.lower() in VOID_NAMES)
        ]
    if builder.by_colour and table[0].colour is not None:
        return table
    values = [entry.value for entry in table]
    if not builder.by_colour and set(codes) <= set(values) and len(table) > 1:
        check_argument(
            normalize_class_name(table[1].name) != BACKGROUND
            or values[-1] in codes
            or table[0].name.lower() in VOID_NAMES,
            f"{table[0].name!r} seems to be the class table's title, as the background follows it and "
            f"no mask holds {values[-1]}. Start its line with #, or delete the unused last class.",
        )
        return table
    is_binary = len(codes) == 2 and (codes[0] in (0, -1) or builder.transparent_code is not None)
    if is_binary and len(table) <= 2 and (builder.by_colour or not 1 < codes[1] < 32):
        binary_table = make_binary_table(table, *codes)
        return (
            [entry._replace(colour=entry.value) for entry in binary_table]
            if builder.by_colour
            else binary_table
        )
    check_argument(
        not builder.by_colour,
        "The masks hold colours, but the class table lists no colours. "
        "Set DataSource.table to a labelmap.txt, or to a CSV file of name, r, g, b.",
    )
    check_argument(
        not (is_binary and codes[1] in WHITE_VALUES),
        f"The masks hold only 0 and white, but the class table has {len(table)} classes. Name "
        f"its value in the table or, if it means unlabelled, set DataSource.ignore = {codes[-1:]}.",
    )
    matches_by_order = codes == [value + 1 for value in values] or not are_indices(set(codes))
    if has_default_values(table) and len(codes) == len(table) and matches_by_order:
        return [entry._replace(value=code) for entry, code in zip(table, codes, strict=True)]
    return table


def make_binary_table(table: list[ClassEntry], low: int, high: int) -> list[ClassEntry]:
    """Returns entries for two levels, matched to `table` by brightness or else by value."""
    entries = sorted(
        table,
        key=lambda entry: entry.value if entry.colour is None else sum(unpack_colour(entry.colour)),
    )
    first, second = [ClassEntry(BACKGROUND, 0), *(entries or [ClassEntry("foreground", 1)])][-2:]
    return [first._replace(value=low), second._replace(value=high)]


def make_default_table(codes: list[int], builder: ClassMappingBuilder) -> list[ClassEntry]:
    """Generates entries for masks that have no class table."""
    if builder.by_colour:
        return [ClassEntry(f"#{code:06x}", index, code) for index, code in enumerate(codes)]
    if (
        len(codes) == 2
        and (codes[1] in WHITE_VALUES or builder.transparent_code is not None)
        and not 0 < codes[0] < 255
    ):
        return make_binary_table([], *codes)
    # Small values that start at 0 are kept as class indices, unless they have a large stride.
    if codes[:1] == [0] and are_indices(set(codes)) and math.gcd(*codes) < 5:
        codes = [code for code in range(codes[-1] + 1) if code not in builder.ignored]
    return [ClassEntry(f"class {code}", code) for code in codes]
