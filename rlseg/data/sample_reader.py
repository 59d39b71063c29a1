"""Decodes files into RGB pixels and labels. A run stores its reader and always reuses it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from rlseg.data.decoding import Decoder
from rlseg.data.image_io.images import (
    DecodedImage,
    get_displayed_size,
    get_orientation,
    get_stored_size,
)
from rlseg.data.image_io.limits import MAX_BANDS, check_size
from rlseg.data.image_io.pixels import PixelFormat
from rlseg.data.labels.alignment import Alignment, choose_label_size
from rlseg.data.labels.classes import Classes
from rlseg.data.pairs import Pair
from rlseg.utils.errors import check_argument


class Page(NamedTuple):
    """One image, or one slice of a stack.

    Attributes:
        rgb: uint8 [height, width, 3].
        valid_mask: bool [height, width], False at nodata pixels. None if every pixel is valid.
    """

    rgb: np.ndarray
    valid_mask: np.ndarray | None


@dataclass(frozen=True)
class SampleReader:
    """Reads images and labels with the settings of a run.

    Attributes:
        classes: Maps mask values and region names to labels.
        pixels: Converts images to 8-bit RGB.
        exif: Whether labels follow the image's EXIF rotation, where their size is ambiguous.
        version: Selects the subclass that has a stored run's decoding rules.
    """

    classes: Classes
    pixels: PixelFormat = field(default_factory=PixelFormat)
    exif: bool = True
    version: int = 3
    decoder: ClassVar[Decoder] = Decoder()

    def read_pair(self, pair: Pair) -> tuple[Image.Image, np.ndarray]:
        """Reads an example as an 8-bit RGB image and its int16 labels, IGNORED at nodata."""
        decoded = self._decode(pair.image, pair.page)
        labels = self._read_labels(pair, decoded)
        size = labels.shape[1], labels.shape[0]
        apply_exif = size == get_displayed_size(decoded) and (
            self.exif or size != get_stored_size(decoded)
        )
        image = self._to_oriented_rgb(decoded, apply_exif, pair.image)
        check_argument(image.size == size, f"{pair.image} and its mask {pair.mask} differ in size.")
        return image, labels

    def read_labels(self, pair: Pair) -> np.ndarray:
        """Reads an example's int16 [height, width] labels, without converting its image."""
        return self._read_labels(pair, self._decode(pair.image, pair.page))

    def read_image(self, image: str | Path | Image.Image | np.ndarray) -> np.ndarray:
        """Returns the pixels of `read_page` as uint8 [height, width, 3]."""
        return self.read_page(image).rgb

    def read_rgb_pages(self, path: Path) -> Iterator[np.ndarray]:
        """Yields each slice of an image file as uint8 [height, width, 3]."""
        return (page.rgb for page in self.read_pages(path))

    def read_page(self, image: str | Path | Image.Image | np.ndarray) -> Page:
        """Reads a file's first slice, a Pillow image or an array. In memory, only NaN is nodata."""
        if isinstance(image, str | os.PathLike):
            return next(self.read_pages(Path(image)))
        if not isinstance(image, Image.Image):
            image = self._convert_array(np.asarray(image))
        width, height = get_stored_size(image)
        check_size("The image", width * height)
        rgb = np.asarray(self._to_oriented_rgb(image, True, "The image"))
        return Page(rgb, self.decoder.find_valid_mask(None, None, image))

    def read_pages(self, path: Path) -> Iterator[Page]:
        """Yields each slice of an image file with its valid pixels."""
        for index in range(self.decoder.count_slices(path)):
            yield self._read_slice(path, index)

    def _read_slice(self, path: Path, index: int) -> Page:
        decoded = self._decode(path, index)
        valid_mask = self.decoder.find_valid_mask(path, index, decoded)
        return Page(np.asarray(self._to_oriented_rgb(decoded, True, path)), valid_mask)

    def _read_labels(self, pair: Pair, decoded: DecodedImage) -> np.ndarray:
        decoder = self.decoder
        image_sizes = get_stored_size(decoded), get_displayed_size(decoded)
        valid_mask = decoder.find_valid_mask(pair.image, pair.page, decoded)
        if pair.drawing is None:
            mask = decoder.read_mask(pair.mask, pair.page)
            size = choose_label_size(pair, get_stored_size(mask), image_sizes)
            return self.classes.convert_mask(pair.mask, mask, Alignment(size, valid_mask))
        drawing_size = decoder.read_drawing_size(pair) or get_displayed_size(decoded)
        alignment = Alignment(choose_label_size(pair, drawing_size, image_sizes), valid_mask)
        drawing = decoder.bind_drawing(pair.drawing)
        return self.classes.rasterize(pair.mask, drawing, drawing_size, alignment)

    def _decode(self, path: Path, page: int | None) -> DecodedImage:
        return self.decoder.decode_image(path, page)

    def _to_oriented_rgb(
        self, decoded: DecodedImage, apply_exif: bool, name: object
    ) -> Image.Image:
        if apply_exif and isinstance(decoded, Image.Image) and get_orientation(decoded) != 1:
            decoded = ImageOps.exif_transpose(decoded)
        return self._convert_to_rgb(decoded, name)

    def _convert_to_rgb(self, decoded: DecodedImage, name: object) -> Image.Image:
        return self.pixels.to_rgb(decoded, name)

    def _convert_array(self, array: np.ndarray) -> DecodedImage:
        return _to_band_array(array, self.pixels)


def _to_band_array(array: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    # Without a measured range, it is ambiguous whether floats range up to 1 or to 255.
    accepts_any_dtype = pixels.value_range is not None and array.dtype.kind in "uif"
    expected_dtype = "numbers" if accepts_any_dtype else "uint8 or uint16"
    check_argument(
        (accepts_any_dtype or array.dtype in (np.uint8, np.uint16))
        and array.size
        and array.ndim in (2, 3)
        and (array.ndim == 2 or array.shape[2] <= min(max(array.shape[0], 4), MAX_BANDS)),
        f"An image array must be {expected_dtype}, of shape [height, "
        f"width] or [height, width, bands], not {array.dtype} {list(array.shape)}.",
    )
    return np.atleast_3d(array)
