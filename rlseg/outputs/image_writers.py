"""Saves each result image in a file format that suits its input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image

from rlseg.data.image_io.georeference import Tags, read_georeference

__all__ = ["SUFFIXES", "ImageProperties", "open_image_writer", "read_georeference"]
SUFFIXES = (".png", ".jpg", ".tif")
_MAX_JPEG_DIMENSION = 65_500
_GDAL_NODATA = 42113


class ImageProperties(NamedTuple):
    """The properties of an input that determine its results' file formats."""

    is_stack: bool
    max_dimension: int
    georeference: Tags

    def select_suffix(self, subdirectory: str, mode: str = "") -> str:
        """Returns the file suffix for a result in `subdirectory` with the Pillow `mode`.

        Mode "I" requires TIFF, since PNG cannot store its 32-bit values.
        """
        if self.is_stack or mode == "I" or (self.georeference and subdirectory != "overlays"):
            return ".tif"
        return (
            ".jpg"
            if subdirectory == "overlays" and self.max_dimension <= _MAX_JPEG_DIMENSION
            else ".png"
        )


@contextmanager
def open_image_writer(
    path: Path, suffix: str, georeference: Tags
) -> Iterator[Callable[[Image.Image], None]]:
    """Yields a function that saves an image. A TIFF takes one call for each slice.

    To mark nodata, pass a page's `valid_mask` to `draw_index_mask`, `draw_native_mask` or
    `draw_uncertainty_mask` of `rlseg.visualization.drawing`. They fill the invalid pixels (in an index
    mask with 255, or 65535 in 16 bits) and set `image.info["nodata"]` to the fill value. A TIFF
    stores that value in its GDAL_NODATA tag, and a PNG as its transparent value.

    Args:
        path: The file to write, with any suffix.
        suffix: The file format, from `ImageProperties.select_suffix`.
        georeference: From `read_georeference`. Only a TIFF stores it.
    """
    if suffix == ".tif":
        with tifffile.TiffWriter(path) as tiff:
            yield lambda image: _add_page(tiff, image, georeference)
    elif suffix == ".png":
        yield lambda image: _save_png(path, image)
    else:
        yield lambda image: image.save(path, "JPEG", quality=90)


def _save_png(path: Path, image: Image.Image) -> None:
    nodata = image.info.get("nodata")
    transparency = (nodata,) * 3 if nodata is not None and image.mode == "RGB" else nodata
    image.save(path, "PNG", compress_level=3, transparency=transparency)


def _add_page(tiff: tifffile.TiffWriter, image: Image.Image, georeference: Tags) -> None:
    palette = image.getpalette()
    tags = list(georeference)
    if "nodata" in image.info:
        tags.append((_GDAL_NODATA, "s", 0, str(image.info["nodata"]), False))
    tiff.write(
        np.asarray(image),
        photometric={"P": "palette", "RGB": "rgb"}.get(image.mode, "minisblack"),
        colormap=np.array(palette, np.uint16).reshape(-1, 3).T * 257 if palette else None,
        compression="zlib",
        metadata=None,
        extratags=tags,
    )
