"""Concurrent inference on several images, for models that leave cores idle on one image."""

from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from rlseg.utils.threads import Item, Output, count_usable_cores, map_with_prefetch


def supports_concurrent_calls(device: str | None) -> bool:
    """Returns whether several threads may run eager operations on `device` (None is the default).

    On a logical device other than the first, TensorFlow can swap the inputs of concurrent calls.
    """
    return not tf.DeviceSpec.from_string(device or "").device_index


def map_concurrently(
    function: Callable[[Item], Output], items: Iterable[Item], device: str | None = None
) -> Iterator[Output]:
    """Maps `function` over `items` in order, with as many concurrent calls as the cores allow.

    Args:
        function: Called once for each item.
        items: The inputs, which are consumed lazily.
        device: Where `function` runs. Unless it supports concurrent calls, only the calling
            thread is used.
    """
    if not supports_concurrent_calls(device):
        return map(function, items)
    threads_per_call = (
        tf.config.threading.get_intra_op_parallelism_threads() or count_usable_cores()
    )
    # Each logical device already has a calling thread.
    device_count = len(tf.config.list_logical_devices("CPU"))
    thread_count = count_usable_cores() // threads_per_call // device_count
    if thread_count <= 1:
        return map(function, items)
    return map_with_prefetch(function, items, thread_count, thread_count)
