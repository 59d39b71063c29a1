"""The result of `Segmenter.predict`: an image and its prediction."""

import functools
import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from rlseg.data.labels.classes import Classes
from rlseg.visualization import drawing

if TYPE_CHECKING:
    from rlseg.inference.prediction import Prediction

_NOTEBOOK_IMAGE_SIZE = 1024
_MAX_CLASSES_IN_REPR = 3


class Segmentation:
    """One image's prediction. Each array is computed on first access, at the image's resolution.

    Attributes:
        image: The RGB input, uint8 [height, width, 3].
        nodata_index: The label of nodata pixels: 255, or 65535 if there are more than 255 classes.
    """

    def __init__(
        self,
        image: np.ndarray,
        prediction: "Prediction",
        classes: Classes,
        valid_mask: np.ndarray | None = None,
    ) -> None:
        self.image = image
        self.nodata_index = drawing.get_nodata_index(classes)
        self._prediction = prediction
        self._classes = classes
        self._valid_mask = valid_mask

    @functools.cached_property
    def valid_mask(self) -> np.ndarray:
        """Whether each pixel has data, bool [height, width].

        At nodata pixels, `labels` is `nodata_index`, `probabilities` and `confidence` are NaN, and
        `uncertain` is False.
        """
        return np.ones(self.image.shape[:2], bool) if self._valid_mask is None else self._valid_mask

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Each pixel's index into `Segmenter.class_names`, [height, width]."""
        return drawing.fill_nodata(self._prediction.labels, self._valid_mask, self.nodata_index)

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """The class probabilities, float32 [height, width, class_count]."""
        return drawing.fill_nodata(self._prediction.probabilities, self._valid_mask, np.nan)

    @functools.cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each pixel's predicted class, [height, width]."""
        return drawing.fill_nodata(self._prediction.confidence, self._valid_mask, np.nan)

    @functools.cached_property
    def uncertain(self) -> np.ndarray:
        """Whether the policy marked a pixel's cell uncertain, bool [rollout_steps, height, width]."""
        return self._prediction.uncertain & self.valid_mask

    @property
    def look_share(self) -> float:
        """The fraction of valid pixels that were refined in any rollout step."""
        return float(self.uncertain.any(0).sum() / max(self.valid_mask.sum(), 1))

    @functools.cached_property
    def labels_by_step(self) -> np.ndarray:
        """The labels of each retained rollout step, [steps, height, width]. The last is `labels`."""
        steps_last = np.moveaxis(self._prediction.labels_by_step, 0, -1)
        filled = drawing.fill_nodata(steps_last, self._valid_mask, self.nodata_index)
        return np.moveaxis(filled, -1, 0)

    def overlay(self) -> Image.Image:
        """Returns the image blended with the predicted classes' colours, as a Pillow image."""
        labels = self._prediction.labels
        return drawing.draw_overlay(self.image, labels, self._classes.palette, self._valid_mask)

    def __repr__(self) -> str:
        height, width = self.labels.shape
        class_indices, pixel_counts = np.unique(self.labels[self.valid_mask], return_counts=True)
        entries = [
            f"{self._classes.names[class_indices[index]]} {pixel_counts[index] / pixel_counts.sum():.0%}"
            for index in np.argsort(-pixel_counts)[:_MAX_CLASSES_IN_REPR]
        ]
        if len(class_indices) > _MAX_CLASSES_IN_REPR:
            entries.append("...")
        return f"<Segmentation {width}x{height}: {', '.join(entries) or 'nodata'}>"

    def _repr_png_(self) -> bytes:
        """Returns the overlay as PNG data, which notebooks display."""
        preview = self.overlay()
        buffer = io.BytesIO()
        preview.thumbnail((_NOTEBOOK_IMAGE_SIZE, _NOTEBOOK_IMAGE_SIZE))
        preview.save(buffer, "PNG")
        return buffer.getvalue()
