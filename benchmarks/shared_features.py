"""A DINOv2 that caches its features on disk, so that runs compared at equal steps share them."""

import hashlib
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from rlseg.backbones.dinov2.network import DINOv2
from rlseg.utils.files import atomic_write


@gin.configurable(allowlist=["folder"])
class SharedDINOv2:
    """Wraps `DINOv2` with a feature cache on disk.

    Args:
        folder: The cache directory. It must be emptied when the weights change.
    """

    def __init__(self, *arguments: Any, folder: str = gin.REQUIRED) -> None:
        self.backbone = DINOv2(*arguments)
        self.cache_directory = Path(folder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backbone, name)

    def encode(self, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        key, is_cached = tf.numpy_function(self._lookup_key, [images], (tf.string, tf.bool))

        def compute_features() -> tf.Tensor:
            features = tf.cast(self.backbone.encode(images, training)[0], tf.float16)
            return tf.numpy_function(self._save_features, [key, features], tf.float16)

        features = tf.cond(
            tf.reshape(is_cached, []),
            lambda: tf.numpy_function(self._load_features, [key], tf.float16),
            compute_features,
        )
        grid_shape = [size and self.backbone.geometry.cells(size) for size in images.shape[1:3]]
        shape = [images.shape[0], *grid_shape, self.backbone.neck.conv.kernel.shape[2]]
        return [tf.cast(tf.ensure_shape(features, shape), self.backbone.dtype)]

    def _lookup_key(self, images: np.ndarray) -> tuple[str, bool]:
        settings = repr(
            (images.shape, self.backbone.geometry, self.backbone.output_indices, self.backbone.spec)
        )
        settings += repr(self.backbone.window)
        key = hashlib.sha256(settings.encode() + images.tobytes()).hexdigest()
        return key, (self.cache_directory / key).exists()

    def _load_features(self, key: bytes) -> np.ndarray:
        return np.load(self.cache_directory / key.decode())

    def _save_features(self, key: bytes, features: np.ndarray) -> np.ndarray:
        with (
            atomic_write(self.cache_directory / key.decode()) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.save(file, features)
        return features
