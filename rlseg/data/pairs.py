"""The types of an example: an image, and either a mask file or a drawing of named regions."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

Size = tuple[int, int]  # width, height, as in Pillow


class Patch(NamedTuple):
    """A rasterized region.

    Attributes:
        top: The image row of the patch's first row.
        left: The image column of the patch's first column.
        inside: bool [height, width], True at the region's pixels.
    """

    top: int
    left: int
    inside: np.ndarray


class Region(Protocol):
    """An area of an image that belongs to the class `name`."""

    @property
    def name(self) -> str: ...

    def cover(self, size: Size) -> Patch:
        """Rasterizes the region for an image of `size`. The patch may exceed the image bounds."""


@dataclass(frozen=True)
class Drawing:
    """The annotated regions of one image. Pixels outside every region are background.

    Attributes:
        regions: The regions, in file order.
        size: The size of the annotated image, if the format stores it.
        in_order: If True, later regions occlude earlier ones. Otherwise smaller occlude larger.
        masks: The mask files that the regions read, if any.
    """

    regions: Sequence[Region]
    size: Size | None = None
    in_order: bool = False
    masks: Sequence[Path] = ()


@dataclass(frozen=True)
class Pair:
    """One example.

    Attributes:
        image: The image file.
        mask: The mask or annotation file.
        page: The slice index, if the image is a stack.
        drawing: The annotated regions, if the labels are not a single mask file.
    """

    image: Path
    mask: Path
    page: int | None = None
    drawing: Drawing | None = field(default=None, compare=False, repr=False)

    @property
    def name(self) -> str:
        """The display name of the example."""
        name = escape_non_utf8(self.image.name)
        return name if self.page is None else f"{name}, slice {self.page + 1}"

    @property
    def label_files(self) -> Sequence[Path]:
        return (self.drawing and self.drawing.masks) or [self.mask]


def escape_non_utf8(text: str) -> str:
    """Escapes the non-UTF-8 bytes of file names in `text`, so that it can be encoded."""
    return os.fsencode(text).decode("utf-8", "backslashreplace")
