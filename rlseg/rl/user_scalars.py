"""Collects the `tf.summary.scalar` calls that a reward, policy, refiner or loss makes in training.

A summary operation cannot run under XLA, and each device would write its own value. So the values
leave the step as tensors, and are averaged over calls, devices and accumulated batches.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from rlseg.utils.errors import check_argument

MAX_SCALAR_COUNT = 64
_SUM_PREFIX = "user_scalar_sum/"
_COUNT_PREFIX = "user_scalar_count/"
_Records = list[tuple[str, tf.Tensor]]
_active_records = contextvars.ContextVar[_Records | None]("active_records", default=None)
_write_scalar = tf.summary.scalar


def _record_scalar(name: str, data: Any, *args: Any, **kwargs: Any) -> Any:
    records = _active_records.get()
    if records is None:
        return _write_scalar(name, data, *args, **kwargs)
    records.append((name, tf.stop_gradient(tf.reduce_mean(tf.cast(data, tf.float32)))))
    return True


# TensorFlow has no hook for this. Outside `capture_scalars`, calls go to its own function.
tf.summary.scalar = _record_scalar


@contextlib.contextmanager
def capture_scalars() -> Iterator[_Records]:
    """Yields a list that receives the (tag, value) of each call in this thread."""
    records: _Records = []
    token = _active_records.set(records)
    try:
        yield records
    finally:
        _active_records.reset(token)


class UserScalars:
    """Accumulates records in a tensor of fixed shape, which a `tf.while_loop` can carry."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}

    def pack(self, records: _Records) -> tf.Tensor:
        """Returns [MAX_SCALAR_COUNT, 2]: each tag's sum of values, and its number of records."""
        packed = tf.zeros([MAX_SCALAR_COUNT, 2])
        for tag, value in records:
            index = self._indices.setdefault(tag, len(self._indices))
            check_argument(
                index < MAX_SCALAR_COUNT,
                f"A training step can log {MAX_SCALAR_COUNT} scalars, and {tag!r} is one more.",
            )
            packed = tf.tensor_scatter_nd_add(packed, [[index]], [[value, 1.0]])
        return packed

    def unpack(self, packed: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns named sums that `compute_scalar_means` reads."""
        return {
            prefix + tag: packed[index, column]
            for tag, index in self._indices.items()
            for column, prefix in enumerate((_SUM_PREFIX, _COUNT_PREFIX))
        }


def compute_scalar_means(sums: Mapping[str, float]) -> dict[str, float]:
    tags = [name.removeprefix(_SUM_PREFIX) for name in sums if name.startswith(_SUM_PREFIX)]
    return {tag: sums[_SUM_PREFIX + tag] / sums[_COUNT_PREFIX + tag] for tag in tags}
