"""Maps the pages of a TIFF file to slices and bands, and reads the slices."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from rlseg.data.image_io.limits import MAX_SLICES, check_size
from rlseg.data.image_io.tiff_pages import PageAddress, open_page, open_tiff
from rlseg.utils.errors import check_argument

_NUMERIC_PHOTOMETRICS = (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
_GREY_PHOTOMETRICS = (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
_ALPHA_SAMPLES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


class Stack(NamedTuple):
    """The layout of a TIFF file.

    Attributes:
        slices: for each slice, the pages that hold its bands.
        is_numeric: whether tifffile reads the pages. Pillow converts palette, CMYK and the like.
        pages_are_rows: whether an array of [height, width, bands] was saved with a page per row.
        bands_may_be_slices: whether the writer may have stored a short stack's slices as bands,
            which is its default.
        is_grey: whether the pages hold grey levels of any bit depth, with 0 as black or as white.
        has_alpha_tag: whether the last band is tagged as alpha.
        nodata: the text of the GDAL_NODATA tag.
        validity_pages: GDAL's internal mask for each slice, if the file has them.
    """

    slices: list[list[PageAddress]]
    is_numeric: bool
    pages_are_rows: bool
    bands_may_be_slices: bool
    is_grey: bool
    has_alpha_tag: bool
    nodata: str | None
    validity_pages: Sequence[PageAddress] = ()


StackBuilder = Callable[[Path, Any], Stack]  # takes a path and its open tifffile.TiffFile


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def build_stack(path: Path, tiff: Any) -> Stack:
    """Finds the slices that have a page in this file, without overviews and validity pages."""
    all_series = list_series(tiff)
    mask_series = [series for series in all_series if series.keyframe.is_mask]
    image_series = [series for series in all_series if not series.keyframe.is_mask] or all_series
    full_series = [series for series in image_series if not series.keyframe.is_reduced]

    def locate_page(page: Any) -> PageAddress:
        # A multi-file OME-TIFF lists the pages of its sibling files too.
        page_path = path if page.parent is tiff else Path(page.parent.filehandle.path)
        return PageAddress(page_path, page.offset)

    local_series = [
        series for series in full_series or image_series if _has_page_in(tiff, series.pages)
    ]
    stack = group_slices(path, tiff, local_series, locate_page, skip_external_slices=True)
    image_page = local_series[0].keyframe
    validity_pages = [
        locate_page(page)
        for series in mask_series
        if series.keyframe.shape == (image_page.imagelength, image_page.imagewidth)
        for page in series.pages
    ]
    is_masked = len(validity_pages) == len(stack.slices) and not image_page.is_mask
    return stack._replace(validity_pages=validity_pages) if is_masked else stack


def read_stack(path: Path, builder: StackBuilder = build_stack) -> Stack:
    """Returns the layout of a TIFF file, cached until its size or modification time changes."""
    status = path.stat()
    return _read_stack_cached(path, builder, status.st_size, status.st_mtime_ns)


def list_series(tiff: Any) -> list[Any]:
    """Returns `tiff.series`, which takes quadratic time if each page was saved as its own array."""
    pages = tiff.pages
    is_shaped_stack = tiff.is_shaped and len(pages) > 1 and "truncated" not in pages[0].description
    if is_shaped_stack and all(page.is_shaped for page in pages):
        return [tifffile.TiffPageSeries([page]) for page in pages]
    return list(tiff.series)


def group_slices(
    path: Path,
    tiff: Any,
    all_series: Sequence[Any],
    locate_page: Callable[[Any], PageAddress],
    skip_external_slices: bool = False,
) -> Stack:
    """Groups into slices the pages of every series that has the first one's shape.

    Args:
        path: the TIFF file.
        tiff: the same file, opened by tifffile.
        all_series: the tifffile series to take pages from.
        locate_page: maps a tifffile page to its address.
        skip_external_slices: whether to skip slices that lie entirely in other files.
    """
    first_series = all_series[0]
    page = first_series.keyframe
    check_argument(
        not first_series.is_truncated, f"{path} lists only one of its pages. Save shorter stacks."
    )
    pages_are_rows = first_series.axes == "QYX" and first_series.shape[2] <= 16 < min(
        first_series.shape[:2]
    )
    # Other series are thumbnails and the like, unless each slice was saved by itself.
    slices = [
        pages
        for series in all_series
        if series.shape == first_series.shape
        for pages in _split_series(series, pages_are_rows)
        if not skip_external_slices or _has_page_in(tiff, pages)
    ]
    check_argument(
        all(page is not None for pages in slices for page in pages),
        f"{path} lists channels that are missing. Keep all files of an OME-TIFF in one directory.",
    )
    if pages_are_rows:
        check_size(path, first_series.shape[0] * first_series.shape[1], first_series.shape[2])
    else:
        check_size(path, page.size // page.samplesperpixel, page.samplesperpixel * len(slices[0]))
    return Stack(
        slices=[list(map(locate_page, pages)) for pages in slices],
        is_numeric=page.photometric in _NUMERIC_PHOTOMETRICS and page.bitspersample > 4,
        pages_are_rows=pages_are_rows,
        bands_may_be_slices=first_series.axes == "CYX"
        or (first_series.axes == "SYX" and tiff.is_shaped),
        is_grey=page.photometric in _GREY_PHOTOMETRICS,
        has_alpha_tag=any(sample in _ALPHA_SAMPLES for sample in page.extrasamples[-1:]),
        nodata=page.tags.valueof("GDAL_NODATA"),
    )


def read_slice(stack: Stack, index: int) -> np.ndarray:
    """Reads [height, width, bands] in the file's dtype, rotated by its Orientation tag."""
    planes = list(map(_read_plane, stack.slices[index]))
    arrays, orientations = zip(*planes, strict=True)
    if stack.pages_are_rows:
        return np.stack(arrays)[..., 0]
    return _apply_orientation(
        arrays[0] if len(arrays) == 1 else np.concatenate(arrays, -1), orientations[0]
    )


