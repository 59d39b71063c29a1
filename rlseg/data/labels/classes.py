"""The classes of a data set, and the mapping from mask values and region names to labels."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlseg.data.image_io.images import DecodedImage, get_stored_size
from rlseg.data.label_values import IGNORED
from rlseg.data.labels.alignment import Alignment
from rlseg.data.labels.masks import (
    NAN_CODE,
    ValueCount,
    find_transparent_pixels,
    get_codes,
    get_grey_levels,
    read_mask,
    unpack_colour,
)
from rlseg.data.labels.rasterization import (
    BACKGROUND,
    BOX,
    UNLABELLED,
    normalize_class_name,
    rasterize_drawing,
)
from rlseg.data.pairs import Drawing, Size
from rlseg.utils.errors import check_argument

_UNKNOWN = np.iinfo(np.int16).min
_MAX_UNKNOWN_PIXELS = 16
_MAX_UNKNOWN_FRACTION = 0.01
_BACKGROUND_SYNONYM = re.compile(r"_*(background|bg|null|none|class.0|0)_*")


def find_background_index(names: Sequence[str]) -> int | None:
    """Returns the index of the class named `background`, or else of a synonym such as `class 0`."""
    normalized_names = list(map(normalize_class_name, names))
    if BACKGROUND in normalized_names:
        return normalized_names.index(BACKGROUND)
    return next(
        (i for i, name in enumerate(normalized_names) if _BACKGROUND_SYNONYM.fullmatch(name)), None
    )


def is_negligible(pixel_count: int, size: Size) -> bool:
    """Returns whether `pixel_count` unknown pixels in a mask of `size` are few enough to ignore."""
    return pixel_count <= min(_MAX_UNKNOWN_PIXELS, _MAX_UNKNOWN_FRACTION * size[0] * size[1])


@dataclass(frozen=True)
class Classes:
    """Maps mask codes (indices or packed colours) and region names to class indices.

    The field names are stored in run.json.

    Attributes:
        names: the name of each class.
        colours: the display colour of each class, as 0xRRGGBB.
        codes: the code that masks store for each class.
        ignored: the codes of pixels that are not scored.
        by_colour: whether codes are packed colours rather than indices.
        threshold: for binary masks, the minimum grey level of the second class.
        clear: the code of transparent pixels. If None, alpha is not read.
        merged: inclusive code ranges as (first, last, label), where the label may be IGNORED.
        aliases: additional region names, each mapped to a class index or IGNORED.
        has_declared_colours: whether `colours` come from the data, not `get_default_colour`.
    """

    names: list[str]
    colours: list[int]
    codes: list[int]
    ignored: list[int]
    by_colour: bool = False
    threshold: int | None = None
    clear: int | None = None
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    aliases: dict[str, int] = field(default_factory=dict)
    has_declared_colours: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if not 0 < len(self.names) == len(self.colours) == len(set(self.codes)) == len(self.codes):
            raise ValueError("each class needs one name, one colour and a unique code")
        if not all(0 <= colour < 2**24 for colour in self.colours):
            raise ValueError("each class colour must be from 0 to 0xFFFFFF")
        bounds = [bound for first, last, _ in self.merged for bound in (first, last)]
        if any(
            abs(code) > 2**62 for code in (*self.codes, *self.ignored, *bounds, self.clear or 0)
        ):
            raise ValueError("a code is too large: the limit is 2**62")
        targets = [*(target for *_, target in self.merged), *self.aliases.values()]
        if not all(IGNORED <= target < len(self) for target in targets):
            raise ValueError("values are merged into a class that does not exist")
        if self.threshold is not None and (len(self) != 2 or self.by_colour):
            raise ValueError("a threshold needs two classes and grey levels")

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def code_to_label(self) -> dict[int, int]:
        return dict.fromkeys(self.ignored, IGNORED) | {c: i for i, c in enumerate(self.codes)}

    @functools.cached_property
    def background_index(self) -> int | None:
        """The index of the background class, or None."""
        return find_background_index(self.names)

    @functools.cached_property
    def palette(self) -> np.ndarray:
        return np.array([unpack_colour(colour) for colour in self.colours], np.uint8)

    def read_labels(self, path: Path, page: int | None = None) -> np.ndarray:
        """Reads a mask file as int16 class indices."""
        mask = read_mask(path, page)
        return self.convert_mask(path, mask, Alignment(get_stored_size(mask)))

    def convert_mask(self, path: Path, mask: DecodedImage, alignment: Alignment) -> np.ndarray:
        """Maps the values read from `path` to int16 class indices, aligned with the image."""
        codes = get_codes(mask, self.by_colour) if self.threshold is None else get_grey_levels(mask)
        if codes.dtype == np.uint8:
            labels = self._byte_to_label.take(codes)
        else:
            starts = np.append(0, np.flatnonzero(np.diff(codes.ravel())) + 1)
            values, indices = np.unique(codes.ravel()[starts], return_inverse=True)
            value_labels = np.array(list(map(self._get_code_label, values.tolist())), np.int16)
            run_lengths = np.diff(starts, append=codes.size)
            labels = value_labels[indices].repeat(run_lengths).reshape(codes.shape)
        if self.clear is not None and (transparent := find_transparent_pixels(mask)) is not None:
            labels[transparent] = self.code_to_label.get(self.clear, _UNKNOWN)
        labels = alignment.align_labels(labels)
        if labels.min() == _UNKNOWN:
            is_unknown = labels == _UNKNOWN
            check_argument(
                is_negligible(int(is_unknown.sum()), alignment.size),
                f"{path} holds values other than {self.format_allowed_codes()}.",
            )
            labels[is_unknown] = IGNORED
        return labels

    def rasterize(
        self, path: Path, drawing: Drawing, size: Size, alignment: Alignment
    ) -> np.ndarray:
        """Rasterizes the drawing from `path` at `size`, as aligned int16 class indices."""
        labels = alignment.align_labels(
            rasterize_drawing(drawing, size, self._get_name_label, self._get_name_label(BACKGROUND))
        )
        check_argument(
            labels.min() != _UNKNOWN, f"{path} has classes that are not among this run's."
        )
        return labels

    def get_label(self, value_count: ValueCount) -> int | None:
        """Returns the class index or IGNORED for a counted value, or None if it is unknown."""
        if value_count.name is not None:
            label = self._get_name_label(value_count.name)
        elif value_count.is_transparent and self.clear is not None:
            label = self.code_to_label.get(self.clear, _UNKNOWN)
        else:
            code = (
                value_count.get_code(self.by_colour) if self.threshold is None else value_count.grey
            )
            label = _UNKNOWN if code is None else self._get_code_label(code)
        return None if label == _UNKNOWN else label

    def format_code(self, code: int) -> str:
        return str(unpack_colour(code)) if self.by_colour else str(code)

    def format_allowed_codes(self) -> str:
        if self.by_colour:
            return f"the {len(self)} listed colours"
        if self.ignored:
            return f"{_format_ranges(self.codes)} and the ignored {_format_ranges(self.ignored)}"
        return _format_ranges(self.codes)

    def __str__(self) -> str:
        names = ", ".join(self.names[:12])
        if len(self) > 12:
            names += ", ..."
        if self.by_colour:
            encoding = "colours"
            ignored = ", ".join(map(self.format_code, self.ignored))
        else:
            encoding = f"the values {_format_ranges(self.codes)}"
            ignored = _format_ranges(self.ignored)
        if self.threshold:
            encoding += f", thresholded at {self.threshold}"
        if self.clear is not None:
            encoding += ", where transparent is background"
        if self.merged:
            encoding += ", with others merged into them"
        return (
            f"{len(self)} classes ({names}), stored as {encoding}; ignored: {ignored or 'nothing'}"
        )

    def _get_code_label(self, code: int) -> int:
        if self.threshold is not None and code not in self.ignored:
            return int(code >= self.threshold)
        if code in self.code_to_label:
            return self.code_to_label[code]
        return next(
            (label for first, last, label in self.merged if first <= code <= last), _UNKNOWN
        )

    def _get_name_label(self, name: str) -> int:
        return self._name_to_label.get(normalize_class_name(name), _UNKNOWN)

    @functools.cached_property
    def _name_to_label(self) -> dict[str, int]:
        class_indices = {normalize_class_name(name): index for index, name in enumerate(self.names)}
        background = {} if self.background_index is None else {BACKGROUND: self.background_index}
        return {UNLABELLED: IGNORED, BOX: IGNORED} | background | self.aliases | class_indices

    @functools.cached_property
    def _byte_to_label(self) -> np.ndarray:
        return np.array([self._get_code_label(code) for code in range(256)], np.int16)


def get_default_colour(index: int) -> int:
    """Returns Pascal VOC's colour: the index's bits interleaved over the channels, MSB first."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(24))


def _format_ranges(values: list[int]) -> str:
    """Formats integers as ranges, such as '0-3, 7'."""
    present = set(values)
    starts = sorted(value for value in present if value - 1 not in present)
    ends = sorted(value for value in present if value + 1 not in present)
    ranges = (
        f"{start}" if start == end else f"{start}-{end}"
        for start, end in zip(starts, ends, strict=True)
    )
    return ", ".join(ranges).replace(str(NAN_CODE), "NaN")
