"""The decoding rules of runs of formats 1 and 2.

Pillow decodes JPEG 2000, PNM and low-bit masks. Nodata and georeferences are not read. Validity
pages and overviews can be slices, and every page is taken from the opened file.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from rlseg.data.decoding import Decoder
from rlseg.data.image_io import images, tiffs
from rlseg.data.image_io.images import DecodedImage
from rlseg.data.image_io.tiff_pages import PageAddress
from rlseg.data.labels.masks import convert_to_mask
from rlseg.data.pairs import Drawing, Size
from rlseg.data.sample_reader import SampleReader
from rlseg.utils.errors import check_argument


def find_stack(path: Path) -> tiffs.Stack | None:
    return images.find_stack(path, _build_stack)


class Format2Decoder(Decoder):
    cache_key = "2"

    def count_slices(self, path: Path) -> int:
        stack = find_stack(path)
        return len(stack.slices) if stack else 1

    def decode_image(
        self, path: Path, page: int | None, min_size: int | None = None
    ) -> DecodedImage:
        decoded = images.decode_slice(path, find_stack(path), page, min_size)
        is_boolean = isinstance(decoded, np.ndarray) and decoded.dtype == bool
        check_argument(
            not is_boolean, f"{path} has a validity page, which only newer runs can read."
        )
        return decoded

    def read_mask(self, path: Path, page: int | None = None) -> DecodedImage:
        return convert_to_mask(path, find_stack(path), self.decode_image(path, page))

    def find_valid_mask(self, path: Path | None, page: int | None, decoded: DecodedImage) -> None:
        return None

    def read_nodata_value(self, path: Path) -> None:
        return None

    def check_same_grid(self, image: Path, mask: Path, image_size: Size, mask_size: Size) -> None:
        return None

    def bind_drawing(self, drawing: Drawing) -> Drawing:
        regions: list[Any] = list(drawing.regions)
        for index, region in enumerate(regions):
            if hasattr(region, "read_mask"):
                regions[index] = dataclasses.replace(region, read_mask=self.read_mask)
        return dataclasses.replace(drawing, regions=regions)


class Format2SampleReader(SampleReader):
    decoder = Format2Decoder()


def _build_stack(path: Path, tiff: Any) -> tiffs.Stack:
    return tiffs.group_slices(
        path,
        tiff,
        tiffs.list_series(tiff),
        lambda page: PageAddress(path, tiff.pages[page.index].offset),
    )
