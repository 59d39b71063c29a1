"""Prefetching tf.data pipelines for training crops and for full images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.data.stream import TrainingStream
from rlseg.utils.errors import UserError
from rlseg.utils.threads import count_usable_cores

# AUTOTUNE leaves cores idle here. The count is capped because the threads contend for the GIL.
_READER_THREAD_COUNT = min(count_usable_cores(), 16)


class Batch(NamedTuple):
    images: tf.Tensor  # uint8 [batch, height, width, 3]
    labels: tf.Tensor  # int16 [batch, height, width]
    keys: tf.Tensor  # int64 [batch]: the seed of each example's dropout and actions
    views: tf.Tensor  # int64 [batch]: examples with the same view index have the same image
    encoded: tuple[tf.Tensor, ...] = ()  # a frozen backbone's features, when they are cached
    teacher_outputs: tuple[tf.Tensor, ...] = ()  # empty unless the run has a teacher


def build_training_dataset(
    stream: TrainingStream, start: int, replicas: int, workers: int = 1, worker: int = 0
) -> tf.data.Dataset:
    """Returns one worker's infinite data set of per-device `Batch`es, in device order.

    Args:
        stream: The source of the examples.
        start: The stream position of the first example.
        replicas: The number of devices across all workers.
        workers: The number of workers.
        worker: The index of this worker.
    """
    shard_size = stream.batch_size * replicas // workers
    shape = stream.augmentation.shape

    def load_example(index: tf.Tensor) -> Batch:
        position = (
            start + (index // shard_size * workers + worker) * shard_size + index % shard_size
        )
        tensors = tf.numpy_function(
            stream.get_example, [position], (tf.uint8, tf.int16, tf.int64, tf.int64)
        )
        return Batch(*map(tf.ensure_shape, tensors, ([*shape, 3], shape, [], [])))

    examples = tf.data.Dataset.range(2**62).map(
        tf.autograph.experimental.do_not_convert(load_example),
        _READER_THREAD_COUNT,
        deterministic=True,
    )
    batches = examples.batch(stream.batch_size, drop_remainder=True)
    return _disable_autotune(batches.prefetch(stream.prefetch * replicas // workers))


def iterate_full_images(
    pairs: Sequence[Pair], reader: SampleReader, prefetch: int = 2
) -> Iterator[tuple[Path, np.ndarray, np.ndarray]]:
    """Yields (path, image, labels) for each pair in order. Raises UserError at an unreadable one."""
    errors: dict[int, UserError] = {}

    def load_example(index: int) -> tuple[np.ndarray, np.ndarray]:
        try:
            image, labels = reader.read_pair(pairs[index])
            return np.asarray(image), labels
        except UserError as error:  # deferred, because TensorFlow would wrap it in an OpError
            errors[int(index)] = error
            return np.zeros(0, np.uint8), np.zeros(0, np.int16)

    @tf.autograph.experimental.do_not_convert
    def load_in_graph(index: tf.Tensor) -> list[tf.Tensor]:
        return tf.numpy_function(load_example, [index], (tf.uint8, tf.int16))

    dataset = tf.data.Dataset.range(len(pairs)).map(load_in_graph, prefetch).prefetch(prefetch)
    for index, (image, labels) in enumerate(_disable_autotune(dataset).as_numpy_iterator()):
        if index in errors:
            raise errors[index]
        yield pairs[index].image, image, labels


def _disable_autotune(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Disables the autotuner, whose thread can miss the iterator's end and block for a minute."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
