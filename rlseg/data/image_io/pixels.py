"""Converts decoded images to 8-bit RGB, by selecting bands and scaling their value range."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rlseg.data.image_io.images import DecodedImage
from rlseg.utils.errors import check_argument

Range = tuple[float, float]
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_SUBSAMPLE_SIZE = 256


@dataclass(frozen=True)
class PixelFormat:
    """The conversion from an image's bands to the network's RGB input. It is stored in run.json.

    Attributes:
        bands: one or three band numbers, starting at 1. If empty, the first three are used.
        value_range: the values of black and white, in images that have more than 8 bits.
        transparency: whether a second or fourth band may be alpha. If not, it is data.
    """

    bands: tuple[int, ...] = ()
    value_range: Range | None = None
    transparency: bool = True

    def __post_init__(self) -> None:
        if len(self.bands) not in (0, 1, 3) or min(self.bands, default=1) < 1:
            raise ValueError(f"the bands must be one or three numbers from 1, not {self.bands}")
        low, high = self.value_range or (0, 1)
        if not (low < high and math.isfinite(high - low)):
            raise ValueError(f"the value range must be finite and increasing, not {low} to {high}")

    def get_channel_indices(self, band_count: int) -> list[int]:
        """Returns the zero-based indices of red, green and blue among `band_count` bands."""
        if band_count == 1 or not self.bands:
            return [min(channel, band_count - 1) for channel in range(3)]
        return [band - 1 for band in (self.bands * 3)[:3]]

    def to_rgb(self, decoded: DecodedImage, name: object = "The image") -> Image.Image:
        """Returns 8-bit RGB. Raises a UserError that starts with `name` if a band is missing."""
        if isinstance(decoded, Image.Image) and not is_high_bit_depth(decoded) and not self.bands:
            return composite_over_white(decoded)
        bands = to_band_array(decoded)
        alpha = None
        band_count = bands.shape[2]
        if self.transparency and band_count not in self.bands and has_alpha_band(bands):
            alpha = _scale_to_uint8(bands[..., -1], (0, _get_max_alpha(bands)))
            band_count -= 1
        channels = self.get_channel_indices(band_count)
        check_argument(
            max(channels) < band_count,
            f"{name} has {band_count} bands, but DataSource.bands asks for band {max(channels) + 1}.",
        )
        colours = bands[..., :1] if len(set(channels)) == 1 == band_count else bands[..., channels]
        if colours.dtype != np.uint8:
            colours = _scale_to_uint8(colours, self.value_range or _estimate_range(colours))
        image = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours)
        if alpha is not None:
            image.putalpha(Image.fromarray(alpha))
        return composite_over_white(image)


def composite_over_white(image: Image.Image) -> Image.Image:
    """Returns 8-bit RGB, with any transparency blended over white."""
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_band_array(decoded: DecodedImage) -> np.ndarray:
    """Returns an image's values as [height, width, bands]."""
    if isinstance(decoded, np.ndarray):
        return decoded
    if not is_high_bit_depth(decoded) and decoded.mode not in ("L", "LA", "RGB", "RGBA"):
        decoded = composite_over_white(decoded)
    return np.atleast_3d(np.asarray(decoded))


def has_alpha_band(bands: np.ndarray) -> bool:
    """Returns whether the last band has the values of alpha. GDAL tags infrared as alpha too."""
    if bands.shape[2] not in (2, 4):
        return False
    last_band = _subsample(bands[..., -1])
    opaque_count = np.count_nonzero(last_band == _get_max_alpha(bands))
    transparent_count = np.count_nonzero(last_band == 0)
    return bool(opaque_count and opaque_count + transparent_count > last_band.size / 2)


def measure_robust_range(band: np.ndarray, valid_mask: np.ndarray | None = None) -> Range | None:
    """Returns the 0.1% and 99.9% quantiles without NaN and nodata, or None if nothing remains."""
    sample = _subsample(band) if valid_mask is None else _subsample(band)[_subsample(valid_mask)]
    values = np.sort(sample, None).astype(float)
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    inner_values = values[(values > values[0]) & (values < values[-1])]
    if inner_values.size > values.size / 20 and (span := inner_values[-1] - inner_values[0]):
        # A fill value, such as -9999, lies far from all of the others.
        values = values[(values >= inner_values[0] - span) & (values <= inner_values[-1] + span)]
    low, high = np.quantile(values, (0.001, 0.999)).tolist()
    return (low, high) if low < high else (float(values[0]), float(values[-1]))


def round_to_bit_depth(low: float, high: float, min_fraction: float = 0.5) -> Range:
    """Widens a range to that of its bit depth if it spans `min_fraction` of it, to keep contrast."""
    white = next((white for white in _WHITE_LEVELS if white >= high), math.inf)
    if low >= 0 and high - low >= min_fraction * white:
        # With this margin, rounding keeps just the top 8 bits.
        margin = max((white + 1) / 256 - 1, 0) / 2
        return margin, white - margin
    return low, high if high > low else low + max(abs(low), 1)


def _estimate_range(colours: np.ndarray) -> Range:
    """Returns a per-image range, for high-bit-depth input to a run trained only on 8 bits."""
    low, high = measure_robust_range(colours) or (0, 1)
    return round_to_bit_depth(low, high, min_fraction=0)


def _scale_to_uint8(values: np.ndarray, value_range: Range) -> np.ndarray:
    low, high = value_range
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
    return np.fmin(np.fmax(scaled, 0), 255).round().astype(np.uint8)  # fmax turns NaN into 0


def _get_max_alpha(bands: np.ndarray) -> int:
    return np.iinfo(bands.dtype).max if bands.dtype.kind in "ui" else 1


def _subsample(array: np.ndarray) -> np.ndarray:
    row_stride, column_stride = (max(length // _SUBSAMPLE_SIZE, 1) for length in array.shape[:2])
    return array[::row_stride, ::column_stride]
