"""Divides the CPU cores among concurrent computations."""

import contextlib

import gin
import tensorflow as tf

from rlseg.utils.errors import check_integer
from rlseg.utils.threads import count_usable_cores


@gin.configurable
def divide_cores(streams: int = 1) -> None:
    """Limits TensorFlow's intra-op parallelism for the rest of the process, if there is no GPU.

    Small operations parallelize poorly, so a step and the encoding of the next views have a higher
    total throughput on separate cores.

    Args:
        streams: The number of concurrent computations. Each operation uses 1 / `streams` of the cores.
    """
    check_integer("divide_cores.streams", streams, 1)
    if streams > 1 and not tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # raised if TensorFlow is already initialized
            tf.config.threading.set_intra_op_parallelism_threads(
                max(count_usable_cores() // streams, 1)
            )
