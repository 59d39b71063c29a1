"""The losses, as sums. The caller divides by the counts of the global batch."""

import gin
import tensorflow as tf

from rlseg.losses.resized import resized_cross_entropy
from rlseg.targets import Targets

_DICE_SMOOTHING = 8.0  # in logits: a class with fewer than about this many has a lower weight


@gin.configurable(denylist=["logits", "targets", "aligned"])
def cross_entropy(
    logits: tf.Tensor, targets: Targets, aligned: bool, full_size: bool = True, balance: float = 0.0
) -> tf.Tensor:
    """Returns the sum of the labelled pixels' cross-entropy.

    Args:
        logits: [batch, rows, columns, classes].
        targets: The batch's labels.
        aligned: Whether resizing aligns the corners.
        full_size: Whether to resize the logits to the labels. Otherwise the label nearest each logit
            represents its area.
        balance: The exponent of the inverse class frequency that weights each pixel. 0 disables it.
    """
    labels = targets.pixels if full_size else targets.under_logits
    area = targets.pixels.shape.num_elements() / labels.shape.num_elements()
    weights = targets.weights(labels, balance)
    return area * resized_cross_entropy(logits, tf.maximum(labels, 0), weights, aligned)


@gin.configurable(denylist=["logits", "targets", "aligned"])
def cross_entropy_and_dice(
    logits: tf.Tensor, targets: Targets, aligned: bool, weight: float = 2.0
) -> tf.Tensor:
    """Returns `cross_entropy` plus each image's soft Dice loss, times its labelled pixel count.

    Args:
        logits: [batch, rows, columns, classes].
        targets: The batch's labels.
        aligned: Whether resizing aligns the corners.
        weight: The weight of the Dice loss, which is a mean over the classes present in the image.
    """
    batch_size = logits.shape[0]
    class_count = logits.shape[-1]
    probabilities = tf.nn.softmax(tf.reshape(logits, [batch_size, -1, class_count]))
    one_hot_labels = tf.one_hot(tf.reshape(targets.under_logits, [batch_size, -1]), class_count)
    labelled_mask = tf.cast(tf.reshape(targets.under_logits, [batch_size, 1, -1]) >= 0, tf.float32)
    intersection, predicted_area, true_area = (
        tf.squeeze(labelled_mask @ x, 1)
        for x in (probabilities * one_hot_labels, probabilities, one_hot_labels)
    )
    dice = (2 * intersection + _DICE_SMOOTHING) / (predicted_area + true_area + _DICE_SMOOTHING)
    is_present = tf.sign(true_area)
    image_losses = tf.reduce_sum((1 - dice) * is_present, 1) / tf.maximum(
        tf.reduce_sum(is_present, 1), 1
    )
    pixel_counts = tf.reduce_sum(tf.cast(targets.pixels >= 0, tf.float32), [1, 2])
    return cross_entropy(logits, targets, aligned) + weight * tf.reduce_sum(
        image_losses * pixel_counts
    )
