"""Reads and counts the raw values of a mask file, before they are mapped to classes.

A mask is read as codes: indices, or colours packed into one integer as 0xRRGGBB.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from rlseg.data.image_io.images import DecodedImage, decode_image, find_stack
from rlseg.data.image_io.pixels import is_high_bit_depth
from rlseg.data.image_io.tiffs import Stack
from rlseg.data.labels.alignment import Alignment
from rlseg.utils.errors import check_argument

MAX_CLASSES = 1024
MAX_VALUES = 65536  # in one mask, which may contain instance IDs
MAX_COLOURS = 4096
GREY_MULTIPLIER = 0x010101  # converts a grey level to a packed colour
NAN_CODE = -(2**31)  # represents NaN in a float mask
Colour = tuple[int, int, int]
_TRANSPARENT_BIT = 1 << 24
_MAX_JPEG_NOISE = 12


class ValueCount(NamedTuple):
    """The pixel counts of one value in a mask.

    Attributes:
        value: the index or grey level, or None for a non-grey true colour.
        colour: the packed colour, or None for an index of more than 8 bits.
        pixel_count: the number of pixels with this value.
        interior_count: the number of those that equal their neighbours, so are not on an edge.
        grey: the luminance.
        is_transparent: whether these pixels are transparent.
        name: the region name, if the labels are a drawing.
    """

    value: int | None
    colour: int | None
    pixel_count: int
    interior_count: int
    grey: int = 0
    is_transparent: bool = False
    name: str | None = None

    def get_code(self, by_colour: bool) -> int | None:
        return self.colour if by_colour else self.value


def pack_colour(colour: Colour) -> int:
    return colour[0] << 16 | colour[1] << 8 | colour[2]


def unpack_colour(colour: int) -> Colour:
    return colour >> 16, colour >> 8 & 255, colour & 255


def read_mask(path: Path, page: int | None = None) -> DecodedImage:
    """Returns a mask's stored values: a Pillow image, or int64 [height, width] beyond 8 bits."""
    mask = decode_image(path, page, is_mask=True)
    if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape[2] == 1:
        return Image.fromarray(mask[..., 0])
    if isinstance(mask, np.ndarray) and mask.dtype == np.uint16 and mask.shape[2] == 3:
        # Equal bands repeat one index, unless they are 8-bit grey levels scaled to 16 bits.
        indices = mask[..., :1]
        if (mask == indices).all() and ((indices > 255) & (indices % 257 > 0)).any():
            mask = indices
    return convert_to_mask(path, find_stack(path), mask)


def convert_to_mask(path: Path, stack: Stack | None, mask: DecodedImage) -> DecodedImage:
    """Checks the bands and values of a decoded file, and returns them as `read_mask` does."""
    if isinstance(mask, Image.Image) and not is_high_bit_depth(mask):
        return mask
    bands = np.atleast_3d(np.asarray(mask))
    check_argument(
        bands.shape[2] == 1 or not (stack and stack.bands_may_be_slices),
        f"{path} has {bands.shape[2]} channels. If they are slices, save it and its image as stacks "
        "(in tifffile, with photometric='minisblack'). Save a mask of colours as PNG.",
    )
    if bands.shape[2] > 1 and bands.dtype == np.uint16:
        bands = (bands >> 8 if bands[..., :3].max() > 255 else bands).astype(np.uint8)
    check_argument(
        bands.shape[2] <= (4 if bands.dtype == np.uint8 else 1),
        f"{path} has {bands.shape[2]} bands. Save a mask as one band, or as 8-bit colours.",
    )
    values = bands[..., 0] if bands.shape[2] == 1 else bands
    if values.dtype.kind == "f":
        values = np.nan_to_num(values.astype(float), nan=NAN_CODE).clip(NAN_CODE, -NAN_CODE - 1)
        check_argument(
            not (values % 1).any(), f"{path} holds fractions. Save the mask as integers."
        )
    return Image.fromarray(values) if values.dtype == np.uint8 else values.astype(np.int64)


def get_codes(mask: DecodedImage, by_colour: bool) -> np.ndarray:
    """Returns a mask's indices, or its packed colours if `by_colour`, as [height, width]."""
    if isinstance(mask, np.ndarray):
        return mask
    if by_colour:
        packed = (
            np.frombuffer(_convert_opaque(mask, "RGB").tobytes("raw", "BGRX"), "<u4") & 0xFFFFFF
        )
        return packed.reshape(mask.height, mask.width)
    return np.asarray(mask.getchannel(0)) if mask.mode in ("P", "PA") else get_grey_levels(mask)


def get_grey_levels(mask: DecodedImage) -> np.ndarray:
    return mask if isinstance(mask, np.ndarray) else np.asarray(_convert_opaque(mask, "L"))


def find_transparent_pixels(mask: DecodedImage) -> np.ndarray | None:
    """Returns bool [height, width], or None if the mask has no alpha channel.

    The threshold is half the maximum alpha, because the foreground may be translucent too.
    """
    if isinstance(mask, np.ndarray) or mask.mode not in ("RGBA", "LA"):
        return None
    alpha = np.asarray(mask.getchannel("A"))
    return alpha <= int(alpha.max()) // 2


def is_lossy(mask: DecodedImage) -> bool:
    return isinstance(mask, Image.Image) and mask.format in ("JPEG", "MPO")


