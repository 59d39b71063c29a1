"""Caches a frozen network's features for the views that the training stream repeats.

The cache is in this process's memory and keyed by view ID, so it is never stale.
"""

import contextlib
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import gin
import tensorflow as tf

from rlseg.data.pipeline import Batch
from rlseg.inference.concurrency import supports_concurrent_calls
from rlseg.training.devices import Devices
from rlseg.utils.errors import check_integer
from rlseg.utils.threads import map_with_prefetch

MAX_CONCURRENT_CALLS = 2  # on a device that supports concurrent calls
FeatureMaps = Sequence[tf.Tensor]
Network = Callable[[tf.Tensor], list[FeatureMaps]]


@gin.configurable(allowlist=["gigabytes", "device_gigabytes", "batch_size"])
class FeatureCache:
    """Sets each batch's `field` to `network(images)`, and evicts the oldest views first.

    Args:
        field: The name of the `Batch` field to set.
        network: Maps images [batch, height, width, 3] to feature maps.
        devices: The devices that run `network`.
        xla: Whether to compile `network` with XLA.
        max_view_count: The number of views that the stream can still repeat.
        gigabytes: The maximum size of the cache. An evicted view is recomputed.
        device_gigabytes: The cache stays in device memory if it needs at most this on each device.
        batch_size: The number of views in each call of `network`.
    """

    def __init__(
        self,
        field: str,
        network: Callable[[tf.Tensor], FeatureMaps],
        devices: Devices,
        xla: bool,
        max_view_count: int,
        gigabytes: float = 3.0,
        device_gigabytes: float = 2.5,
        batch_size: int = 4,
    ) -> None:
        check_integer("FeatureCache.batch_size", batch_size, 1)
        self.field = field
        self.network = network
        self.devices = devices
        self.xla = xla
        self.max_view_count = max_view_count
        self.max_bytes = gigabytes * 1e9
        self.batch_size = batch_size
        self.max_device_bytes = device_gigabytes * 1e9 * len(devices.local_names)
        self.entries: OrderedDict[int, FeatureMaps] = OrderedDict()
        self._traced: dict[str, Network] = {}

    def attach_features(self, batches: Sequence[Batch]) -> list[Batch]:
        """Returns `batches` with features. Their new views are grouped, to fill the network's calls."""
        shards = [self.devices.strategy.experimental_local_results(batch) for batch in batches]
        view_ids = [[shard.views.numpy().tolist() for shard in batch] for batch in shards]
        self._compute_features(
            {
                view: shard.images[index]
                for batch_shards, batch_view_ids in zip(shards, view_ids, strict=True)
                for shard, views in zip(batch_shards, batch_view_ids, strict=True)
                for index, view in enumerate(views)
                if view not in self.entries
            }
        )
        results = list(map(self._assemble_batch, shards, view_ids))
        capacity = self._compute_capacity(next(iter(self.entries.values())))
        while len(self.entries) > capacity:
            self.entries.popitem(last=False)
        return results

    def _compute_features(self, images: dict[int, tf.Tensor]) -> None:
        views = list(images)
        batch_size = self.batch_size
        device_names = self.devices.local_names
        # Rounding depends on the batch size and the index in it, so each view has a fixed index.
        views_by_index = (
            [view for view in views if view % batch_size == index] for index in range(batch_size)
        )
        calls = list(itertools.zip_longest(*views_by_index))
        call_devices = [device_names[index % len(device_names)] for index in range(len(calls))]
        networks = [self._trace_network(device, images[views[0]]) for device in call_devices]

        def run_network(call: tuple[int, ...], device: str, network: Network) -> list[FeatureMaps]:
            with tf.device(device):
                return network(tf.stack([images.get(view, images[views[0]]) for view in call]))

        with contextlib.ExitStack() as stack:
            executors = {
                device: stack.enter_context(_create_executor(device)) for device in device_names
            }
            futures = [
                executors[device].submit(run_network, call, device, network)
                for call, device, network in zip(calls, call_devices, networks, strict=True)
            ]
            for call, future in zip(calls, futures, strict=True):
                features = zip(call, future.result(), strict=True)
                self.entries.update((view, maps) for view, maps in features if view in images)
        if not views:
            return
        # Offloading comes last, because a copy to the host blocks until its device is done.
        maps = self.entries[views[0]]
        if self._compute_capacity(maps) * _count_bytes(maps) > self.max_device_bytes:
            with tf.device("CPU:0"):
                self.entries.update(
                    {view: [*map(tf.identity, self.entries[view])] for view in views}
                )

    def _trace_network(self, device: str, image: tf.Tensor) -> Network:
        def compute_per_view(images: tf.Tensor) -> list[FeatureMaps]:
            # Cast immediately, so that new and cached views have identical features.
            maps = (tf.unstack(tf.cast(x, tf.float16)) for x in self.network(images))
            return list(zip(*maps, strict=True))

        if device not in self._traced:
            spec = tf.TensorSpec([self.batch_size, *image.shape], image.dtype)
            self._traced[device] = self.devices.trace_on_device(
                device, compute_per_view, spec, xla=self.xla
            )
        return self._traced[device]

    def _assemble_batch(self, shards: Sequence[Batch], view_ids: list[list[int]]) -> Batch:
        results = []
        for shard, views, device in zip(shards, view_ids, self.devices.local_names, strict=True):
            with tf.device(device):
                maps = map(tf.stack, zip(*(self.entries[view] for view in views), strict=True))
                results.append(shard._replace(**{self.field: tuple(maps)}))
        return self.devices.strategy.experimental_distribute_values_from_function(
            lambda context: results[context.replica_id_in_sync_group % len(results)]
        )

    def _compute_capacity(self, maps: FeatureMaps) -> float:
        return min(self.max_view_count, self.max_bytes / _count_bytes(maps))


def prefetch_features(
    batches: Iterator[Batch], caches: Sequence[FeatureCache], new_views_per_batch: float
) -> Iterator[Batch]:
    """Yields the batches with their features. On a single device, the next few are prefetched.

    Args:
        batches: An infinite iterator of distributed batches.
        caches: One cache for each field to set.
        new_views_per_batch: The mean number of uncached views in one device's batch.
    """

    def attach_features(group: list[Batch]) -> list[Batch]:
        for cache in caches:
            group = cache.attach_features(group)
        return group

    if not caches:
        yield from batches
    group_size = math.ceil(MAX_CONCURRENT_CALLS * caches[0].batch_size / new_views_per_batch)
    groups = iter(lambda: [next(batches) for _ in range(group_size)], None)
    # The consumer also runs eager operations on every device, in tracing and in validation.
    can_prefetch = all(map(supports_concurrent_calls, caches[0].devices.local_names))
    results = (
        map_with_prefetch(attach_features, groups, prefetch_count=1)
        if can_prefetch
        else map(attach_features, groups)
    )
    for group in results:
        yield from group


def _create_executor(device: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_CONCURRENT_CALLS if supports_concurrent_calls(device) else 1)


def _count_bytes(maps: FeatureMaps) -> int:
    return sum(x.shape.num_elements() * x.dtype.size for x in maps)
