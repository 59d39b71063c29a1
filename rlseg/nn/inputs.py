"""Input normalization for pretrained networks."""

import tensorflow as tf

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


def standardise(
    images: tf.Tensor,
    mean: tuple[float, ...] = IMAGENET_MEAN,
    std: tuple[float, ...] = IMAGENET_STD,
) -> tf.Tensor:
    """Returns `(images - mean) / std` in float32, for RGB values from 0 to 255."""
    return (tf.cast(images, tf.float32) - mean) / std
