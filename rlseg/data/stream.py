"""The infinite stream of training examples.

An example depends only on the seed and on its position in the stream, so a run can resume at any
position and shard the stream across any number of devices.
"""

import functools
import logging
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from rlseg.data.augmentation import Augmentation
from rlseg.data.label_values import IGNORED, PADDING
from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.utils.errors import UserError, check_argument, check_integer, format_list

logger = logging.getLogger(__name__)

_BYTES_PER_PIXEL = 6  # 4 for a Pillow RGB pixel, 2 for an int16 label


@gin.configurable(denylist=["pairs", "reader", "class_presence", "unlabelled"])
class TrainingStream:
    """Generates the example at any position of the stream.

    Args:
        pairs: The labelled training examples.
        reader: Decodes the files.
        class_presence: bool [pairs, classes], the classes in each pair, for `rare_share`.
        unlabelled: Images whose pixels are all IGNORED. They form at most half of the stream.
        augmentation: Samples the crops. None uses `Augmentation()`.
        batch_size: Examples per device. None lets training select it for its devices.
        accumulate: Batches per device in one update.
        prefetch: Batches to prefetch per device.
        unreadable_share: The fraction of files that may be skipped because they are unreadable.
        reuse: Examples per new augmented view. The others repeat a recent view, whose frozen
            features are cached. None lets training select it for its devices.
        pool: The number of recent views from which repeats are sampled.
        rare_share: The threshold of repeat factor sampling (Gupta et al., LVIS, 2019). Images of a
            class that occurs in a smaller fraction f are oversampled by sqrt(rare_share / f).
        shrink_first: Whether to cache decoded, downscaled images instead of decoding for each crop.
        gigabytes: The memory limit of that image cache, and separately of the view cache.
        seed: Seeds the order, the augmentation and each example's key.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        reader: SampleReader,
        class_presence: np.ndarray | None = None,
        unlabelled: Sequence[Path] = (),
        *,
        augmentation: Augmentation | None = None,
        batch_size: int | None = 2,
        accumulate: int = 1,
        prefetch: int = 28,
        unreadable_share: float = 0.01,
        reuse: int | None = 1,
        pool: int = 2000,
        rare_share: float = 0.0,
        shrink_first: bool = False,
        gigabytes: float = 1.5,
        seed: int = 0,
    ) -> None:
        batch_size = 1 if batch_size is None else batch_size
        reuse = 1 if reuse is None else reuse
        check_integer("BATCH_SIZE", batch_size, 1)
        check_integer("ACCUMULATE", accumulate, 1)
        check_integer("SEED", seed, 0)
        check_integer("TrainingStream.reuse", reuse, 1)
        check_integer("TrainingStream.pool", pool, 1)
        self.sources: list[Pair | Path] = [*pairs, *unlabelled]
        self.reader = reader
        self.seed = seed
        self.reuse = reuse
        self.pool = pool
        self.repeat_factors = np.ones(len(pairs))
        if rare_share and class_presence is not None:
            class_factors = np.sqrt(rare_share / np.maximum(class_presence.mean(0), 1e-9))
            self.repeat_factors = (class_presence * class_factors).max(1, initial=1)
        unlabelled_factor = min(self.repeat_factors.sum() / max(len(unlabelled), 1), 1)
        self.repeat_factors = np.append(
            self.repeat_factors, np.full(len(unlabelled), unlabelled_factor)
        )
        self._get_epoch_order = functools.lru_cache(maxsize=8)(self._sample_epoch_order)
        self.augmentation = augmentation or Augmentation()
        self.batch_size = batch_size
        self.accumulate = accumulate
        self.prefetch = prefetch
        self.unreadable: dict[Pair | Path, str] = {}
        file_count = len(self.sources)
        self._max_unreadable = max(int(unreadable_share * file_count), min(file_count - 1, 1))
        self._lock = threading.Lock()
        self.shrink_first = shrink_first
        view_bytes = _BYTES_PER_PIXEL * math.prod(self.augmentation.shape)
        max_views = min(pool + prefetch, gigabytes * 1e9 / view_bytes) if reuse > 1 else 0
        self.get_view = _memoize(self._create_view, LRUCache(max_views))
        source_cache: LRUCache = LRUCache(
            gigabytes * 1e9 if shrink_first else 0, _count_source_bytes
        )
        self._get_source = _memoize(self._read_source, source_cache)

    def get_global_batch_size(self, replicas: int) -> int:
        """Returns the number of examples in one update across `replicas` devices."""
        return self.batch_size * self.accumulate * replicas

    def get_example(self, position: int) -> tuple[np.ndarray, np.ndarray, np.int64, np.int64]:
        """Returns the image, labels, RNG key and view index at `position`, as in `Batch`."""
        rng = np.random.default_rng([self.seed, 1, int(position)])
        view_index, repeat_index = divmod(int(position), self.reuse)
        if repeat_index:
            view_index -= int(rng.integers(min(view_index + 1, self.pool)))
        image, labels = self.get_view(view_index)
        return image, labels, np.int64(rng.integers(2**63)), np.int64(view_index)

    def _create_view(self, view_index: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, offset = divmod(view_index, len(self.sources))
        source = self.sources[self._get_epoch_order(epoch)[offset]]
        try:
            rng = np.random.default_rng([self.seed, 2, view_index])
            image, labels = self._get_source(source)
            return self.augmentation(image, labels, rng)
        except UserError as error:
            with self._lock:
                if source not in self.unreadable:
                    logger.info(f"Skipping a training pair: {error}")
                    self.unreadable[source] = str(error)
            return self.augmentation.create_padding_crop()

    def _read_source(self, source: Pair | Path) -> tuple[Image.Image, np.ndarray]:
        if isinstance(source, Pair):
            image, labels = self.reader.read_pair(source)
        else:
            rgb, valid_mask = self.reader.read_page(source)
            image = Image.fromarray(rgb)
            labels = np.full((image.height, image.width), IGNORED, np.int16)
            if valid_mask is not None:
                labels[~valid_mask] = PADDING  # IGNORED pixels would still imitate the teacher
        if self.shrink_first:
            return self.augmentation.downscale_source(image, labels)
        return image, labels

    def _sample_epoch_order(self, epoch: int) -> np.ndarray:
        """Uses systematic sampling, so that equal `repeat_factors` yield each source once."""
        rng = np.random.default_rng([self.seed, 0, epoch])
        cumulative = self.repeat_factors.cumsum()
        order = rng.permutation(len(cumulative))
        points = (order + rng.uniform(0.01, 0.99)) * cumulative[-1] / len(cumulative)
        return np.searchsorted(cumulative, points)

    def check_unreadable_count(self) -> None:
        """Raises UserError if more files were skipped than `unreadable_share` allows."""
        with self._lock:
            problems = list(self.unreadable.values())
        check_argument(
            len(problems) <= self._max_unreadable,
            f"{len(problems)} training pairs have become unreadable, more than "
            "TrainingStream.unreadable_share allows. Fix these files, then rerun the command."
            f"{format_list(problems)}",
        )


def _memoize(function: Callable[..., Any], cache: LRUCache) -> Callable[..., Any]:
    """Caches `function`. Concurrent calls with equal arguments wait for a single computation."""
    return cached(cache, condition=threading.Condition())(function)


def _count_source_bytes(source: tuple[Image.Image, np.ndarray]) -> int:
    return _BYTES_PER_PIXEL * source[1].size
