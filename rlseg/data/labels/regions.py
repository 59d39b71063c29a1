"""The region types of annotation tools.

Tools differ by up to a pixel in what an outline covers, so each type follows its tool's fill rule.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask
from PIL import Image, ImageDraw

from rlseg.data.labels.masks import (
    find_transparent_pixels,
    get_codes,
    get_grey_levels,
    has_palette,
    read_mask,
)
from rlseg.data.pairs import Patch, Size
from rlseg.utils.errors import check_argument

MaskReader = Callable[[Path], Any]
Coordinates = Sequence[float] | np.ndarray
_COMPRESSED_RUNS = re.compile(r"[0-o]*[0-O]")
_MAX_VERTICES_PER_FILL = 512
_STRIP_HEIGHT = 4
_STRIP_MARGIN = 2  # Pillow's rule for corners reads the neighbouring rows


@dataclass(frozen=True)
class Polygons:
    """Polygons that cover the pixels whose centres they contain, as in COCO.

    Attributes:
        name: the class name.
        outlines: the vertices of each polygon, as x, y, x, y, ...
    """

    name: str
    outlines: Sequence[Coordinates]

    def cover(self, size: Size) -> Patch:
        outlines = [_parse_points(outline, size) for outline in self.outlines if len(outline) >= 6]
        if not outlines:
            return Patch(0, 0, np.zeros((0, 0), bool))
        origin, (width, height) = _get_bounding_box(np.concatenate(outlines), size)
        shifted = [(outline - origin).ravel().tolist() for outline in outlines]
        runs = pycocotools.mask.merge(pycocotools.mask.frPyObjects(shifted, height, width))
        return Patch(origin[1], origin[0], _decode_rle(runs))


@dataclass(frozen=True)
class PillowShape:
    """A shape and its border, as Pillow draws them.

    Attributes:
        name: the class name.
        shape_type: "polygon", "rectangle", "ellipse" or "line".
        coordinates: x, y, x, y, ...
        line_width: the width of a line, in pixels.
        relative: whether the coordinates are fractions of the image's width and height.
        trace_edges: whether to also draw each edge as a line, which matches OpenCV's polygons.
    """

    name: str
    shape_type: str
    coordinates: Coordinates
    line_width: int = 1
    relative: bool = False
    trace_edges: bool = False

    def cover(self, size: Size) -> Patch:
        points = np.reshape(self.coordinates, (-1, 2)) * (size if self.relative else 1)
        points = _parse_points(points, size).astype(int)
        origin, canvas_size = _get_bounding_box(points, size, self.line_width)
        points = points - origin
        vertices = list(map(tuple, points.tolist()))
        if self.shape_type == "polygon" and len(points) > _MAX_VERTICES_PER_FILL:
            canvas = _fill_polygon_in_strips(points, canvas_size)
        else:
            canvas = Image.new("1", canvas_size)
            style = {"width": self.line_width} if self.shape_type == "line" else {"outline": 1}
            getattr(ImageDraw.Draw(canvas), self.shape_type)(vertices, 1, **style)
        draw = ImageDraw.Draw(canvas)
        for edge in itertools.pairwise([*vertices, vertices[0]] if self.trace_edges else []):
            draw.line([max(edge), min(edge)], 1)
        return Patch(origin[1], origin[0], np.asarray(canvas))


@dataclass(frozen=True)
class RunLengths:
    """A run-length encoded bitmap.

    Attributes:
        name: the class name.
        runs: alternating background and foreground lengths, or COCO's compressed string.
        shape: the bitmap's height and width.
        row_major: True for CVAT, whose bitmap is a crop of the image. COCO's is column-major and
            covers the entire image.
        top: the image row of the bitmap's first row.
        left: the image column of the bitmap's first column.
    """

    name: str
    runs: Sequence[int] | str
    shape: tuple[int, int]
    row_major: bool = False
    top: int = 0
    left: int = 0

    def cover(self, size: Size) -> Patch:
        height, width = self.shape
        fits = 0 < height <= size[1] + 1 and 0 < width <= size[0] + 1
        if not (fits if self.row_major else (width, height) == size):
            raise ValueError(f"a mask of {width}x{height} does not fit the image")
        if isinstance(self.runs, str):
            if not _COMPRESSED_RUNS.fullmatch(self.runs):
                raise ValueError("a mask's run lengths are damaged")
            bitmap = _decode_rle({"counts": self.runs, "size": [height, width]})
        elif sum(self.runs) != height * width or min(self.runs) < 0:
            raise ValueError("a mask's run lengths do not add up to its size")
        else:
            flat = np.repeat(np.arange(len(self.runs)) % 2 == 1, self.runs)
            bitmap = flat.reshape(self.shape, order="C" if self.row_major else "F")
        return _trim_rows(bitmap, self.top, self.left)


@dataclass(frozen=True)
class MaskLayer:
    """The foreground of a mask file that shows one class or one object."""

    name: str
    path: Path
    read_mask: MaskReader = read_mask  # a stored run substitutes its decoder's reader

    def cover(self, size: Size) -> Patch:
        bitmap = read_foreground(self.path, self.read_mask)[0]
        check_argument(
            bitmap.shape[::-1] == size, f"{self.path} differs in size from the other masks."
        )
        return _trim_rows(bitmap)


@dataclass(frozen=True)
class MaskValue:
    """The pixels of an index mask that equal `value`. The mask's classes are 0 to `class_count` - 1."""

    name: str
    path: Path
    value: int
    class_count: int

    def cover(self, size: Size) -> Patch:
        values = get_codes(read_mask(self.path), by_colour=False).astype(np.int32)
        values[values == -1] = 255
        if (unnamed_values := values[(values >= self.class_count) & (values != 255)]).size:
            raise ValueError(
                f"its list of class names has no line for the value {unnamed_values[0]}"
            )
        return _trim_rows(values == self.value)