def has_palette(mask: DecodedImage) -> bool:
    return isinstance(mask, Image.Image) and mask.mode in ("P", "PA")


def count_values(path: Path, mask: DecodedImage, alignment: Alignment) -> list[ValueCount]:
    """Counts each value of a mask at the valid pixels of its image."""
    if isinstance(mask, np.ndarray):
        rows = count_codes(mask, alignment)
        check_argument(
            len(rows) <= MAX_VALUES, f"{path} has {len(rows):,} values, so it is not a mask."
        )
        return [
            ValueCount(value, None, pixel_count, interior_count, value)
            for value, pixel_count, interior_count in rows
        ]
    if is_lossy(mask):
        return _count_lossy_values(mask, alignment)
    by_colour = mask.mode not in ("1", "L", "LA", "P", "PA")
    codes = get_codes(mask, by_colour)
    if (transparent := find_transparent_pixels(mask)) is not None:
        codes = codes | transparent * np.uint32(_TRANSPARENT_BIT)
    rows = count_codes(codes, alignment)
    palette = np.resize(mask.getpalette() or [0], (256, 3)).tolist() if has_palette(mask) else None
    if len(rows) > MAX_COLOURS:
        # A layer may keep a photograph's colours in its transparent or its opaque pixels.
        check_argument(
            rows[-1][0] >= _TRANSPARENT_BIT,
            f"{path} has over {MAX_COLOURS} colours, so it is not a mask.",
        )
        opaque_rows = [row for row in rows if row[0] < _TRANSPARENT_BIT]
        rows = _merge_excess_rows(opaque_rows) + _merge_excess_rows(rows[len(opaque_rows) :])
    counts = []
    for flagged_code, pixel_count, interior_count in rows:
        is_transparent = flagged_code >= _TRANSPARENT_BIT
        code = flagged_code % _TRANSPARENT_BIT
        if by_colour:
            colour = code
            index = colour // GREY_MULTIPLIER if colour % GREY_MULTIPLIER == 0 else None
        else:
            colour = pack_colour(palette[code]) if palette else code * GREY_MULTIPLIER
            index = code
        counts.append(
            ValueCount(
                index, colour, pixel_count, interior_count, _get_luminance(colour), is_transparent
            )
        )
    return counts


def count_codes(
    codes: np.ndarray, alignment: Alignment, edges: np.ndarray | None = None
) -> list[tuple[int, int, int]]:
    """Returns (code, pixel count, interior pixel count) for each code, in ascending order.

    Args:
        codes: integers, [height, width].
        alignment: the size and the valid pixels to count at.
        edges: bool [height, width]. By default, the pixels that differ from an upper or left
            neighbour.
    """
    if edges is None:
        edges = np.ones(codes.shape, bool)
        inner = codes[1:, 1:]
        edges[1:, 1:] = (
            (inner != codes[:-1, 1:]) | (inner != codes[1:, :-1]) | (inner != codes[:-1, :-1])
        )
    # Edges are found before resizing, which would turn a thin line into an area.
    flat = alignment.select_valid(codes)
    edges = alignment.select_valid(edges)
    if not flat.size:
        return []
    # Masks are made of long runs, and counting those is many times faster than sorting pixels.
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    values, indices = np.unique(flat[starts], return_inverse=True)
    pixel_counts = np.bincount(indices, np.diff(starts, append=flat.size)).astype(int)
    interior_counts = pixel_counts - np.bincount(
        np.searchsorted(values, flat[edges]), minlength=len(values)
    )
    return list(zip(values.tolist(), pixel_counts.tolist(), interior_counts.tolist(), strict=True))


def _merge_excess_rows(rows: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Merges all rows after the first MAX_CLASSES into one."""
    excess_rows = rows[MAX_CLASSES:]
    return rows[:MAX_CLASSES] + [
        (row[0], sum(row[1] for row in excess_rows), 0) for row in excess_rows[:1]
    ]


def _count_lossy_values(mask: Image.Image, alignment: Alignment) -> list[ValueCount]:
    """Counts a JPEG's grey levels. Each colour records only which channels are dominant."""
    greys = get_grey_levels(mask).astype(np.int16)
    edges = np.zeros(mask.size[::-1], bool)
    edges[1:] = abs(greys[1:] - greys[:-1]) > _MAX_JPEG_NOISE
    edges[:, 1:] |= abs(greys[:, 1:] - greys[:, :-1]) > _MAX_JPEG_NOISE
    channels = [np.asarray(channel) for channel in mask.convert("RGB").split()]
    half_maximum = np.maximum.reduce(channels) // 2
    for channel in channels:
        greys = greys << 1 | (channel > half_maximum)
    return [
        ValueCount(
            code >> 3,
            pack_colour((code & 4, code * 2 & 4, code * 4 & 4)),
            pixel_count,
            interior_count,
            code >> 3,
        )
        for code, pixel_count, interior_count in count_codes(greys, alignment, edges)
    ]


def _get_luminance(colour: int) -> int:
    """Rounds as Pillow's conversion to mode L does."""
    red, green, blue = unpack_colour(colour)
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16


def _convert_opaque(mask: Image.Image, mode: str) -> Image.Image:
    mask.info.pop("transparency", None)
    return mask if mask.mode == mode else mask.convert(mode)
