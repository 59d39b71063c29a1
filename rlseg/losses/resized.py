"""Cross-entropy of logits resized to their labels, without materializing the full-size logits.

It is computed in bands of pixels, each of which needs only a few rows of logits.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rlseg.nn.resampling import build_bilinear_matrix, resample_columns, resample_rows

MAX_BAND_ELEMENTS = 2**22  # how many full-size logits exist at a time


def resized_cross_entropy(
    logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor, aligned: bool
) -> tf.Tensor:
    """Returns the weighted sum of the cross-entropy at the resolution of `labels`.

    Args:
        logits: [batch, rows, columns, classes].
        labels: int32 [batch, height, width], all of which are class indices.
        weights: [batch, height, width].
        aligned: Whether resizing aligns the corners.
    """
    batch_size, rows, columns, class_count = logits.shape
    _, height, width = labels.shape
    if (rows, columns) == (height, width):
        return _apply_with_gradient(
            lambda x: _compute_loss_and_gradient(x, labels, weights), logits
        )
    band_count = math.ceil(height / max(MAX_BAND_ELEMENTS // (batch_size * width * class_count), 1))
    row_indices, matrices = _split_matrix(
        tf.get_static_value(build_bilinear_matrix(rows, height, aligned)), band_count
    )

    def split_into_bands(x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, [[0, 0], [0, -height % band_count], [0, 0]])
        return tf.transpose(tf.reshape(padded, [batch_size, band_count, -1, width]), [1, 0, 2, 3])

    def compute_band(inputs: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        strip, matrix, *targets = inputs
        column_matrix = build_bilinear_matrix(columns, width, aligned)
        loss, logit_gradient = _compute_loss_and_gradient(
            resample_rows(matrix, resample_columns(column_matrix, strip)), *targets
        )
        return loss, resample_columns(
            tf.transpose(column_matrix), resample_rows(tf.transpose(matrix), logit_gradient)
        )

    def compute_all_bands(strips: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = (
            tf.stop_gradient(strips),
            matrices,
            split_into_bands(labels),
            split_into_bands(weights),
        )
        output_dtypes = tf.float32, tf.float32
        losses, gradients = tf.map_fn(
            compute_band, inputs, fn_output_signature=output_dtypes, parallel_iterations=1
        )
        return tf.reduce_sum(losses), gradients

    strips = tf.transpose(tf.gather(logits, row_indices, axis=1), [1, 0, 2, 3, 4])
    return _apply_with_gradient(compute_all_bands, strips)


def _split_matrix(matrix: np.ndarray, band_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Splits a resize matrix into bands, and returns each band's source rows and their weights."""
    bands = np.pad(matrix, [(0, -len(matrix) % band_count), (0, 0)]).reshape(
        band_count, -1, matrix.shape[1]
    )
    is_nonzero = bands.any(1)
    row_indices = np.argsort(~is_nonzero, axis=1, kind="stable")[:, : is_nonzero.sum(1).max()]
    return row_indices, np.take_along_axis(bands, row_indices[:, None], 2)


def _compute_loss_and_gradient(
    logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the loss and its gradient, several times faster on a CPU than TensorFlow's operation."""
    class_count = logits.shape[-1]
    labels = tf.reshape(labels, [-1])
    weights = tf.reshape(weights, [-1])
    probabilities = tf.nn.softmax(tf.reshape(logits, [-1, class_count]))
    true_probabilities = tf.gather(
        tf.reshape(probabilities, [-1]), tf.range(labels.shape[0]) * class_count + labels
    )
    logit_gradient = (probabilities - tf.one_hot(labels, class_count)) * weights[:, None]
    return -tf.reduce_sum(weights * tf.math.log(true_probabilities + 1e-37)), tf.reshape(
        logit_gradient, logits.shape
    )


def _apply_with_gradient(
    compute_value_and_gradient: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]], x: tf.Tensor
) -> tf.Tensor:
    @tf.custom_gradient
    def compute_loss(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        value, gradient = compute_value_and_gradient(x)
        return value, lambda scale: scale * gradient

    return compute_loss(x)
