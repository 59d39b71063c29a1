"""Per-image embeddings and uncertainty scores for image selection."""

import math

import numpy as np
import tensorflow as tf
from PIL import Image

from rlseg.inference.prediction import Prediction
from rlseg.model import Model

_EMBEDDING_PIXELS = 288 * 216  # enough resolution to embed an image's content
_SIZE_RANGE = (32, 1024)
_EMBEDDING_CHANNELS = 384  # DINOv2 concatenates its layers, and the last alone selects better


class Embedder:
    """Embeds an image as the spatial mean of the backbone's deepest features."""

    def __init__(self, model: Model) -> None:
        def embed(images: tf.Tensor) -> tf.Tensor:
            features = model.backbone.encode(images, False)[-1]
            return tf.reduce_mean(
                tf.cast(features[..., -_EMBEDDING_CHANNELS:], tf.float32), [0, 1, 2]
            )

        self._embed = tf.function(embed, [tf.TensorSpec([1, None, None, 3])], autograph=False)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self._embed(np.asarray(_resize_for_embedding(image), np.float32)[None]).numpy()


def _resize_for_embedding(image: np.ndarray) -> Image.Image:
    """Resizes `image` to about `_EMBEDDING_PIXELS` pixels, so that embeddings are comparable."""
    height, width, _ = image.shape
    scale = math.sqrt(_EMBEDDING_PIXELS / (height * width))
    width, height = np.clip([round(width * scale), round(height * scale)], *_SIZE_RANGE).tolist()
    return Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)


def compute_expected_gain(
    prediction: Prediction, class_count: int, valid_mask: np.ndarray | None = None
) -> np.ndarray:
    """Sums 1 - confidence and the policy's uncertain area by class, over `valid_mask`."""
    stride = max(math.isqrt(prediction.labels.size // _EMBEDDING_PIXELS), 1)
    labels, confidence = (x[::stride, ::stride] for x in (prediction.labels, prediction.confidence))
    uncertainty = 1 - confidence + prediction.uncertain[:, ::stride, ::stride].any(0)
    if valid_mask is not None:
        uncertainty *= valid_mask[::stride, ::stride]
    return np.bincount(labels.ravel(), uncertainty.ravel(), class_count) / labels.size
