"""Scores the whole validation split at intervals, and at the end."""

import time
from collections.abc import Callable
from typing import Any

from PIL import Image

from rlseg.data.label_watcher import LabelWatcher
from rlseg.runs.checkpoints import TrainState
from rlseg.training.callbacks.base import Callback, is_due
from rlseg.training.callbacks.checkpointing import CheckpointCallback
from rlseg.training.validator import Validator

ScoreFunction = Callable[[], tuple[dict[str, Any], Image.Image | None]]


class ValidationCallback(Callback):
    """Validates every `interval` steps.

    Args:
        validator: Scores the model that is training.
        checkpointing: Saves the weights before each validation, so that a kill loses nothing.
        score_pretrained: Returns the pretrained network's own mIoU, if it has one for these classes.
        interval: In steps.
    """

    def __init__(
        self,
        validator: Validator,
        checkpointing: CheckpointCallback,
        score_pretrained: Callable[[], float | None],
        interval: int,
    ) -> None:
        self.validator = validator
        self.checkpointing = checkpointing
        self.score_pretrained = score_pretrained
        self.interval = interval
        self.labels = LabelWatcher(validator.pairs, validator.reader)
        self._last_result: dict[str, Any] = {}

    def on_train_begin(self, state: TrainState) -> None:
        devices = self.validator.devices
        logged = self.checkpointing.run_directory.read_validations() if devices.is_chief else []
        self._last_result = devices.broadcast_value(logged[-1] if logged else {})

    def on_step_begin(self, state: TrainState, progress: float) -> None:
        if is_due(state.step, self.interval):
            self.validate(state)

    def on_run_complete(self, state: TrainState) -> None:
        self.validate(state)

    def validate(self, state: TrainState, compute_scores: ScoreFunction | None = None) -> None:
        """Scores and logs the current step, unless it has been validated.

        Args:
            state: The trainer's state.
            compute_scores: Replaces `validator.validate`.
        """
        last_result = self._last_result
        if last_result.get("step") == state.step:
            return
        self.checkpointing.save_checkpoint(state)
        baseline = last_result.get("pretrained_miou") if last_result else self.score_pretrained()
        start_time = time.monotonic()
        scores, image = (compute_scores or self.validator.validate)()
        self.labels.check_unchanged()
        scores["validation_seconds"] = time.monotonic() - start_time
        self._last_result = {"step": state.step, "pretrained_miou": baseline}
        if logging_callback := self.checkpointing.logging_callback:
            logging_callback.log_validation(state, scores | self._last_result, image)
