"""Lists and decodes image files, including masks."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import imagecodecs
import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageFile

from rlseg.data.image_io import tiffs
from rlseg.data.image_io.limits import TOO_LARGE_MESSAGE, check_size
from rlseg.data.image_io.stored_values import read_stored_values
from rlseg.data.image_io.tiff_pages import open_page_file
from rlseg.data.pairs import Size
from rlseg.utils.errors import UserError, check_argument

COMMON_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".ppm", ".pgm", ".gif"),
)
SUFFIXES = (*COMMON_SUFFIXES, ".heic", ".heif", ".avif", ".jp2", ".jpe", ".pbm", ".pnm", ".tga")
# Image formats that cannot be decoded. They are listed so that they raise an error.
UNSUPPORTED_SUFFIXES = (
    *(".dcm", ".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".czi", ".lif", ".nd2", ".svs", ".ndpi"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".exr", ".hdr", ".jxl"),
    *(".psd", ".fits"),
)
# Images that Pillow cannot represent are arrays of [height, width, bands].
DecodedImage = Image.Image | np.ndarray

pi_heif.register_heif_opener()
# Pillow warns well below MAX_PIXELS.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def list_files(directory: Path) -> list[Path]:
    """Lists files recursively in sorted order, skipping hidden files and revisited directories."""
    paths = []
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith((".", "__MACOSX"))
        )
        parent_path = Path(parent)
        paths += [parent_path / name for name in sorted(names) if not name.startswith(".")]
    return paths


def list_images(
    directory: Path, suffixes: tuple[str, ...] = SUFFIXES + UNSUPPORTED_SUFFIXES
) -> list[Path]:
    """Lists image files recursively. By default, unsupported formats are included."""
    return [path for path in list_files(directory) if path.name.lower().endswith(suffixes)]


@contextmanager
def open_image(
    path: Path, stack: tiffs.Stack | None = None, page: int | None = None
) -> Iterator[ImageFile.ImageFile]:
    """Opens a file, or a slice of `stack`, with Pillow, and checks the size from its header."""
    with _convert_errors(path):
        file = open_page_file(stack.slices[page or 0][0]) if stack else nullcontext(path)
        with file as source, Image.open(source) as image:
            check_size(path, image.width * image.height)
            yield image


def find_stack(path: Path, builder: tiffs.StackBuilder = tiffs.build_stack) -> tiffs.Stack | None:
    """Returns the layout of a TIFF file, or None for any other format."""
    with _convert_errors(path):
        return tiffs.read_stack(path, builder) if tiffs.is_tiff(path) else None


def count_slices(path: Path) -> int:
    stack = find_stack(path)
    return len(stack.slices) if stack else 1


def decode_image(
    path: Path, page: int | None = None, min_size: int | None = None, is_mask: bool = False
) -> DecodedImage:
    """Reads a file, or one slice of a stack, with all of its bits and bands.

    Args:
        path: an image or mask file.
        page: the slice's index.
        min_size: a JPEG may be decoded smaller, down to this size, which is several times faster.
        is_mask: whether to return stored values where a viewer would invert or stretch them.
    """
    stack = find_stack(path)
    if stack and stack.is_grey and is_mask:
        stack = stack._replace(is_numeric=True)
    with _convert_errors(path):
        values = None if stack or page else read_stored_values(path, is_mask)
    return decode_slice(path, stack, page, min_size) if values is None else values


def decode_slice(
    path: Path, stack: tiffs.Stack | None, page: int | None, min_size: int | None
) -> DecodedImage:
    """Decodes numeric TIFF pages with tifffile, 16-bit PNG with imagecodecs, the rest with Pillow."""
    check_argument(not page or (stack and page < len(stack.slices)), f"{path} has no slice {page}.")
    if stack and stack.is_numeric:
        return tiffs.read_slice(stack, page or 0)
    with open_image(path, stack, page) as image:
        if image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile):
            # Pillow would keep only the top 8 bits of 16-bit colour.
            return np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        full_size = image.size
        if min_size:
            image.draft(None, (min_size, min_size))
        image.load()
        image.getexif()  # caches the tags while the file is open
        image.info["stored_size"] = image.size if stack else full_size
        return image


def get_stored_size(decoded: DecodedImage) -> Size:
    """Returns the file's full width and height, before any EXIF rotation."""
    if isinstance(decoded, np.ndarray):
        return decoded.shape[1], decoded.shape[0]
    return decoded.info.get("stored_size", decoded.size)


def get_orientation(decoded: DecodedImage) -> int:
    """Returns the EXIF orientation, from 1 (as stored) to 8. Values 5 to 8 swap the axes."""
    tag = 1 if isinstance(decoded, np.ndarray) else decoded.getexif().get(ExifTags.Base.Orientation)
    return tag if isinstance(tag, int) and 1 <= tag <= 8 else 1


def get_displayed_size(decoded: DecodedImage) -> Size:
    """Returns the width and height after EXIF rotation."""
    width, height = get_stored_size(decoded)
    return (height, width) if get_orientation(decoded) > 4 else (width, height)


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UserError(f"{path} {TOO_LARGE_MESSAGE}") from None
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except UserError:
        raise
    except Exception as error:  # decoders raise many exception types for a corrupt file
        is_unsupported = path.name.lower().endswith(UNSUPPORTED_SUFFIXES)
        cause = "convert it to PNG or TIFF" if is_unsupported else error
        raise UserError(f"{path} cannot be read as an image ({cause}).") from None
