"""The current rules for decoding images and masks. Stored runs may use an earlier version."""

from pathlib import Path

import numpy as np

from rlseg.data.image_io import images, nodata
from rlseg.data.image_io.images import DecodedImage
from rlseg.data.labels import alignment, masks
from rlseg.data.pairs import Drawing, Pair, Size


class Decoder:
    """Holds every decoding step that a stored run may replace with its own."""

    cache_key = "3"  # distinguishes the cached statistics of each subclass

    def count_slices(self, path: Path) -> int:
        return images.count_slices(path)

    def decode_image(
        self, path: Path, page: int | None, min_size: int | None = None
    ) -> DecodedImage:
        return images.decode_image(path, page, min_size)

    def read_mask(self, path: Path, page: int | None = None) -> DecodedImage:
        return masks.read_mask(path, page)

    def find_valid_mask(
        self, path: Path | None, page: int | None, decoded: DecodedImage
    ) -> np.ndarray | None:
        return nodata.find_valid_mask(path, page, decoded)

    def read_nodata_value(self, path: Path) -> float | None:
        return nodata.read_nodata_value(path)

    def check_same_grid(self, image: Path, mask: Path, image_size: Size, mask_size: Size) -> None:
        alignment.check_same_grid(image, mask, image_size, mask_size)

    def bind_drawing(self, drawing: Drawing) -> Drawing:
        """Returns the drawing with regions that read their mask files by this decoder."""
        return drawing

    def read_drawing_size(self, pair: Pair) -> Size | None:
        """Returns the size that the pair's drawing was made for, if its files declare one."""
        if pair.drawing and pair.drawing.masks:
            return images.get_stored_size(self.read_mask(pair.drawing.masks[0], pair.page))
        return pair.drawing.size if pair.drawing else None
