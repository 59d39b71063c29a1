"""Convolution layers. Except for `OutputConv`, each returns the dtype of its input."""

import math
from typing import Any

import tensorflow as tf

from rlseg.nn import winograd
from rlseg.nn.norms import BatchNorm, FrozenBatchNorm, GroupNorm, Norm
from rlseg.nn.scope import Scope


class Conv:
    """A convolution without a bias. Padding is symmetric, so output i is centred on input i * stride.

    Args:
        scope: Creates the variable `kernel`.
        kernel_size: The kernel's height and width.
        in_channels: The input's channel count.
        out_channels: The output's channel count.
        stride: The stride along both axes.
        dilation: The dilation along both axes.
        padded: Whether to pad with zeros. Otherwise the output shrinks.
        std: The standard deviation of the initial kernel. By default, He initialization.
    """

    def __init__(
        self,
        scope: Scope,
        kernel_size: int,
        in_channels: int,
        out_channels: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        padded: bool = True,
        std: float | None = None,
    ) -> None:
        std = compute_he_std(kernel_size, in_channels) if std is None else std
        self.kernel = scope.normal(
            "kernel", (kernel_size, kernel_size, in_channels, out_channels), std
        )
        self.stride = stride
        self.dilation = dilation
        self.margin = kernel_size // 2 * dilation if padded else 0
        self.avx2 = scope.arithmetic.avx2
        self.winograd = (
            scope.arithmetic.winograd
            and (kernel_size, stride, padded) == (3, 1, True)
            and min(in_channels, out_channels) >= winograd.MIN_CHANNELS
        )

    def __call__(self, x: tf.Tensor, output_scale: tf.Tensor | None = None) -> tf.Tensor:
        """Convolves `x` [batch, height, width, in_channels], and multiplies by `output_scale`."""
        # Without this, all kernels would be transformed at the start and held in memory.
        with tf.control_dependencies([x]):
            kernel = self.kernel.read_value()
        kernel = tf.cast(kernel if output_scale is None else kernel * output_scale, x.dtype)
        if self.winograd:
            return winograd.convolve(x, kernel, self.dilation)
        if self.stride == 1 and self.dilation == 1:
            return self._convolve(x, kernel, "SAME" if self.margin else "VALID")
        margin = [self.margin] * 2
        return self._convolve(tf.pad(x, [[0, 0], margin, margin, [0, 0]]), kernel, "VALID")

    def _convolve(self, x: tf.Tensor, kernel: tf.Tensor, padding: str) -> tf.Tensor:
        if self.avx2 and x.shape[0] in (1, None) and self.dilation == 1:
            # For a batch of one, TensorFlow keeps a 2D kernel's layout. oneDNN then has only its
            # reference loop, which is hundreds of times slower.
            strides = [1, 1, self.stride, self.stride, 1]
            return tf.squeeze(tf.nn.conv3d(x[:, None], kernel[None], strides, padding), 1)
        return tf.nn.convolution(x, kernel, self.stride, padding, dilations=self.dilation)


class ConvNorm:
    """A convolution followed by a normalization layer. `options` are those of `Conv`."""

    def __init__(
        self,
        scope: Scope,
        norm: Norm,
        kernel_size: int,
        in_channels: int,
        out_channels: int,
        **options: Any,
    ) -> None:
        self.conv = Conv(scope, kernel_size, in_channels, out_channels, **options)
        self.norm: GroupNorm | FrozenBatchNorm = norm(scope, out_channels)

    def __call__(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        norm = self.norm
        if isinstance(norm, GroupNorm) or (training and isinstance(norm, BatchNorm)):
            return norm(self.conv(x), training)
        # Stored statistics fold into the kernel, which saves a pass over the output.
        scale, bias = norm.compute_affine(norm.mean, norm.variance)
        return tf.nn.bias_add(self.conv(x, scale), tf.cast(bias, x.dtype))


class BiasedConv:
    """A convolution with a bias, for small networks without normalization. See `Conv`."""

    def __init__(
        self,
        scope: Scope,
        kernel_size: int,
        in_channels: int,
        out_channels: int,
        *,
        padded: bool = True,
        std: float | None = None,
    ) -> None:
        # Half of He initialization, since the outputs are summed with one another or with a shortcut.
        std = compute_he_std(kernel_size, in_channels) / 2 if std is None else std
        self.conv = Conv(scope, kernel_size, in_channels, out_channels, padded=padded, std=std)
        self.bias = scope.constant("bias", out_channels, 0)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(self.conv(x), tf.cast(self.bias, x.dtype))


class OutputConv:
    """A head's final 1x1 convolution, which returns float32."""

    def __init__(
        self, scope: Scope, in_channels: int, out_channels: int, *, bias: bool, std: float = 0.01
    ) -> None:
        self.conv = Conv(scope, 1, in_channels, out_channels, std=std)
        self.bias = scope.constant("bias", out_channels, 0) if bias else None

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        y = tf.cast(self.conv(x), tf.float32)
        return y if self.bias is None else y + self.bias


def compute_he_std(kernel_size: int, in_channels: int) -> float:
    return math.sqrt(2 / (kernel_size * kernel_size * in_channels))