def read_foreground(path: Path, read_mask: MaskReader = read_mask) -> tuple[np.ndarray, bool]:
    """Returns a mask's foreground as booleans [height, width], and whether the mask is binary."""
    mask = read_mask(path)
    if (transparent := find_transparent_pixels(mask)) is not None and transparent.any():
        return ~transparent, True
    greys = get_grey_levels(mask)
    if has_palette(mask) and not greys.any():
        greys = np.asarray(mask)
    maximum = int(greys.max())
    values = greys[greys > maximum * 0.1]  # lower values are JPEG artefacts
    level_count = np.count_nonzero(np.bincount(values.clip(max=2**16)))
    is_smoothed = level_count > 16 and 2 * np.count_nonzero(values > maximum * 0.8) > values.size
    return greys > maximum // 2, bool(level_count < 2 or is_smoothed)


def _fill_polygon_in_strips(points: np.ndarray, size: Size) -> Image.Image:
    """Fills the pixels that Pillow would, whose time for one call is quadratic in the vertices.

    Args:
        points: Integer vertices, [count, 2].
        size: Width and height of the result.
    """
    width, height = size
    canvas = Image.new("1", size)
    rows = points[:, 1]
    neighbour_rows = np.stack([np.roll(rows, 1), rows, np.roll(rows, -1)])
    min_rows = neighbour_rows.min(0)
    max_rows = neighbour_rows.max(0)
    for top in range(0, height, _STRIP_HEIGHT):
        start = max(top - _STRIP_MARGIN, 0)
        stop = min(top + _STRIP_HEIGHT + _STRIP_MARGIN, height)
        # Dropping a vertex whose edges both miss the strip changes no edge within the strip.
        vertices = points[(max_rows >= start - 1) & (min_rows <= stop)] - (0, start)
        if len(vertices) > 1:
            strip = Image.new("1", (width, stop - start))
            ImageDraw.Draw(strip).polygon(vertices.ravel().tolist(), 1)
            canvas.paste(strip.crop((0, top - start, width, top - start + _STRIP_HEIGHT)), (0, top))
    return canvas


def _trim_rows(bitmap: np.ndarray, top: int = 0, left: int = 0) -> Patch:
    """Drops the empty rows above and below, since an image may have hundreds of regions."""
    rows = np.flatnonzero(bitmap.any(1))
    first = int(rows[0]) if rows.size else 0
    last = int(rows[-1]) if rows.size else -1
    return Patch(top + first, left, bitmap[first : last + 1].copy())


def _parse_points(coordinates: Coordinates, size: Size) -> np.ndarray:
    points = np.asarray(coordinates, float).reshape(-1, 2)
    if not np.abs(points).max() <= 4 * max(size):
        raise ValueError("an outline lies far outside the image")
    return points


def _get_bounding_box(points: np.ndarray, size: Size, margin: int = 1) -> tuple[list[int], Size]:
    """Returns [left, top] and the size of the box around `points`, clipped to the image."""
    min_x, min_y = points.min(0).tolist()
    max_x, max_y = points.max(0).tolist()
    left = max(int(min_x) - margin, 0)
    top = max(int(min_y) - margin, 0)
    right = min(int(max_x) + margin + 1, size[0])
    bottom = min(int(max_y) + margin + 1, size[1])
    return [left, top], (max(right - left, 1), max(bottom - top, 1))


def _decode_rle(runs: dict) -> np.ndarray:
    return pycocotools.mask.decode(runs) > 0
