"""Feature stacks: maps of several sizes that represent their resized concatenation.

The concatenation is never built. The first map defines the grid, and the others stay small.
"""

from collections.abc import Sequence

import gin
import tensorflow as tf

from rlseg.nn.layers import Conv, ConvNorm, compute_he_std
from rlseg.nn.norms import Norm
from rlseg.nn.resampling import build_bilinear_matrix, pool, resample_columns, resample_rows
from rlseg.nn.scope import Scope
from rlseg.nn.shapes import Size, fold_constants, get_shape
from rlseg.utils.errors import check_argument

FeatureStack = list[tf.Tensor]
PYRAMID_BINS = (6, 3, 2, 1)


@gin.configurable(allowlist=["bins"])
class PyramidPooling:
    """Summarises a map at several scales, as PSPNet does: pool, 1x1 convolution, norm and ReLU.

    Args:
        bins: The pooled size of each branch. A pretrained pyramid keeps its own.
    """

    def __init__(
        self,
        scope: Scope,
        norm: Norm,
        in_channels: int,
        width: int,
        bins: tuple[int, ...] = PYRAMID_BINS,
    ) -> None:
        check_argument(
            bins and len(set(bins)) == len(bins) and min(bins) > 0,
            f"PyramidPooling.bins must be distinct positive integers, not {bins!r}.",
        )
        self.bins = bins
        self.branches = [
            ConvNorm(scope / f"bin{bin_count}", norm, 1, in_channels, width) for bin_count in bins
        ]
        self.channels = [width] * len(bins)

    def __call__(self, x: tf.Tensor) -> FeatureStack:
        return [
            tf.nn.relu(branch(pooled))
            for branch, pooled in zip(self.branches, pool(x, self.bins), strict=True)
        ]


class StackConv:
    """Applies a 3x3 convolution to a feature stack.

    Resizing and convolution are both linear, so a small map's channels are projected at its own size,
    once per kernel tap, and the results are resized with the tap's offset. `fan_in` sets the initial
    scale, and counts the input channels of every convolution that is summed with this one.
    """

    def __init__(
        self, scope: Scope, channels: Sequence[int], out_channels: int, aligned: bool, fan_in: int
    ) -> None:
        self.convs = [
            Conv(
                scope / f"part{index}", 3, in_channels, out_channels, std=compute_he_std(3, fan_in)
            )
            for index, in_channels in enumerate(channels)
        ]
        self.aligned = aligned
        self.out_channels = out_channels

    def __call__(self, stack: FeatureStack) -> tf.Tensor:
        _, height, width, _ = get_shape(stack[0])
        strips = []
        column_matrices = []
        for small_map, conv in zip(stack[1:], self.convs[1:], strict=True):
            batch_size, small_height, small_width, in_channels = get_shape(small_map)
            taps = tf.reshape(
                tf.cast(conv.kernel, small_map.dtype), [9, in_channels, self.out_channels]
            )
            projected = tf.matmul(tf.reshape(small_map, [1, -1, in_channels]), taps)
            projected = tf.reshape(
                projected, [3, 3, batch_size, small_height, small_width * self.out_channels]
            )
            projected = tf.transpose(projected, [2, 0, 3, 1, 4])
            projected = tf.reshape(
                projected, [batch_size, 3 * small_height, 3 * small_width, self.out_channels]
            )
            strips.append(
                resample_rows(
                    _build_shifted_resize_matrix(small_height, height, self.aligned), projected
                )
            )
            column_matrices.append(_build_shifted_resize_matrix(small_width, width, self.aligned))
        return self.convs[0](stack[0]) + resample_columns(
            tf.concat(column_matrices, 1), tf.concat(strips, 2)
        )


@fold_constants
def _build_shifted_resize_matrix(source_size: Size, target_size: Size, aligned: bool) -> tf.Tensor:
    """Returns the resize matrices of the three kernel taps, as [target_size, 3 * source_size]."""
    padded = tf.pad(build_bilinear_matrix(source_size, target_size, aligned), [[1, 1], [0, 0]])
    return tf.concat([padded[:-2], padded[1:-1], padded[2:]], 1)
