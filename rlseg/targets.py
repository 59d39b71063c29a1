"""A batch's labels, at each resolution that a loss or a reward needs."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rlseg.data.label_values import PADDING
from rlseg.nn.cells import CellSelection
from rlseg.nn.resampling import Geometry, compute_source_positions


class Targets(NamedTuple):
    """A batch's labels.

    Attributes:
        pixels: int32 [batch, height, width]: the labels, padded as the backbone pads the images.
        under_logits: int32 [batch, rows * subcells, columns * subcells]: the label nearest each
            logit's centre.
        inside: [batch, rows, columns]: 1.0 for a cell in the image, and 0.0 for one in the padding.
        class_shares: [classes]: each class's fraction of the training pixels.
    """

    pixels: tf.Tensor
    under_logits: tf.Tensor
    inside: tf.Tensor
    class_shares: np.ndarray

    @classmethod
    def from_labels(
        cls, geometry: Geometry, subcells: int, labels: tf.Tensor, class_shares: np.ndarray
    ) -> "Targets":
        """Builds the targets of `labels` [batch, height, width]."""
        pixels = geometry.pad(tf.cast(labels, tf.int32), PADDING)

        def sample_labels(points_per_cell: int) -> tf.Tensor:
            sampled = pixels
            for axis in (1, 2):
                point_count = geometry.cells(labels.shape[axis]) * points_per_cell
                centres = compute_source_positions(
                    tf.range(point_count), pixels.shape[axis], point_count, geometry.aligned
                )
                sampled = tf.gather(sampled, tf.cast(centres + 0.5, tf.int32), axis=axis)
            return sampled

        valid_mask = tf.cast(sample_labels(1) != PADDING, tf.float32)
        return cls(pixels, sample_labels(subcells), valid_mask, class_shares)

    def gather_cells(self, indices: tf.Tensor, valid_mask: tf.Tensor, patch_size: int) -> "Targets":
        """Stacks the labels of selected cells into an image that is one cell wide.

        Args:
            indices: int32 [batch, patches]: cell indices, in row-major order.
            valid_mask: [batch, patches]: 1.0, or 0.0 for padding.
            patch_size: Logits per cell, along each axis.
        """
        batch_size, rows, columns = self.inside.shape
        stride = self.pixels.shape[1] // rows
        patches = CellSelection(indices, rows, columns).gather_patches(
            self.pixels[..., None], stride, 0, stride
        )
        labels = tf.where(tf.reshape(valid_mask, [-1, 1, 1]) > 0, patches[..., 0], PADDING)
        labels = tf.reshape(labels, [batch_size, -1, stride])
        step = stride // patch_size
        under_logits = labels[:, step // 2 :: step, step // 2 :: step]
        return Targets(labels, under_logits, valid_mask[..., None], self.class_shares)

    def weights(self, classes: tf.Tensor, balance: float) -> tf.Tensor:
        """Returns the weight of each label in `classes`, in the same shape.

        See `compute_class_weights`. A `balance` of 0 weights all classes equally. Ignored and
        padding labels have weight 0.
        """
        labelled_mask = tf.cast(classes >= 0, tf.float32)
        if balance == 0:
            return labelled_mask
        weights = compute_class_weights(self.class_shares, balance)
        return tf.gather(weights, tf.maximum(classes, 0)) * labelled_mask


def compute_class_weights(class_fractions: np.ndarray, balance: float) -> np.ndarray:
    """Returns `class_fractions ** -balance`, scaled so that the mean weight of a pixel is 1."""
    # The lower bound keeps a class with very few pixels from dominating the loss.
    weights = np.maximum(class_fractions, 1e-4) ** -balance
    return (weights / max(weights @ class_fractions, 1e-9)).astype(np.float32)
