"""Relates a mask's pixels to its image's: by size, by georeference and by nodata."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlseg.data.image_io.georeference import get_epsg_code, get_transform, read_georeference
from rlseg.data.label_values import IGNORED
from rlseg.data.pairs import Pair, Size
from rlseg.utils.errors import UserError, check_argument

_MAX_GRID_OFFSET = 0.25  # in pixels
_MAX_ROUNDED_FACTOR = 4  # with larger factors, unrelated sizes would match by chance


class Alignment(NamedTuple):
    """The size that labels must have, and the image's valid pixels (None if all are valid)."""

    size: Size
    valid_mask: np.ndarray | None = None

    def resize(self, values: np.ndarray) -> np.ndarray:
        """Resizes [height, width] to `size` by nearest neighbour."""
        for axis, length in enumerate(self.size[::-1]):
            if values.shape[axis] != length:
                centres = (2 * np.arange(length) + 1) * values.shape[axis] // (2 * length)
                values = values.take(centres, axis)
        return values

    def select_valid(self, values: np.ndarray) -> np.ndarray:
        """Resizes [height, width], and returns the values at valid pixels in one dimension."""
        resized = self.resize(values)
        return resized.ravel() if self.valid_mask is None else resized[self.valid_mask]

    def align_labels(self, labels: np.ndarray) -> np.ndarray:
        """Resizes int16 [height, width], and sets nodata pixels to IGNORED, possibly in place."""
        labels = self.resize(labels)
        if self.valid_mask is not None:
            labels[~self.valid_mask] = IGNORED
        return labels

    def count_nodata(self) -> int:
        return 0 if self.valid_mask is None else int(np.count_nonzero(~self.valid_mask))


def choose_label_size(pair: Pair, mask_size: Size, image_sizes: Sequence[Size]) -> Size:
    """Returns the one of `image_sizes` (as stored and as displayed) that the labels belong to.

    Raises:
        UserError: if `mask_size` is none of them, and no mask file's rescaling of one.
    """
    if mask_size in image_sizes:
        return mask_size
    # An annotation file that states another size may still hold the image's own coordinates.
    if pair.drawing is None or pair.drawing.masks:
        for image_size in image_sizes:
            if _is_rescaling(mask_size, image_size):
                return image_size
    raise UserError(
        f"{pair.image} is {image_sizes[0][0]}x{image_sizes[0][1]}, but its mask {pair.mask} is "
        f"{mask_size[0]}x{mask_size[1]}. Save both at the same size."
    )


def check_same_grid(image_path: Path, mask_path: Path, image_size: Size, mask_size: Size) -> None:
    """Raises a UserError if both files are georeferenced, and differ in CRS or in extent."""
    mask_tags = read_georeference(mask_path)
    image_tags = read_georeference(image_path) if mask_tags else []
    image_transform = get_transform(image_tags)
    mask_transform = get_transform(mask_tags)
    if image_transform is None or mask_transform is None:
        return
    cause = f"{mask_path} is georeferenced on another grid than {image_path}"
    remedy = "Resample the mask onto the image's grid, for example with gdalwarp -r near."
    image_code = get_epsg_code(image_tags)
    mask_code = get_epsg_code(mask_tags)
    check_argument(
        image_code == mask_code or None in (image_code, mask_code),
        f"{cause}: EPSG:{mask_code}, not EPSG:{image_code}. {remedy}",
    )
    offsets = mask_transform @ _get_corners(mask_size) - image_transform @ _get_corners(image_size)
    pixel_offset = abs(np.linalg.pinv(image_transform[:, :2]) @ offsets).max()
    check_argument(
        pixel_offset <= _MAX_GRID_OFFSET,
        f"{cause}: their corners are up to {pixel_offset:,.1f} pixels apart. {remedy}",
    )


def _get_corners(size: Size) -> np.ndarray:
    width, height = size
    return np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])


def _is_rescaling(first: Size, second: Size) -> bool:
    """Returns whether the aspect ratios are equal, or one size is the other divided and rounded."""
    (small_width, small_height), (width, height) = sorted((first, second))
    factor = round(width / small_width)
    remainder = max(abs(width - factor * small_width), abs(height - factor * small_height))
    return width * small_height == height * small_width or remainder < factor <= _MAX_ROUNDED_FACTOR
