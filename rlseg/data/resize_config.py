"""The input resolution of the network, shared by training and inference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gin

from rlseg.utils.errors import check_integer, check_number

MAX_DOWNSAMPLE_FACTOR = 4


@gin.configurable("Fit")
@dataclass(frozen=True)
class ResizeConfig:
    """Resizes an image to fit a bounding box in portrait or landscape orientation.

    Attributes:
        long_side: The maximum length of the longer edge, in pixels.
        short_side: The maximum length of the shorter edge, in pixels.
        enlarge_to: The length to which a shorter edge is upscaled, as far as the box allows.
        detail: The resolution scale: a factor on the fitted size that keeps finer pixels for the
            refiner. None lets training select it from the masks.
    """

    long_side: int = 2048
    short_side: int = 1024
    enlarge_to: int = 1
    detail: float | None = 1.0

    def __post_init__(self) -> None:
        check_integer("Fit.long_side", self.long_side, 1)
        check_integer("Fit.short_side", self.short_side, 1)
        check_integer("Fit.enlarge_to", self.enlarge_to, 1)
        check_number("LOOK_DETAIL", 1 if self.detail is None else self.detail, 1)

    @property
    def downsample_factor(self) -> int:
        """The ratio of the resized image to the backbone's input, which is about the box's size."""
        return min(math.ceil(self.detail or 1), MAX_DOWNSAMPLE_FACTOR)

    def compute_scale(self, height: Any, width: Any, minimum: Callable[..., Any] = min) -> Any:
        """Returns the resize factor for an image. For tensors, pass `minimum=tf.minimum`."""
        short_edge = minimum(height, width)
        scale = minimum(
            self.long_side / (height + width - short_edge), self.short_side / short_edge
        )
        scale = minimum(scale, self.enlarge_to / minimum(short_edge, self.enlarge_to))
        return scale * (self.detail or 1)
