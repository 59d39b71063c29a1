"""Draws a validation curve within a fraction of the run's time."""

import time
from dataclasses import dataclass

import gin
import numpy as np

from rlseg.evaluation import metrics
from rlseg.runs.checkpoints import TrainState
from rlseg.training.callbacks.base import Callback
from rlseg.training.callbacks.validation import ValidationCallback
from rlseg.utils.errors import check_argument

MIN_CHECK_SECONDS = 1
_MIN_IMAGE_COUNT = 3


@gin.configurable("SpotChecks")
@dataclass(frozen=True)
class SubsetValidationConfig:
    """Spaces validations evenly through a run, on as many images as there is time for.

    Attributes:
        time_share: The fraction of the run's time that they may take together. 0 disables them.
        count: The number of validations.
    """

    time_share: float = 0.0
    count: int = 5

    def __post_init__(self) -> None:
        check_argument(
            0 <= self.time_share < 1,
            f"SpotChecks.time_share must be from 0 to 1, not {self.time_share}.",
        )


class SubsetValidationCallback(Callback):
    """Scores one fixed subset that covers every class, and caches its frozen features.

    Args:
        config: The number of checks and their time.
        validation: Validates instead, if the subset is the whole split.
        class_presence: Boolean [validation pairs, classes].
    """

    def __init__(
        self,
        config: SubsetValidationConfig,
        validation: ValidationCallback,
        class_presence: np.ndarray,
    ) -> None:
        self.config = config
        self.validation = validation
        self.validator = validation.validator
        self.pairs = [self.validator.pairs[i] for i in order_by_class_coverage(class_presence)]
        self._image_count: int | None = None
        self._period_index: int | None = None

    def on_step_begin(self, state: TrainState, progress: float) -> None:
        previous_index = self._period_index
        self._period_index = int(progress * (self.config.count + 1))
        if previous_index in (None, self._period_index):
            return
        check_seconds = self.config.time_share * state.seconds / progress / self.config.count
        if self._image_count is None and check_seconds >= MIN_CHECK_SECONDS:
            check_count = self.config.count + 1 - self._period_index
            image_count = self.estimate_image_count(check_seconds * check_count, check_count)
            self._image_count = self.validator.devices.broadcast_value(image_count)
            self.validator.cache_features(self.pairs[: self._image_count])
        if self._image_count == len(self.pairs):
            self.validation.validate(state)
        elif self._image_count:
            self._validate_subset(state)

    def estimate_image_count(self, total_seconds: float, check_count: int) -> int:
        """Returns how many images `check_count` checks can score in `total_seconds`."""
        trial_pairs = self.pairs[: 2 * self.validator.devices.replica_count]
        self.validator.count_confusions(self.pairs[-1:])  # traces the network
        self.validator.cache_features(trial_pairs)
        durations = []
        for _ in range(2):
            start_time = time.monotonic()
            self.validator.count_confusions(trial_pairs)
            durations.append((time.monotonic() - start_time) / len(trial_pairs))
        first_seconds, cached_seconds = durations
        image_count = int(total_seconds / (first_seconds + (check_count - 1) * cached_seconds))
        if image_count >= len(self.pairs):
            return len(self.pairs)
        image_count = min(image_count, self.validator.count_cacheable_images())
        return image_count if image_count >= _MIN_IMAGE_COUNT else 0

    def _validate_subset(self, state: TrainState) -> None:
        checkpointing = self.validation.checkpointing
        checkpointing.prepare_weights(state)
        counts = self.validator.count_confusions(self.pairs[: self._image_count])[-1]
        self.validation.labels.check_unchanged()
        # A class without labels in the subset would count as 0 for a single false positive.
        class_ious = metrics.class_iou(counts)[counts.any(1)]
        scores = {
            "miou": float(class_ious.mean()) if class_ious.size else 0.0,
            "pixel_accuracy": metrics.pixel_accuracy(counts),
            "images": self._image_count,
        }
        if checkpointing.logging_callback:
            checkpointing.logging_callback.log_subset_validation(state, scores)


def order_by_class_coverage(class_presence: np.ndarray) -> list[int]:
    """Orders the rows of boolean [images, classes], so that every prefix covers the classes evenly."""
    shuffled = np.random.default_rng(0).permutation(len(class_presence))
    queues = [iter(shuffled[column].tolist()) for column in class_presence[shuffled].T]
    coverage = np.zeros(len(queues))
    order: dict[int, None] = {}
    while np.isfinite(coverage).any():
        class_index = int(coverage.argmin())
        index = next((index for index in queues[class_index] if index not in order), None)
        if index is None:
            coverage[class_index] = np.inf
        else:
            order[index] = None
            coverage += class_presence[index]
    return list(order | dict.fromkeys(shuffled.tolist()))
