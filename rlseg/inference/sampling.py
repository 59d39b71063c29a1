"""Resamples images to the network's input size, and logits to the image's size.

All functions are graph operations on dynamic shapes, so exported models use the same code.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from rlseg.nn.resampling import (
    Geometry,
    build_interpolation_matrix,
    compute_source_positions,
    resample_rows,
)
from rlseg.nn.shapes import Size, ceil_divide, get_shape
from rlseg.rl.rollout import Transition

MAX_BAND_ELEMENTS = 2**23  # bounds the full-resolution logits in memory at one time
_BLOCK_ROWS = 32  # output rows for each interpolation matrix


class LogitDeltas(NamedTuple):
    """The refiner's corrections to the base logits, at a higher resolution than those."""

    patches: tf.Tensor  # [count, size, size, classes]; the first is all zeros
    patch_indices: tf.Tensor  # int32 [predictions, rows, columns]: each cell's patch


def collect_logit_deltas(transitions: Sequence[Transition]) -> LogitDeltas | None:
    """Collects a rollout's refined patches, or returns None if the refiner produces none.

    The first axis of `patch_indices` holds the batch of the base prediction, then that of each step.
    """
    refinements = [step.refinement.looks for step in transitions if step.refinement.looks]
    if not refinements:
        return None
    batch_size, rows, columns = get_shape(transitions[0].actions)
    patch_shape = refinements[0].after.shape[2:]
    patches = [tf.zeros([1, *patch_shape])]
    patch_indices = [tf.zeros([batch_size * rows * columns], tf.int32)]
    patch_count = 1
    for cell_indices, used, before, after in refinements:
        patches.append(tf.reshape(after - before, [-1, *patch_shape]))
        batch_offsets = tf.range(batch_size)[:, None] * rows * columns
        flat_indices = tf.reshape(cell_indices + batch_offsets, [-1, 1])
        new_indices = patch_count + tf.range(tf.size(cell_indices))
        new_indices *= tf.cast(tf.reshape(used, [-1]), tf.int32)
        updates = tf.scatter_nd(flat_indices, new_indices, [batch_size * rows * columns])
        patch_indices.append(tf.maximum(patch_indices[-1], updates))
        patch_count += tf.size(cell_indices)
    return LogitDeltas(
        tf.concat(patches, 0), tf.reshape(tf.stack(patch_indices), [-1, rows, columns])
    )


def resize_images(
    images: tf.Tensor, height: Size, width: Size, rows: tf.Tensor | None = None
) -> tf.Tensor:
    """Resizes bilinearly, with antialiasing when downsampling, as Pillow does in training.

    Args:
        images: [batch, source height, source width, channels].
        height: The output height.
        width: The output width.
        rows: The consecutive output rows to compute, or None for all.

    Returns:
        float32 [batch, rows, width, channels].
    """
    band = _resize_rows(images, height, tf.range(height) if rows is None else rows)
    transposed = _resize_rows(tf.transpose(band, [0, 2, 1, 3]), width, tf.range(width))
    return tf.transpose(transposed, [0, 2, 1, 3])


def _resize_rows(x: tf.Tensor, height: Size, rows: tf.Tensor) -> tf.Tensor:
    """Resizes axis 1 in blocks, since each output row depends on only a few source rows."""
    batch_size, source_height, width, channels = get_shape(x)
    row_count = tf.size(rows)
    ratio = tf.cast(source_height, tf.float32) / tf.cast(height, tf.float32)
    radius = tf.maximum(ratio, 1)
    padded_rows = rows[0] + tf.range(ceil_divide(row_count, _BLOCK_ROWS) * _BLOCK_ROWS)
    positions = tf.reshape(
        compute_source_positions(padded_rows, source_height, height, False), [-1, _BLOCK_ROWS, 1]
    )
    tap_offsets = tf.cast(
        tf.range(tf.cast(ratio * _BLOCK_ROWS + 2 * radius, tf.int32) + 2), tf.float32
    )
    taps = tf.floor(positions[:, :1] - radius) + tap_offsets
    clamped_taps = tf.minimum(tf.maximum(taps, 0), tf.cast(source_height - 1, tf.float32))
    weights = tf.nn.relu(1 - tf.abs(positions - taps) / radius)
    weights *= tf.cast(taps == clamped_taps, tf.float32)
    flat = tf.reshape(x, [batch_size, source_height, width * channels])
    strips = tf.cast(tf.gather(flat, tf.cast(clamped_taps[:, 0], tf.int32), axis=1), tf.float32)
    resized = (weights / tf.reduce_sum(weights, 2, keepdims=True))[None] @ strips
    return tf.reshape(resized, [batch_size, -1, width, channels])[:, :row_count]


