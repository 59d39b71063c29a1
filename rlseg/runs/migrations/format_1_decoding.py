"""Runs of format 1 read every image through Pillow, and scale 16 bits by their full range."""

from pathlib import Path

import numpy as np
from PIL import Image

from rlseg.data.image_io.images import DecodedImage, open_image
from rlseg.data.image_io.pixels import composite_over_white, is_high_bit_depth
from rlseg.runs.migrations.format_2_decoding import Format2SampleReader, find_stack
from rlseg.utils.errors import check_argument


class Format1SampleReader(Format2SampleReader):
    def _decode(self, path: Path, page: int | None) -> Image.Image:
        with open_image(path, find_stack(path) if page else None, page) as image:
            image.load()
            image.getexif()  # caches the EXIF data while the file is open
            return image

    def _convert_array(self, array: np.ndarray) -> Image.Image:
        check_argument(
            array.dtype in (np.uint8, np.uint16)
            and array.size
            and array.shape[2:] in ((), (1,), (3,), (4,))
            and array.ndim > 1,
            "An image array must be uint8 or uint16, of shape [height, width] or [height, width, "
            f"3 or 4], not {array.dtype} {list(array.shape)}.",
        )
        array = (array / 257).round().astype(np.uint8) if array.dtype == np.uint16 else array
        return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)

    def _convert_to_rgb(self, decoded: DecodedImage, name: object) -> Image.Image:
        assert isinstance(decoded, Image.Image)
        if is_high_bit_depth(decoded):
            values = np.asarray(decoded, np.float32)
            max_value = 1 if decoded.mode == "F" else 65535
            check_argument(
                not (values.min() < 0 or values.max() > max_value),
                f"{name} has values outside 0 to {max_value}. Save it with 8 or 16 bits.",
            )
            decoded = Image.fromarray((values * (255 / max_value) + 0.5).astype(np.uint8))
        return composite_over_white(decoded)
