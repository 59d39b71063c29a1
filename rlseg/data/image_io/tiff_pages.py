"""Opens one page of a TIFF file in constant time, whatever its index."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import tifffile

from rlseg.utils.errors import UserError


class PageAddress(NamedTuple):
    """The file that holds a page, and the byte offset of the page's tags (its IFD)."""

    path: Path
    offset: int


class _PageFile(io.FileIO):
    """Reads a TIFF file as if its header pointed at the given page.

    Pages form a linked list, which tifffile and Pillow would otherwise follow from the first page
    on every access.
    """

    def __init__(self, address: PageAddress) -> None:
        super().__init__(address.path)
        header = self.read(8)
        byte_order = "<" if header.startswith(b"II") else ">"
        is_bigtiff = b"+" in header[2:4]
        signature = header if is_bigtiff else header[:4]
        offset_format = "Q" if is_bigtiff else "I"
        self._header = signature + struct.pack(byte_order + offset_format, address.offset)
        self.seek(0)

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        byte_count = super().readinto(buffer) or 0
        if patch := self._header[start : start + byte_count]:
            memoryview(buffer).cast("B")[: len(patch)] = patch
        return byte_count


def open_page_file(address: PageAddress) -> io.BufferedReader:
    """Returns a TIFF file object whose first page is the one at `address`."""
    return io.BufferedReader(_PageFile(address))


@contextmanager
def open_page(address: PageAddress) -> Iterator[Any]:
    """Yields the tifffile page at `address`."""
    with (
        _convert_errors(address.path),
        open_page_file(address) as file,
        tifffile.TiffFile(file, is_scanimage=False) as tiff,  # or it would list every page
    ):
        yield tiff.pages.first


@contextmanager
def open_tiff(path: Path) -> Iterator[Any]:
    """Yields the entire file, opened by tifffile."""
    with _convert_errors(path), tifffile.TiffFile(path) as tiff:
        yield tiff


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # tifffile and its codecs raise many types for a corrupt file
        raise UserError(f"{path} cannot be read as a TIFF file ({error}).") from None
