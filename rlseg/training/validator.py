"""Scores the model that is training, with each image on exactly one device of one worker."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from rlseg.data.labels.classes import Classes
from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.evaluation import metrics
from rlseg.evaluation.evaluator import Evaluator, Observer, ScoredImage
from rlseg.inference.predictor import InferenceConfig, Predictor
from rlseg.model import Model
from rlseg.training.devices import Devices
from rlseg.utils.sampling import sample_evenly
from rlseg.visualization.drawing import draw_contact_sheet, draw_rollout

_ROLLOUT_IMAGE_COUNT = 4
_MAX_CACHE_BYTES = 10**9


class RolloutImages:
    """Draws the rollouts of a few of `pairs` while they are scored."""

    def __init__(self, pairs: Sequence[Pair], classes: Classes) -> None:
        self._classes = classes
        self._pairs = sample_evenly(pairs, _ROLLOUT_IMAGE_COUNT)
        self._images: dict[Pair, Image.Image] = {}

    def add_image(self, scored: ScoredImage) -> None:
        if scored.pair in self._pairs:
            image = draw_rollout(scored.image, scored.labels, scored.prediction, self._classes)
            self._images[scored.pair] = image

    def draw_sheet(self) -> Image.Image | None:
        return (
            draw_contact_sheet([self._images[pair] for pair in self._pairs], 1)
            if self._images
            else None
        )


class Validator:
    """Distributes the evaluator over the workers and their devices."""

    def __init__(
        self,
        model: Model,
        inference_config: InferenceConfig,
        pairs: Sequence[Pair],
        reader: SampleReader,
        devices: Devices,
    ) -> None:
        self.model = model
        self.inference_config = inference_config
        self.pairs = pairs
        self.reader = reader
        self.devices = devices

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        """This worker's evaluator."""
        return Evaluator(self.predictors, self.reader)

    @functools.cached_property
    def predictors(self) -> list[Predictor]:
        """One for each local device, which reads that device's copy of the weights."""
        predictors = [
            Predictor(self.model, self.inference_config, device)
            for device in self.devices.local_names
        ]
        for predictor, device in zip(predictors, self.devices.local_names, strict=True):
            predictor.trace_network(functools.partial(self.devices.trace_on_device, device))
        return predictors

    def validate(self) -> tuple[dict[str, Any], Image.Image | None]:
        """Returns the scores of the whole split, and an image of a few rollouts."""
        images = RolloutImages(self._get_shard(self.pairs), self.reader.classes)
        counts = self.count_confusions(self.pairs, [images.add_image])
        scores = metrics.compute_scores(counts, self.reader.classes.names)
        return scores | {"images": len(self.pairs)}, images.draw_sheet()

    def count_confusions(
        self, pairs: Sequence[Pair], observers: Sequence[Observer] = ()
    ) -> np.ndarray:
        """Returns `Evaluator.count_confusions`, summed over all workers."""
        counts = self.evaluator.count_confusions(self._get_shard(pairs), observers)
        return self.devices.sum_over_workers(counts)

    def cache_features(self, pairs: Sequence[Pair]) -> None:
        """Keeps the frozen features of `pairs` once they are computed, as far as they fit."""
        cache = self.evaluator.feature_cache
        cached_pairs = pairs[: self.count_cacheable_images()]
        self.evaluator.feature_cache = {pair: cache.get(pair, []) for pair in cached_pairs}

    def count_cacheable_images(self) -> int:
        """Estimates how many images' features fit in the cache, from those that it holds."""
        sizes = [
            sum(x.shape.num_elements() * x.dtype.size for maps in windows for x in maps)
            for windows in self.evaluator.feature_cache.values()
        ]
        return _MAX_CACHE_BYTES // max([*sizes, 1])

    def _get_shard(self, pairs: Sequence[Pair]) -> Sequence[Pair]:
        return pairs[self.devices.worker_index :: self.devices.worker_count]
