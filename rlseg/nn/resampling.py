"""Bilinear resizing and adaptive pooling, as one matrix for the rows and one for the columns.

Matrices are fast to differentiate on every device, and can be merged with a convolution.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from rlseg.nn.shapes import Size, ceil_divide, fold_constants, get_shape


@dataclass(frozen=True)
class Geometry:
    """Maps a backbone's grid of cells to its image.

    Attributes:
        stride: Pixels from one cell to the next.
        aligned: Whether resizing aligns the corners.
        multiple: Images are padded to a size of `multiple` * k, plus 1 with aligned corners, so that
            the grid fits them exactly.
    """

    stride: int
    aligned: bool
    multiple: int = 1

    def cells(self, size: Size) -> Size:
        """Returns the number of cells along an axis of `size` pixels."""
        return ceil_divide(self.padded(size), self.stride)

    def padded(self, size: Size) -> Size:
        """Returns the padded length of an axis of `size` pixels."""
        corner_offset = int(self.aligned)
        return ceil_divide(size - corner_offset, self.multiple) * self.multiple + corner_offset

    def pad(self, x: tf.Tensor, value: int = 0) -> tf.Tensor:
        """Pads [batch, height, width, ...] below and to the right."""
        padding = [[0, 0] for _ in x.shape]
        padding[1:3] = [[0, self.padded(size) - size] for size in get_shape(x)[1:3]]
        return tf.pad(x, padding, constant_values=value)


def compute_source_positions(
    target_positions: tf.Tensor, source_size: Size, target_size: Size, aligned: bool
) -> tf.Tensor:
    """Maps `target_positions` on an axis of `target_size` to an axis of `source_size`."""
    target_positions, source_size, target_size = (
        tf.cast(x, tf.float32) for x in (target_positions, source_size, target_size)
    )
    if aligned:
        positions = target_positions * ((source_size - 1) / tf.maximum(target_size - 1, 1))
    else:
        positions = (target_positions + 0.5) * (source_size / target_size) - 0.5
    return tf.minimum(tf.maximum(positions, 0), source_size - 1)


def build_interpolation_matrix(
    positions: tf.Tensor, source_size: Size, radius: tf.Tensor | float = 1
) -> tf.Tensor:
    """Returns a triangular filter as [positions, source_size]. A `radius` of 1 is bilinear."""
    distances = tf.abs(positions[:, None] - tf.cast(tf.range(source_size), tf.float32))
    weights = tf.nn.relu(1 - distances / radius)
    return weights / tf.reduce_sum(weights, 1, keepdims=True)


@fold_constants
def build_bilinear_matrix(source_size: Size, target_size: Size, aligned: bool) -> tf.Tensor:
    """Returns the bilinear resize matrix, [target_size, source_size]."""
    return build_interpolation_matrix(
        compute_source_positions(tf.range(target_size), source_size, target_size, aligned),
        source_size,
    )


@fold_constants
def build_bicubic_matrix(source_size: int, target_size: Size) -> tf.Tensor:
    """Returns PyTorch's bicubic matrix: a = -0.75, unaligned corners and edge padding."""
    positions = (tf.cast(tf.range(target_size), tf.float32) + 0.5) * source_size / tf.cast(
        target_size, tf.float32
    ) - 0.5
    taps = np.arange(-2, source_size + 2)
    d = tf.minimum(tf.abs(positions[:, None] - taps.astype(np.float32)), 2)
    weights = tf.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return weights @ np.eye(source_size, dtype=np.float32)[taps.clip(0, source_size - 1)]


@fold_constants
def build_antialiased_bicubic_matrix(source_size: int, target_size: Size) -> tf.Tensor:
    """Returns Pillow's bicubic matrix: a = -0.5, with a wider filter for downsampling."""
    ratio = source_size / tf.cast(target_size, tf.float32)
    positions = (tf.cast(tf.range(target_size), tf.float32) + 0.5) * ratio - 0.5
    distances = tf.abs(positions[:, None] - np.arange(source_size, dtype=np.float32))
    d = tf.minimum(distances / tf.maximum(ratio, 1), 2)
    weights = tf.where(d <= 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (((d - 5) * d + 8) * d - 4))
    return weights / tf.reduce_sum(weights, 1, keepdims=True)


@fold_constants
def build_pooling_matrix(source_size: Size, bin_count: int) -> tf.Tensor:
    """Returns the adaptive pooling matrix, where bin i spans floor(i n / b) to ceil((i + 1) n / b)."""
    bin_indices = tf.range(bin_count)[:, None]
    positions = tf.range(source_size)
    in_bin = (positions >= bin_indices * source_size // bin_count) & (
        positions < ceil_divide((bin_indices + 1) * source_size, bin_count)
    )
    weights = tf.cast(in_bin, tf.float32)
    return weights / tf.reduce_sum(weights, 1, keepdims=True)


def resample_rows(matrix: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Multiplies the height axis of `x` [batch, height, width, channels] by [rows, height]."""
    batch_size, height, width, channels = get_shape(x)
    resampled = tf.matmul(
        tf.cast(matrix, x.dtype), tf.reshape(x, [batch_size, height, width * channels])
    )
    return tf.reshape(resampled, [batch_size, get_shape(matrix)[0], width, channels])


def resample_columns(matrix: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Multiplies the width axis of `x` [batch, height, width, channels] by [columns, width]."""
    return tf.matmul(tf.cast(matrix, x.dtype), x)


def resize(x: tf.Tensor, height: Size, width: Size, aligned: bool) -> tf.Tensor:
    """Resizes `x` bilinearly to [batch, height, width, channels]."""
    _, rows, columns, _ = get_shape(x)
    return resample_rows(
        build_bilinear_matrix(rows, height, aligned),
        resample_columns(build_bilinear_matrix(columns, width, aligned), x),
    )


def pool(x: tf.Tensor, bins: tuple[int, ...]) -> list[tf.Tensor]:
    """Pools to b x b for each b of `bins`, in a single pass over `x`."""
    _, height, width, _ = get_shape(x)
    strips = resample_rows(
        tf.concat([build_pooling_matrix(height, bin_count) for bin_count in bins], 0), x
    )
    return [
        resample_columns(build_pooling_matrix(width, bin_count), strip)
        for bin_count, strip in zip(bins, tf.split(strips, bins, 1), strict=True)
    ]
