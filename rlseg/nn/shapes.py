"""Helpers for code that handles both static training shapes and dynamic inference shapes."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

Size: TypeAlias = Any  # an int while training, a scalar tensor in inference


def get_shape(x: tf.Tensor) -> list[Size]:
    """Returns each dimension of `x`: an int if it is static, and otherwise a scalar tensor."""
    if x.shape.is_fully_defined():
        return x.shape.as_list()
    # Indexing would add four operations for each axis, which slows tracing and ONNX conversion.
    dynamic_sizes = tf.unstack(tf.shape(x))
    return [dynamic_sizes[axis] if size is None else size for axis, size in enumerate(x.shape)]


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def fold_constants(build: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Decorates `build` to run eagerly if its arguments are static, which keeps it out of the graph."""

    @functools.lru_cache(maxsize=256)
    def compute_cached(*arguments: Any) -> Any:
        with tf.init_scope():
            return build(*arguments).numpy()

    @functools.wraps(build)
    def build_or_fold(*arguments: Any) -> tf.Tensor:
        if any(map(tf.is_tensor, arguments)):
            return build(*arguments)
        return tf.constant(compute_cached(*arguments))

    return build_or_fold
