"""The scoring loop that validation, `evaluate` and exported models share."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlseg.data.pairs import Pair
from rlseg.data.pipeline import iterate_full_images
from rlseg.data.sample_reader import SampleReader
from rlseg.evaluation import metrics
from rlseg.inference.concurrency import map_concurrently
from rlseg.inference.predictor import WindowFeatures
from rlseg.utils.logging import create_progress_bar


class ImagePredictor(Protocol):
    """The part of `Predictor`'s interface that the evaluator uses."""

    device: str | None
    step_count: int

    def __call__(
        self, image: np.ndarray, every_step: bool, window_features: WindowFeatures | None
    ) -> Any:
        """Returns an object whose `labels_by_step` is [step_count + 1, height, width]."""


class ScoredImage(NamedTuple):
    """One pair with its prediction."""

    pair_index: int
    pair: Pair
    image: np.ndarray
    labels: np.ndarray
    prediction: Any
    counts: np.ndarray  # pixels, [rollout steps + 1, true class, predicted class]


Observer = Callable[[ScoredImage], None]


class Evaluator:
    """Predicts labelled images, each with one of `predictors`, and counts the confusions.

    Attributes:
        feature_cache: Frozen encoder features. Only pairs that are already keys are cached.
    """

    def __init__(self, predictors: Sequence[ImagePredictor], reader: SampleReader) -> None:
        self.predictors = predictors
        self.reader = reader
        self.feature_cache: dict[Pair, WindowFeatures] = {}

    def count_confusions(
        self, pairs: Sequence[Pair], observers: Sequence[Observer] = ()
    ) -> np.ndarray:
        """Returns pixel counts [rollout steps + 1, true class, predicted class].

        Args:
            pairs: The images to score.
            observers: Called with each image, one call at a time. With several predictors, the
                images arrive in any order.
        """
        class_count = len(self.reader.classes)
        totals = np.zeros((self.predictors[0].step_count + 1, class_count, class_count), np.int64)
        lock = threading.Lock()
        cancelled = threading.Event()
        progress_bar = create_progress_bar(desc="Scoring", total=len(pairs), unit="image")

        def score_shard(shard_index: int) -> None:
            predictor = self.predictors[shard_index]
            indices = range(shard_index, len(pairs), len(self.predictors))

            def score_image(example: tuple[int, tuple[Any, np.ndarray, np.ndarray]]) -> ScoredImage:
                index, (_, image, labels) = example
                prediction = predictor(image, True, self.feature_cache.get(pairs[index]))
                counts = [
                    metrics.confusion_matrix(labels, predicted, class_count)
                    for predicted in prediction.labels_by_step
                ]
                return ScoredImage(index, pairs[index], image, labels, prediction, np.stack(counts))

            images = iterate_full_images([pairs[index] for index in indices], self.reader)
            for scored in map_concurrently(
                score_image, zip(indices, images, strict=True), predictor.device
            ):
                if cancelled.is_set():
                    return
                with lock:
                    np.add(totals, scored.counts, out=totals)
                    for observer in observers:
                        observer(scored)
                    progress_bar.update()

        with progress_bar, ThreadPoolExecutor(len(self.predictors)) as executor:
            try:
                list(executor.map(score_shard, range(len(self.predictors))))
            finally:
                cancelled.set()  # so that Ctrl-C or an error does not wait for the remaining images
        return totals