def read_validity_page(stack: Stack, index: int) -> np.ndarray:
    """Reads a slice's validity page as bool [height, width], rotated like the slice."""
    with open_page(stack.slices[index][0]) as page:
        orientation = page.tags.valueof("Orientation", 1)
    return _apply_orientation(_read_plane(stack.validity_pages[index])[0][..., 0] != 0, orientation)


def _read_plane(address: PageAddress) -> tuple[np.ndarray, int]:
    with open_page(address) as page:
        if not _is_complete(page, page.parent.filehandle.size):
            raise ValueError("a part of its pixels is missing")
        return _move_bands_last(page.asarray(), page.axes), page.tags.valueof("Orientation", 1)


@functools.lru_cache(maxsize=4096)
def _read_stack_cached(path: Path, builder: StackBuilder, *cache_key: int) -> Stack:
    with open_tiff(path) as tiff:
        message = f"{path} has over {MAX_SLICES:,} pages. Split it into shorter stacks."
        check_argument(len(tiff.pages) <= MAX_SLICES, message)
        return builder(path, tiff)


def _has_page_in(tiff: Any, pages: Sequence[Any]) -> bool:
    return any(page is not None and page.parent is tiff for page in pages)


def _split_series(series: Any, pages_are_rows: bool) -> list[list[Any]]:
    pages = list(series.pages)
    if pages_are_rows:
        return [pages]
    lengths = {i: length for i, length in enumerate(series.shape) if series.axes[i] not in "YXS"}
    indices = np.arange(len(pages)).reshape(list(lengths.values()) or [1])
    if "C" not in series.axes:
        return [[page] for page in pages]
    indices = np.moveaxis(indices, list(lengths).index(series.axes.index("C")), -1)
    return [[pages[i] for i in row] for row in indices.reshape(-1, indices.shape[-1])]


def _is_complete(page: Any, file_size: int) -> bool:
    """Returns whether all strips or tiles are in the file. tifffile reads missing ones as 0."""
    ends = list(map(operator.add, page.dataoffsets, page.databytecounts))
    return len(ends) >= math.prod(page.chunked) and max(ends) <= file_size


def _move_bands_last(array: np.ndarray, axes: str) -> np.ndarray:
    if array.ndim != 2 + ("S" in axes) or not array.size or array.dtype.kind not in "buif":
        raise ValueError(f"a page holds {array.dtype} {list(array.shape)}")
    return np.moveaxis(array, axes.index("S"), -1) if "S" in axes else array[..., None]


def _apply_orientation(bands: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        bands = bands.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        bands = bands[:, ::-1]
    return bands[::-1] if orientation in (3, 4, 7, 8) else bands
