"""Rasterizes named regions into a label map, and resolves their overlaps."""

import functools
import unicodedata
from collections.abc import Callable

import numpy as np

from rlseg.data.pairs import Drawing, Patch, Size

BACKGROUND = "background"
UNLABELLED = "__ignore__"  # a region that is not scored
BOX = "__box__"  # an object without an outline: not scored, and under every other region
_NAME_ALIASES = {"_background_": BACKGROUND, "__background__": BACKGROUND, "_ignore_": UNLABELLED}


@functools.lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Returns the form in which class names are compared, so that `Cat ` equals `cat`."""
    name = " ".join(unicodedata.normalize("NFC", name).split()).casefold()
    return _NAME_ALIASES.get(name, name)


def rasterize_drawing(
    drawing: Drawing, size: Size, get_label: Callable[[str], int], fill_value: int
) -> np.ndarray:
    """Returns the labels of a drawing, as int16 [height, width].

    Later regions overwrite earlier ones. If the drawing has no order, boxes are drawn first, and
    then the other regions from the largest to the smallest.

    Args:
        drawing: the regions of one image.
        size: the width and height of the result.
        get_label: maps a region's name to its label.
        fill_value: the label of pixels that no region covers.
    """
    labels = np.full(size[::-1], fill_value, np.int16)
    patches = [
        (region.name, _crop_to_image(region.cover(size), size)) for region in drawing.regions
    ]
    if not drawing.in_order:
        patches.sort(key=lambda item: (item[0] != BOX, -np.count_nonzero(item[1].inside)))
    for name, (top, left, mask) in patches:
        height, width = mask.shape
        labels[top : top + height, left : left + width][mask] = get_label(name)
    return labels


def _crop_to_image(patch: Patch, size: Size) -> Patch:
    top, left, mask = patch
    rows = slice(max(-top, 0), max(size[1] - top, 0))
    columns = slice(max(-left, 0), max(size[0] - left, 0))
    return Patch(max(top, 0), max(left, 0), mask[rows, columns])
