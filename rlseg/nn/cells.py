"""Averaging, gathering and scattering on maps that have several points per grid cell."""

from dataclasses import dataclass

import tensorflow as tf

from rlseg.nn.shapes import Size, get_shape


@dataclass(frozen=True)
class CellSelection:
    """Selected cells, as row-major `indices` [batch, count] in a grid of `rows` by `columns`."""

    indices: tf.Tensor
    rows: Size
    columns: Size

    def gather_patches(
        self, x: tf.Tensor, cell_size: int, margin: int, run_length: int = 1
    ) -> tf.Tensor:
        """Gathers a patch around each selected cell, with edge padding.

        Args:
            x: [batch, rows * cell_size, columns * cell_size, channels].
            cell_size: Points per cell, along each axis.
            margin: Additional points on each edge of a patch.
            run_length: Points per copy, which must divide `cell_size` and `margin`. With few
                channels, long runs are much faster.

        Returns:
            [batch * count, size, size, channels], where size is `cell_size + 2 * margin`.
        """
        channels = x.shape[-1]
        patch_size = cell_size + 2 * margin
        runs = tf.gather(
            tf.reshape(x, [-1, run_length * channels]),
            self._compute_flat_indices(cell_size, margin, run_length),
        )
        return tf.reshape(runs, [-1, patch_size, patch_size, channels])

    def scatter_patches(self, patches: tf.Tensor, template: tf.Tensor) -> tf.Tensor:
        """Scatters `patches` without margins to their cells, in zeros of the shape of `template`."""
        channels = template.shape[-1]
        flat_indices = tf.reshape(self._compute_flat_indices(patches.shape[1], 0, 1), [-1, 1])
        shape = tf.shape(tf.reshape(template, [-1, channels]))
        return tf.reshape(
            tf.scatter_nd(flat_indices, tf.reshape(patches, [-1, channels]), shape),
            get_shape(template),
        )

    def _compute_flat_indices(self, cell_size: int, margin: int, run_length: int) -> tf.Tensor:
        def compute_axis_indices(cell_indices: tf.Tensor, cell_count: Size, unit: int) -> tf.Tensor:
            points = cell_indices[..., None] * (cell_size // unit) + tf.range(
                -margin // unit, (cell_size + margin) // unit
            )
            return tf.minimum(tf.maximum(points, 0), cell_count * (cell_size // unit) - 1)

        row_indices = compute_axis_indices(self.indices // self.columns, self.rows, 1)
        column_indices = compute_axis_indices(self.indices % self.columns, self.columns, run_length)
        row_indices += tf.range(get_shape(self.indices)[0])[:, None, None] * (self.rows * cell_size)
        return (
            row_indices[..., None] * (self.columns * (cell_size // run_length))
            + column_indices[:, :, None]
        )


def crop_margin(patches: tf.Tensor, margin: int) -> tf.Tensor:
    """Removes `margin` points from each edge of `patches` [count, size, size, channels]."""
    # The gradient of tf.slice is many times faster than that of indexing.
    size = patches.shape[1] - 2 * margin
    return tf.slice(patches, [0, margin, margin, 0], [-1, size, size, -1])


def average_cells(x: tf.Tensor, subcells: int) -> tf.Tensor:
    """Averages [batch, rows * subcells, columns * subcells, channels] over each cell."""
    if subcells == 1:
        return x
    batch_size, height, width, channels = get_shape(x)
    rows = height // subcells
    columns = width // subcells
    strips = tf.reduce_mean(tf.reshape(x, [batch_size * rows, subcells, width * channels]), 1)
    return tf.reduce_mean(tf.reshape(strips, [batch_size, rows, columns, subcells, channels]), 3)
