"""The layers of a vision transformer."""

import tensorflow as tf

from rlseg.nn.scope import Scope
from rlseg.nn.shapes import get_shape

HEAD_WIDTH = 64
_EPSILON = 1e-6


class Dense:
    def __init__(self, scope: Scope, in_channels: int, out_channels: int) -> None:
        self.kernel = scope.constant("kernel", (in_channels, out_channels), 0)
        self.bias = scope.constant("bias", out_channels, 0)
        self.avx2 = scope.arithmetic.avx2

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Projects [tokens, inputs]."""
        product = x @ tf.cast(self.kernel, x.dtype)
        bias = tf.cast(self.bias, x.dtype)
        if self.avx2:  # the extra axis keeps oneDNN from fusing, as its unfused product is faster
            return tf.squeeze(tf.expand_dims(product, 0) + bias, 0)
        return tf.nn.bias_add(product, bias)


class LayerNorm:
    def __init__(self, scope: Scope, width: int) -> None:
        self.scale = scope.constant("scale", width, 1)
        self.bias = scope.constant("shift", width, 0)
        self.dtype = scope.arithmetic.dtype
        self.fused = scope.arithmetic.onednn and scope.frozen

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Normalises float32 [tokens, width], and returns the compute dtype."""
        if self.fused:
            # oneDNN fuses this pattern into one operation, which is five times as fast.
            shape = tf.shape(x)
            tokens = tf.reshape(x, [1, shape[0], x.shape[1], 1])
            ones = tf.fill([shape[0]], 1.0)
            zeros = tf.fill([shape[0]], 0.0)
            fused_outputs = tf.compat.v1.nn.fused_batch_norm(
                tokens, ones, zeros, epsilon=_EPSILON, data_format="NCHW"
            )
            normalized = tf.reshape(fused_outputs[0], shape)
        else:
            centred = x - tf.reduce_mean(x, -1, keepdims=True)
            variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
            normalized = centred * tf.math.rsqrt(variance + _EPSILON)
        return tf.cast(normalized * self.scale + self.bias, self.dtype)


class TransformerLayer:
    """One transformer layer. The reader has folded the layer scales into the two output projections."""

    def __init__(self, scope: Scope, width: int) -> None:
        self.norms = [LayerNorm(scope / name, width) for name in ("norm1", "norm2")]
        self.projections = [Dense(scope / name, width, width) for name in ("query", "key", "value")]
        self.output_projection = Dense(scope / "attended", width, width)
        self.fc1 = Dense(scope / "widen", width, 4 * width)
        self.fc2 = Dense(scope / "narrow", 4 * width, width)
        self.width = width
        self.compute_attention = (
            _compute_attention_by_head
            if scope.arithmetic.avx2 and scope.frozen
            else _compute_attention
        )

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Transforms [sequences, length, width]. The residual stays float32, because of its outliers."""
        shape = get_shape(x)
        x = tf.reshape(x, [-1, self.width])
        normed = self.norms[0](x)
        head_shape = [*shape[:2], self.width // HEAD_WIDTH, HEAD_WIDTH]
        query, key, value = (
            tf.transpose(tf.reshape(project(normed), head_shape), [0, 2, 1, 3])
            for project in self.projections
        )
        attended = tf.reshape(
            tf.transpose(self.compute_attention(query, key, value), [0, 2, 1, 3]), [-1, self.width]
        )
        x += tf.cast(self.output_projection(attended), tf.float32)
        hidden = self.fc1(self.norms[1](x))
        # GELU, in the form that oneDNN fuses into the preceding matrix product.
        hidden = 0.5 * hidden * (1.0 + tf.math.erf(hidden / 1.4142135623730951))
        return tf.reshape(x + tf.cast(self.fc2(hidden), tf.float32), shape)


def _compute_attention(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.nn.softmax(tf.matmul(query, key, transpose_b=True) * HEAD_WIDTH**-0.5) @ value


def _compute_attention_by_head(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Computes one head at a time, so that its attention matrix stays in the CPU cache."""
    shape = get_shape(query)
    scaled_query = query * HEAD_WIDTH**-0.5
    attended = tf.map_fn(
        lambda head: tf.nn.softmax(tf.matmul(head[0], head[1], transpose_b=True)) @ head[2],
        [tf.reshape(x, [-1, *shape[2:]]) for x in (scaled_query, key, value)],
        fn_output_signature=query.dtype,
        parallel_iterations=2,
    )
    return tf.reshape(attended, shape)
