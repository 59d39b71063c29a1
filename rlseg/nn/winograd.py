"""3x3 convolution by Winograd's F(4x4, 3x3): 36 multiplications per tile instead of 144.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
It is faster on a CPU, given enough channels to amortize the transforms. In bfloat16 the relative
error is about 1.3%, against 0.25% for a direct convolution.
"""

import numpy as np
import tensorflow as tf

from rlseg.nn.shapes import Size, ceil_divide, fold_constants, get_shape

MIN_CHANNELS = 129
# With infinity, the points at which polynomials are evaluated. These keep the rounding error low.
_POINTS = np.array([0, 0.75, -0.75, 1.5, -1.5])


def _build_evaluation_matrix(term_count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


_INPUT_TRANSFORM, _KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (
        np.linalg.inv(_build_evaluation_matrix(6)).T,
        _build_evaluation_matrix(3),
        _build_evaluation_matrix(4).T,
    )
)


def convolve(x: tf.Tensor, kernel: tf.Tensor, dilation: int) -> tf.Tensor:
    """Returns the zero-padded, stride-1 convolution of `x` with a 3x3 `kernel`."""
    batch_size, height, width, in_channels = get_shape(x)
    out_channels = kernel.shape[-1]
    span = 4 * dilation
    tile_rows = ceil_divide(height, span)
    tile_columns = ceil_divide(width, span)
    bottom_padding = tile_rows * span - height + dilation
    right_padding = tile_columns * span - width + dilation
    padded = tf.pad(x, [[0, 0], [dilation, bottom_padding], [dilation, right_padding], [0, 0]])
    tiles = tf.gather(
        tf.reshape(padded, [-1, in_channels]),
        _compute_tile_indices(batch_size, tile_rows, tile_columns, dilation),
    )
    products = tf.matmul(
        tf.reshape(_transform(_INPUT_TRANSFORM, tiles), [36, -1, in_channels]),
        tf.reshape(_transform(_KERNEL_TRANSFORM, kernel), [36, in_channels, out_channels]),
    )
    y = tf.reshape(
        _transform(_OUTPUT_TRANSFORM, products),
        [4, 4, batch_size * tile_rows, dilation, tile_columns, dilation * out_channels],
    )
    y = tf.reshape(
        tf.transpose(y, [2, 0, 3, 4, 1, 5]),
        [batch_size, tile_rows * span, tile_columns * span, out_channels],
    )
    return tf.slice(y, [0, 0, 0, 0], [batch_size, height, width, out_channels])


def _transform(matrix: np.ndarray, x: tf.Tensor) -> tf.Tensor:
    return tf.matmul(tf.constant(matrix, x.dtype), tf.reshape(x, [matrix.shape[1], -1]))


@fold_constants
def _compute_tile_indices(
    batch_size: Size, tile_rows: Size, tile_columns: Size, dilation: int
) -> tf.Tensor:
    """Returns each 6x6 tile's flat indices in the padded input, by tile offset and then by tile."""

    def compute_axis_indices(tile_count: Size) -> tuple[tf.Tensor, Size]:
        starts = tf.reshape(tf.range(tile_count)[:, None] * 4 * dilation + tf.range(dilation), [-1])
        return tf.range(6)[:, None] * dilation + starts, (4 * tile_count + 2) * dilation

    rows, height = compute_axis_indices(tile_rows)
    columns, width = compute_axis_indices(tile_columns)
    rows = tf.reshape(rows, [6, 1, 1, -1, 1]) + tf.reshape(
        tf.range(batch_size) * height, [-1, 1, 1]
    )
    return tf.reshape(rows * width + tf.reshape(columns, [6, 1, 1, -1]), [-1])
