"""Finds the pixels that an image file declares to hold no data."""

from pathlib import Path

import numpy as np
from PIL import Image

from rlseg.data.image_io import tiffs
from rlseg.data.image_io.georeference import read_auxiliary_value, read_georeference
from rlseg.data.image_io.images import DecodedImage, find_stack, get_orientation
from rlseg.data.image_io.pixels import has_alpha_band, to_band_array


def read_nodata_value(path: Path) -> float | None:
    """Returns the value of the GDAL_NODATA tag, or of its equivalent in an .aux.xml file."""
    stack = find_stack(path)
    text = stack.nodata if stack else None
    try:
        return float((text or read_auxiliary_value(path, "*/NoDataValue") or "").replace(",", "."))
    except (ValueError, SyntaxError):
        return None


def find_valid_mask(
    path: Path | None, page: int | None, decoded: DecodedImage
) -> np.ndarray | None:
    """Returns bool [height, width] that is False at nodata, or None if every pixel is valid.

    A pixel is nodata if every band is NaN or the nodata value, if GDAL's validity page is 0, or
    if the image is georeferenced and alpha is 0.

    Args:
        path: the image file, or None for pixels that came from no file.
        page: the slice's index, or None for a single image.
        decoded: that slice's pixels.
    """
    if isinstance(decoded, Image.Image) and (
        decoded.format == "JPEG" or get_orientation(decoded) > 1
    ):
        return None  # photographs
    stack = find_stack(path) if path else None
    nodata = read_nodata_value(path) if path else None
    valid_masks = []
    if stack and stack.validity_pages:
        valid_masks.append(tiffs.read_validity_page(stack, page or 0))
    if nodata is None and isinstance(decoded, Image.Image) and "transparency" in decoded.info:
        decoded = decoded.convert("RGBA")  # GDAL stores a PNG's nodata value as its transparency
    is_opaque_image = isinstance(decoded, Image.Image) and decoded.mode in ("L", "P", "RGB")
    if nodata is not None or not is_opaque_image:
        is_indexed = isinstance(decoded, Image.Image) and decoded.mode == "P"
        bands = np.atleast_3d(np.asarray(decoded)) if is_indexed else to_band_array(decoded)
        if _has_alpha(bands, stack):
            alpha = bands[..., -1]
            bands = bands[..., :-1]
            if path and not alpha.all() and read_georeference(path):
                valid_masks.append(alpha != 0)
        if nodata is not None or bands.dtype.kind == "f":
            valid_masks.append(_find_data_pixels(bands, nodata))
    valid_mask = np.logical_and.reduce(valid_masks)
    return None if valid_mask.all() else valid_mask


def _has_alpha(bands: np.ndarray, stack: tiffs.Stack | None) -> bool:
    """Returns whether the last band is alpha. GDAL tags infrared as alpha, so values decide too."""
    is_tagged = stack.has_alpha_tag if stack else bands.shape[2] in (2, 4)
    return has_alpha_band(bands) or (
        is_tagged and bands.shape[2] > 1 and bool(np.isin(bands[..., -1], (0, 255, 65535)).all())
    )


def _find_data_pixels(bands: np.ndarray, nodata: float | None) -> np.ndarray:
    has_data = np.zeros(bands.shape[:2], bool)
    for band in np.moveaxis(bands, -1, 0):
        is_missing = np.isnan(band)
        if nodata is not None and abs(nodata) > 1e38:
            # Writers round the extreme float values to varying numbers of digits.
            is_missing |= band * np.sign(nodata) > 1e38
        elif nodata is not None:
            is_missing |= band == nodata
        has_data |= ~is_missing
    return has_data
