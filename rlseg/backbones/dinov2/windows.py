"""Partitions a grid of tokens into windows, which the transformer processes as separate images.

The cost is then linear in the image's area instead of quadratic, and the windows of any image have
about the size of the training crops.
"""

from typing import NamedTuple

import tensorflow as tf

from rlseg.nn.shapes import Size, ceil_divide, get_shape


class WindowAxis(NamedTuple):
    """The division of an axis of `length` cells into `count` windows of `size` cells."""

    length: Size
    count: Size
    size: Size

    @classmethod
    def from_length(cls, length: Size, window: int | None) -> "WindowAxis":
        """Divides an axis evenly among the fewest windows of up to `window` cells."""
        count = ceil_divide(length, window) if window else 1
        return cls(length, count, ceil_divide(length, count))

    def get_cell_indices(self) -> tf.Tensor:
        """Returns each window's cell indices, [count, size]. The last cell is repeated as padding."""
        indices = tf.minimum(tf.range(self.count * self.size), self.length - 1)
        return tf.reshape(indices, [self.count, self.size])


class WindowLayout(NamedTuple):
    rows: WindowAxis
    columns: WindowAxis

    def partition_grid(self, x: tf.Tensor) -> tf.Tensor:
        """Splits [batch, rows, columns, width] into [batch * windows, *window_shape, width]."""
        batch_size, _, _, width = get_shape(x)
        rows, columns = self
        cell_indices = (
            rows.get_cell_indices()[:, None, :, None] * columns.length
            + columns.get_cell_indices()[:, None]
        )
        gathered = tf.gather(
            tf.reshape(x, [batch_size, -1, width]), tf.reshape(cell_indices, [-1]), axis=1
        )
        return tf.reshape(gathered, [-1, rows.size, columns.size, width])

    def merge_windows(self, x: tf.Tensor) -> tf.Tensor:
        """Merges [batch * windows, cells per window, width] into [batch, rows, columns, width]."""
        rows, columns = self
        width = x.shape[-1]
        row_indices = tf.range(rows.length)[:, None]
        column_indices = tf.range(columns.length)
        window_indices = row_indices // rows.size * columns.count + column_indices // columns.size
        indices = (
            window_indices * rows.size + row_indices % rows.size
        ) * columns.size + column_indices % columns.size
        cell_count = rows.count * rows.size * columns.count * columns.size
        merged = tf.gather(
            tf.reshape(x, [-1, cell_count, width]), tf.reshape(indices, [-1]), axis=1
        )
        return tf.reshape(merged, [-1, rows.length, columns.length, width])
