"""Decodes the JPEG 2000, PNM and PNG files whose stored values Pillow would change."""

import re
import struct
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from rlseg.data.image_io.limits import check_size

_CODESTREAM_START = b"\xff\x4f\xff\x51"
# By bit depth. At 16 bits, imagecodecs would add an alpha band for a transparent value.
_PNG_STRETCH_FACTORS = {2: 85, 4: 17, 16: 1}


def read_stored_values(path: Path, is_mask: bool) -> np.ndarray | None:
    """Returns a file's values as [height, width, bands], or None if Pillow should decode it.

    Args:
        path: any image file.
        is_mask: whether to also decode depths below 8 bits, which Pillow stretches for images.
    """
    with path.open("rb") as file:
        header = file.read(26)
    if header[4:8] == b"jP  " or header.startswith(_CODESTREAM_START):
        return _read_jpeg_2000(path, is_mask)
    if re.match(rb"P[2356]\s", header):
        return _read_pnm(path, is_mask)
    is_grey_png = header.startswith(b"\x89PNG") and header[25:] == b"\0"
    if is_mask and is_grey_png and header[24] in _PNG_STRETCH_FACTORS:
        with Image.open(path) as image:
            check_size(path, image.width * image.height)
            return np.atleast_3d(np.asarray(image) // _PNG_STRETCH_FACTORS[header[24]])
    return None


def _read_jpeg_2000(path: Path, is_mask: bool) -> np.ndarray | None:
    content = path.read_bytes()
    start = content.index(_CODESTREAM_START, max(content.find(b"jp2c"), 0))
    right, bottom, left, top, band_count, depth = struct.unpack_from(">8x4I16xHB", content, start)
    if depth + 1 < 8 and not is_mask:  # the field holds the bit count minus 1
        return None
    check_size(path, (right - left) * (bottom - top), band_count)
    return np.atleast_3d(imagecodecs.jpeg2k_decode(content))


def _read_pnm(path: Path, is_mask: bool) -> np.ndarray | None:
    with Image.open(path) as image:
        codec, _, offset, arguments = image.tile[0]
        shape = image.height, image.width, len(image.getbands())
    max_value = arguments[-1] if isinstance(arguments, tuple) else 255
    if max_value == 255 or (max_value < 255 and not is_mask):
        return None
    check_size(path, shape[0] * shape[1], shape[2])
    dtype = np.dtype(np.uint8 if max_value < 256 else np.uint16)
    content = path.read_bytes()[offset:]
    if codec == "ppm_plain":
        values = np.fromstring(re.sub(rb"#.*", b"", content), dtype, sep=" ")
    else:
        values = np.frombuffer(content, dtype.newbyteorder(">"), np.prod(shape))
    return values.astype(dtype).reshape(shape)
