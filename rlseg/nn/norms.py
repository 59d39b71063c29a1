"""Group norm for new weights, and batch norm for restored ones."""

import math
from collections.abc import Callable

import tensorflow as tf

from rlseg.nn.scope import Scope
from rlseg.nn.shapes import get_shape

EPSILON = 1e-5


class GroupNorm:
    """Normalises each image over groups of 16 channels, or fewer if 16 does not divide them."""

    def __init__(self, scope: Scope, channels: int) -> None:
        self.scale = scope.constant("scale", channels, 1)
        self.bias = scope.constant("shift", channels, 0)

    def __call__(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        scale, bias = map(tf.convert_to_tensor, (self.scale, self.bias))
        return tf.cast(_normalize_groups(tf.cast(x, tf.float32), scale, bias), x.dtype)


@tf.custom_gradient
def _normalize_groups(
    x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor
) -> tuple[tf.Tensor, Callable]:
    """Applies group norm, with a custom gradient that makes half as many passes over `x`."""
    mean = _average_groups(_average_spatially(x))
    inverse_std = tf.math.rsqrt(
        _average_groups(_average_spatially(tf.math.squared_difference(x, mean))) + EPSILON
    )
    gain = scale * inverse_std

    def compute_gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
        bias_gradient = _average_spatially(dy)
        scale_gradient = (_average_spatially(dy * x) - mean * bias_gradient) * inverse_std
        slope = _average_groups(scale * scale_gradient) * inverse_std**2
        offset = slope * mean - _average_groups(scale * bias_gradient) * inverse_std
        point_count = math.prod(x.shape[1:3])
        totals = (
            point_count * tf.reduce_sum(term, [0, 1, 2]) for term in (scale_gradient, bias_gradient)
        )
        return dy * gain - x * slope + offset, *totals

    return x * gain + (bias - mean * gain), compute_gradient


def _average_spatially(x: tf.Tensor) -> tf.Tensor:
    """Returns each channel's mean, by a matrix product, which is twice as fast as a reduction."""
    batch_size, height, width, channels = get_shape(x)
    point_count = height * width
    total = tf.ones([1, point_count]) @ tf.reshape(x, [batch_size, point_count, channels])
    return total[:, None] / tf.cast(point_count, tf.float32)


def _average_groups(channel_means: tf.Tensor) -> tf.Tensor:
    """Averages `channel_means` by group. Reducing space first is faster, as channels are contiguous."""
    channels = channel_means.shape[-1]
    group_size = math.gcd(channels, 16)
    means = tf.reshape(channel_means, [-1, group_size]) @ tf.fill(
        [group_size, group_size], 1 / group_size
    )
    return tf.reshape(means, [-1, 1, 1, channels])


class FrozenBatchNorm:
    """Batch norm that always uses its stored statistics."""

    def __init__(self, scope: Scope, channels: int) -> None:
        self.scale = scope.constant("scale", channels, 1)
        self.bias = scope.constant("shift", channels, 0)
        self.mean = scope.freeze().constant("mean", channels, 0)
        self.variance = scope.freeze().constant("variance", channels, 1)

    def __call__(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return _apply_affine(x, *self.compute_affine(self.mean, self.variance))

    def compute_affine(self, mean: tf.Tensor, variance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the per-channel scale and bias that normalize by `mean` and `variance`."""
        scale = self.scale * tf.math.rsqrt(variance + EPSILON)
        return scale, self.bias - mean * scale


class BatchNorm(FrozenBatchNorm):
    """Batch norm that trains on batch statistics, synchronized across devices."""

    MOMENTUM = 0.1

    def __call__(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training:
            return super().__call__(x)
        replica = tf.distribute.get_replica_context()
        x_float32 = tf.cast(x, tf.float32)
        if replica.num_replicas_in_sync == 1:
            y, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(
                x_float32, self.scale, self.bias, epsilon=EPSILON
            )
        else:
            mean = replica.all_reduce("MEAN", tf.reduce_mean(x_float32, [0, 1, 2]))
            variance = replica.all_reduce(
                "MEAN", tf.reduce_mean(tf.square(x_float32 - mean), [0, 1, 2])
            )
            y = _apply_affine(x_float32, *self.compute_affine(mean, variance))
            sample_count = math.prod(x.shape[:3]) * replica.num_replicas_in_sync
            unbiased_variance = variance * (sample_count / (sample_count - 1))
        for moving_average, batch_statistic in (
            (self.mean, mean),
            (self.variance, unbiased_variance),
        ):
            update = self.MOMENTUM * (batch_statistic - moving_average)
            moving_average.assign_add(tf.where(tf.math.is_finite(update), update, 0.0))
        return tf.cast(y, x.dtype)


def _apply_affine(x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return x * tf.cast(scale, x.dtype) + tf.cast(bias, x.dtype)


Norm = type[GroupNorm] | type[FrozenBatchNorm]
