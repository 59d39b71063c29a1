"""Uncertainty scores: from probabilities [..., classes] to scores [...] between 0 and 1."""

import math

import gin
import tensorflow as tf


@gin.configurable(denylist=["probabilities"])
def low_confidence(probabilities: tf.Tensor) -> tf.Tensor:
    """Returns 1 minus the highest probability."""
    return 1 - tf.reduce_max(probabilities, -1)


@gin.configurable(denylist=["probabilities"])
def low_margin(probabilities: tf.Tensor) -> tf.Tensor:
    """Returns 1 minus the difference between the two highest probabilities."""
    max_probability = tf.reduce_max(probabilities, -1, keepdims=True)
    is_lower = tf.cast(probabilities < max_probability, tf.float32)
    is_tied = tf.reduce_sum(is_lower, -1) < probabilities.shape[-1] - 1
    return tf.where(
        is_tied, 1.0, 1 - max_probability[..., 0] + tf.reduce_max(probabilities * is_lower, -1)
    )


@gin.configurable(denylist=["probabilities"])
def high_entropy(probabilities: tf.Tensor) -> tf.Tensor:
    """Returns the entropy, divided by its maximum."""
    entropy = -tf.reduce_sum(probabilities * tf.math.log(probabilities + 1e-12), -1)
    return entropy / math.log(probabilities.shape[-1])


@gin.configurable(denylist=["probabilities"])
def at_random(probabilities: tf.Tensor) -> tf.Tensor:
    """Returns a hash of the prediction, which is deterministic but unrelated to its quality."""
    return (tf.reduce_sum(tf.sqrt(probabilities), -1) * 9973) % 1


@gin.configurable(denylist=["probabilities", "class_weights"])
def class_weighted(probabilities: tf.Tensor, class_weights: tf.Tensor | float = 1.0) -> tf.Tensor:
    """Returns the weighted sum of p (1 - p) over classes, so that rare classes count as in mIoU."""
    return tf.reduce_sum(probabilities * (1 - probabilities) * class_weights, -1)