def compute_grid_positions(
    geometry: Geometry,
    image_length: Size,
    resized_length: Size,
    window_start: Size,
    window_length: Size,
    grid_length: Size,
) -> tf.Tensor:
    """Maps each pixel along one image axis to its position in a window's output grid.

    Args:
        geometry: The backbone's padding and alignment.
        image_length: The axis length in the original image.
        resized_length: The axis length in the resized image.
        window_start: The window's offset in the resized image.
        window_length: The window's length in the resized image.
        grid_length: The number of grid points that cover the window.

    Returns:
        float32 [image_length].
    """
    positions = compute_source_positions(
        tf.range(image_length), resized_length, image_length, False
    )
    positions -= tf.cast(window_start, tf.float32)
    padded_length = geometry.padded(window_length)
    return compute_source_positions(positions, grid_length, padded_length, geometry.aligned)


def sample_bilinear(
    grid: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor, deltas: LogitDeltas | None = None
) -> tf.Tensor:
    """Interpolates `grid` at a narrow band of positions.

    Args:
        grid: [batch, grid rows, grid columns, channels].
        rows: float32 [rows], ascending positions on a grid of `get_sampling_grid_size`.
        columns: float32 [columns], positions on the same grid.
        deltas: If given, `grid` is first resized to their resolution, and they are added to it.

    Returns:
        [batch, rows, columns, channels]. With `deltas`, the first axis is that of `patch_indices`.
    """
    start = tf.cast(rows[0], tf.int32)
    stop = tf.cast(rows[-1], tf.int32) + 2
    strip = _compute_refined_rows(grid, deltas, start, stop) if deltas else grid[:, start:stop]
    left = tf.cast(columns, tf.int32)
    right = tf.minimum(left + 1, get_shape(strip)[2] - 1)
    left_values = tf.gather(strip, left, axis=2)
    right_values = tf.gather(strip, right, axis=2)
    strip = (
        left_values + (right_values - left_values) * (columns - tf.cast(left, tf.float32))[:, None]
    )
    return resample_rows(
        build_interpolation_matrix(rows - tf.cast(start, tf.float32), get_shape(strip)[1]), strip
    )


def _compute_refined_rows(
    grid: tf.Tensor, deltas: LogitDeltas, start: tf.Tensor, stop: tf.Tensor
) -> tf.Tensor:
    """Returns rows `start:stop` of `grid` resized to the resolution of `deltas`, plus `deltas`."""
    _, patch_size, _, class_count = get_shape(deltas.patches)
    _, cell_rows, cell_columns = get_shape(deltas.patch_indices)
    rows = tf.range(start, tf.minimum(stop, cell_rows * patch_size))
    columns = tf.range(cell_columns * patch_size)
    resized = sample_bilinear(
        grid,
        compute_source_positions(rows, get_shape(grid)[1], cell_rows * patch_size, False),
        compute_source_positions(columns, get_shape(grid)[2], cell_columns * patch_size, False),
    )
    patch_indices = tf.gather(deltas.patch_indices, rows // patch_size, axis=1)
    patch_rows = patch_indices * patch_size + (rows % patch_size)[:, None]
    row_deltas = tf.gather(tf.reshape(deltas.patches, [-1, patch_size * class_count]), patch_rows)
    return resized + tf.reshape(
        row_deltas, [-1, tf.size(rows), cell_columns * patch_size, class_count]
    )


def get_sampling_grid_size(grid: tf.Tensor, deltas: LogitDeltas | None) -> list[Size]:
    """Returns the height and width of the grid to which `sample_bilinear`'s positions refer."""
    if deltas is None:
        return get_shape(grid)[1:3]
    patch_size = get_shape(deltas.patches)[1]
    return [cell_count * patch_size for cell_count in get_shape(deltas.patch_indices)[1:]]


def compute_band_height(elements_per_row: Size) -> Size:
    return tf.minimum(MAX_BAND_ELEMENTS // elements_per_row + 1, 96)


def compute_labels(logits: tf.Tensor) -> tf.Tensor:
    return tf.argmax(logits, -1, tf.int32)


def compute_confidence(logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.nn.softmax(logits), -1)
