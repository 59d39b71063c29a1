"""Random scaling, cropping, mirroring, rotation and colour jitter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import gin
import numpy as np
from PIL import Image, ImageEnhance

from rlseg.data.label_values import PADDING
from rlseg.data.resize_config import ResizeConfig
from rlseg.utils.errors import check_argument, check_integer

# ImageNet's mean, which the backbones normalise to about zero.
_PADDING_COLOUR = (124, 116, 104)
_FOCUS_STRIDE = 6  # in pixels, of the grid from which a crop's focus pixel is sampled


@gin.configurable
@dataclass(frozen=True)
class Augmentation:
    """Samples a random training crop from an image and its labels.

    Attributes:
        crop_size: One size or (height, width), in pixels of the backbone's input.
        scales: The (min, max) random scale factor, relative to the size that `fit` sets.
        mirror: Whether to flip half of the crops horizontally.
        brightness: Brightness is multiplied by a random factor within this distance of 1.
        contrast: Contrast is multiplied by a random factor within this distance of 1.
        saturation: Saturation is multiplied by a random factor within this distance of 1.
        upright: Whether images have a canonical orientation. False adds random rotations by
            multiples of 90 degrees. None lets training infer it from the images.
        focus: The fraction of crops that are positioned on a uniformly sampled class.
        fit: The resizing that precedes the random scaling.
    """

    crop_size: int | tuple[int, int] = 473
    scales: tuple[float, float] = (0.5, 2.0)
    mirror: bool = True
    brightness: float = 0.1
    contrast: float = 0.1
    saturation: float = 0.0
    upright: bool | None = True
    focus: float = 0.0
    fit: ResizeConfig = field(default_factory=ResizeConfig)

    def __post_init__(self) -> None:
        check_argument(
            len(self.shape) == 2,
            f"CROP_SIZE must be an integer or (height, width), not {self.crop_size!r}.",
        )
        for size in self.shape:
            check_integer("CROP_SIZE", size, 8)
        check_argument(
            0 < self.scales[0] <= self.scales[1],
            f"Augmentation.scales must be (min, max) with 0 < min <= max, not {self.scales!r}.",
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The (height, width) of a crop, before it is downsampled for the backbone."""
        size = self.crop_size
        shape = size if isinstance(size, tuple | list) else (size, size)
        return tuple(length * self.fit.downsample_factor for length in shape)

    def create_padding_crop(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns an image and labels that consist only of padding."""
        row = np.tile(np.array(_PADDING_COLOUR, np.uint8), (self.shape[1], 1))
        image = np.tile(row, (self.shape[0], 1, 1))
        return image, np.full(self.shape, PADDING, np.int16)

    def __call__(
        self, image: Image.Image, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a uint8 [*shape, 3] crop and its int16 labels, padded at the bottom and right."""
        scale = self.fit.compute_scale(*labels.shape) * rng.uniform(*self.scales)
        rotate_90, rotate_180 = rng.random(2) < 0.5 if self.upright is False else (False, False)
        is_focused = self.focus and rng.random() < self.focus
        shape = self.shape[::-1] if rotate_90 else self.shape
        focus_y, focus_x = _sample_focus_pixel(labels, rng) if is_focused else (None, None)
        top, bottom, rows = _sample_window(labels.shape[0], shape[0], focus_y, scale, rng)
        left, right, columns = _sample_window(labels.shape[1], shape[1], focus_x, scale, rng)
        # Resizing only the cropped region saves time.
        size = len(columns), len(rows)
        image = image.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))
        if self.mirror and rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            columns = columns[::-1]
        if rotate_180:
            image = image.transpose(Image.Transpose.ROTATE_180)
            rows = rows[::-1]
            columns = columns[::-1]
        labels = labels.take(rows, 0).take(columns, 1)
        if rotate_90:
            image = image.transpose(Image.Transpose.ROTATE_90)
            labels = np.rot90(labels)
        crop, crop_labels = self.create_padding_crop()
        crop[: image.height, : image.width] = self._jitter_colours(image, rng)
        crop_labels[: image.height, : image.width] = labels
        return crop, crop_labels

    def downscale_source(
        self, image: Image.Image, labels: np.ndarray
    ) -> tuple[Image.Image, np.ndarray]:
        """Downscales to the highest resolution that a crop needs, unless the saving is small."""
        scale = self.fit.compute_scale(*labels.shape) * max(self.scales[1], 1)
        if scale > 0.8:
            return image, labels
        size = [math.ceil(length * scale) for length in image.size]
        columns, rows = (
            ((np.arange(new_length) + 0.5) * old_length / new_length).astype(np.intp)
            for old_length, new_length in zip(image.size, size, strict=True)
        )
        resized = image.resize((size[0], size[1]), Image.Resampling.BICUBIC, reducing_gap=2)
        return resized, labels.take(rows, 0).take(columns, 1)

    def _jitter_colours(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        amplitudes = np.array([self.brightness, self.contrast, self.saturation])
        brightness, contrast, saturation = rng.uniform(1 - amplitudes, 1 + amplitudes)
        if self.saturation:
            image = ImageEnhance.Color(image).enhance(saturation)
        lookup_table = ((np.arange(256) - 128) * contrast + 128) * brightness
        return image.point(lookup_table.round().clip(0, 255).astype(int).tolist() * 3)


def _sample_focus_pixel(labels: np.ndarray, rng: np.random.Generator) -> Sequence[int | None]:
    """Returns the (y, x) of a random pixel of a random class, or Nones if none is labelled."""
    subsampled = labels[::_FOCUS_STRIDE, ::_FOCUS_STRIDE]
    class_ids = np.flatnonzero(np.bincount(subsampled[subsampled >= 0]))
    if not class_ids.size:
        return None, None
    coordinates = np.argwhere(subsampled == rng.choice(class_ids))
    return (_FOCUS_STRIDE * rng.choice(coordinates)).tolist()


def _sample_window(
    source_size: int, crop_size: int, focus: int | None, scale: float, rng: np.random.Generator
) -> tuple[float, float, np.ndarray]:
    """Positions the crop along one axis, around the source pixel `focus` if that is not None.

    Returns:
        The start and end in source coordinates, and the nearest source index of each crop pixel.
    """
    scaled_size = max(round(source_size * scale), 1)
    length = min(crop_size, scaled_size)
    step = source_size / scaled_size
    start = int(rng.integers(scaled_size - length + 1))
    if focus is not None:
        start = int(np.clip(focus / step - length * rng.uniform(0.1, 0.9), 0, scaled_size - length))
    nearest_indices = ((start + np.arange(length) + 0.5) * step).astype(np.intp)
    return start * step, min((start + length) * step, source_size), nearest_indices
