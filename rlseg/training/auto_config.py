"""Resolves the settings that are None from the training data and the devices.

The run stores the results, so it resumes with them on any hardware.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from rlseg.configuration import gin_text, loading
from rlseg.data.dataset import Dataset
from rlseg.data.resize_config import ResizeConfig
from rlseg.data.resolution_scale import is_downscaled, select_resolution_scale
from rlseg.model import Model
from rlseg.utils.files import SHIPPED_CONFIGS, read_text
from rlseg.utils.sampling import sample_evenly

logger = logging.getLogger(__name__)

SAMPLE_IMAGE_COUNT = 16
_THUMBNAIL_SIZE = 96, 96
_MIN_ORIENTATION_CONSISTENCY = 0.1
_MAX_EXACT_SIZE_COUNT = 16


def resolve_settings(
    dataset: Dataset,
    *,
    uses_gpus: bool,
    build_model: Callable[[], Model],
    user_bindings: Sequence[str],
    is_resuming: bool,
) -> dict[str, str]:
    """Chooses every automatic setting, without binding any.

    Args:
        dataset: The run's data.
        uses_gpus: Whether the run trains on GPUs.
        build_model: Returns a temporary model with the initial weights.
        user_bindings: The names of the settings that the user bound.
        is_resuming: Whether the run has stored its earlier choices.

    Returns:
        Gin text for each value, by the name of the macro or parameter to bind.
    """
    has_many_sizes = len(set(dataset.list_image_shapes("train"))) > _MAX_EXACT_SIZE_COUNT
    resolvers: dict[str, Callable[[], Any]] = {
        "Fit.detail": lambda: _choose_resolution_scale(dataset),
        "TrainingStream.batch_size": lambda: 16 if uses_gpus else 4,
        # A GPU encodes a view about as fast as the host can produce one.
        "TrainingStream.reuse": lambda: 1 if uses_gpus else 4,
        "Protocol.round_sizes": lambda: uses_gpus and has_many_sizes,
        "Augmentation.upright": lambda: _has_canonical_orientation(dataset, build_model),
        # If crops are not mirrored, left and right may be different classes.
        "Protocol.mirror": lambda: loading.get_setting("Augmentation.mirror"),
    }
    values = {
        name: resolve() for name, resolve in resolvers.items() if loading.get_setting(name) is None
    }
    settings = {loading.get_binding_target(name): repr(value) for name, value in values.items()}
    resolution_scale = values.get(
        "Fit.detail", 1 if is_resuming else loading.get_setting("Fit.detail")
    )
    if resolution_scale > 1 and loading.get_macro("LOOK_SHARE") is not None:
        overlay = gin_text.parse_settings(read_text(SHIPPED_CONFIGS / "large_images.gin"))
        settings |= {name: text for name, text in overlay.items() if name not in user_bindings}
    return settings


def _choose_resolution_scale(dataset: Dataset) -> float:
    """Returns LOOK_DETAIL: the lowest resolution at which the masks keep every class."""
    resize_config = ResizeConfig()
    if not is_downscaled(resize_config, dataset.list_image_shapes("train")):
        return 1.0
    masks = map(
        dataset.reader.read_labels, sample_evenly(dataset.splits["train"], SAMPLE_IMAGE_COUNT)
    )
    scale, base_iou, scaled_iou = select_resolution_scale(
        resize_config, masks, len(dataset.classes)
    )
    message = (
        f"Downscaling to {resize_config.long_side}x{resize_config.short_side} keeps "
        f"{base_iou:.0%} of the finest class's IoU"
    )
    if scale > 1:
        message += f": refining at {scale:g} times that resolution, which keeps {scaled_iou:.0%}"
    logger.info(f"{message} (LOOK_DETAIL = {scale:g}).")
    return scale


def _has_canonical_orientation(dataset: Dataset, build_model: Callable[[], Model]) -> bool:
    """Returns UPRIGHT: whether the pretrained backbone detects a canonical orientation."""
    pairs = sample_evenly(dataset.splits["train"], SAMPLE_IMAGE_COUNT)
    if len(pairs) < SAMPLE_IMAGE_COUNT // 2:
        return True
    model = build_model()
    if not (model.has_frozen_encoder or model.backbone.layer_rates):
        return True
    rng = np.random.default_rng(0)
    crops = np.concatenate(
        [_sample_crops(dataset.reader.read_pair(pair)[0], rng) for pair in pairs]
    )
    if _measure_flip_consistency(model, crops) >= _MIN_ORIENTATION_CONSISTENCY:
        return True
    logger.info(
        "No canonical orientation detected: enabling rotation and flip augmentation (UPRIGHT = False)."
    )
    return False


def _sample_crops(image: Image.Image, rng: np.random.Generator) -> np.ndarray:
    """Returns two thumbnails, each of about as much of the image as a training crop."""
    size = max(min(image.size) * 2 // 3, 1)
    corners = rng.integers(0, np.array(image.size) - size + 1, (2, 2)).tolist()
    boxes = [(left, top, left + size, top + size) for left, top in corners]
    return np.array([image.resize(_THUMBNAIL_SIZE, box=box, reducing_gap=2) for box in boxes])


def _measure_flip_consistency(model: Model, images: np.ndarray) -> float:
    """Returns the mean cosine between the feature changes that a vertical flip causes in `images`.

    It is near 0 for images without a canonical orientation.
    """
    batch = tf.constant(np.concatenate([images, images[:, ::-1]]))
    encoded = tf.function(model.backbone.encode, autograph=False)(batch, False)[-1]
    features = tf.reduce_mean(tf.cast(encoded, tf.float32), [1, 2])
    changes = tf.math.l2_normalize(tf.subtract(*tf.split(features, 2)), 1).numpy()
    return float((changes @ changes.T)[np.triu_indices(len(images), 1)].mean())
