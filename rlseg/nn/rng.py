"""Random draws that depend on the example alone, not on its batch or device."""

import zlib
from dataclasses import dataclass, replace

import tensorflow as tf

_PHILOX = 1


@dataclass(frozen=True)
class StatelessRng:
    """A counter-based random generator. Outside training, layers receive None instead.

    Attributes:
        keys: int64 [batch], one per example.
        step: The rollout step.
    """

    keys: tf.Tensor
    step: tf.Tensor | int = 0

    def with_step(self, step: tf.Tensor | int) -> "StatelessRng":
        return replace(self, step=step)

    def uniform(self, stream_name: str, shape: tf.TensorShape) -> tf.Tensor:
        """Returns values in [0, 1) of `shape` [batch, ...], determined by key, step and stream."""
        stream = tf.cast(self.step, tf.int64) * 2**32 + zlib.crc32(stream_name.encode())
        counter = tf.bitcast(tf.stack([tf.zeros_like(stream), stream]), tf.uint64)
        bits = [
            tf.raw_ops.StatelessRandomUniformFullIntV2(
                shape=shape[1:], key=key, counter=counter, alg=_PHILOX, dtype=tf.int32
            )
            for key in tf.unstack(tf.bitcast(self.keys, tf.uint64)[:, None])
        ]
        # XLA and TensorFlow draw the same bits, but convert them to floats differently.
        return tf.cast(tf.bitwise.bitwise_and(tf.stack(bits), 2**24 - 1), tf.float32) * 2.0**-24


def dropout(x: tf.Tensor, rate: float, rng: StatelessRng | None, stream_name: str) -> tf.Tensor:
    """Applies inverted dropout, unless `rng` is None."""
    if rng is None or rate == 0:
        return x
    return x * (tf.cast(rng.uniform(stream_name, x.shape) >= rate, x.dtype) * (1 / (1 - rate)))
