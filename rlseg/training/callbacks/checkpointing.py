"""Saves checkpoints, and deletes the old ones."""

import time
from collections.abc import Mapping

import tensorflow as tf

from rlseg.data.label_watcher import LabelWatcher
from rlseg.runs.checkpoints import TrainState
from rlseg.runs.directory import RunDirectory
from rlseg.training.callbacks.base import Callback, LoopConfig, is_due
from rlseg.training.callbacks.calibration import Calibrator
from rlseg.training.callbacks.logging import LoggingCallback


class CheckpointCallback(Callback):
    """Saves every `config.checkpoint_every` steps, and when training ends.

    Every worker calibrates. Only the chief, which has the `logging_callback`, writes.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        variables: Mapping[str, tf.Variable],
        config: LoopConfig,
        calibrator: Calibrator | None,
        training_labels: LabelWatcher,
        logging_callback: LoggingCallback | None,
    ) -> None:
        self.run_directory = run_directory
        self.variables = variables
        self.config = config
        self.calibrator = calibrator
        self.training_labels = training_labels
        self.logging_callback = logging_callback
        self._saved_step: int | None = None

    def on_step_begin(self, state: TrainState, progress: float) -> None:
        if is_due(state.step, self.config.checkpoint_every):
            self.save_checkpoint(state)

    def on_train_end(self, state: TrainState) -> None:
        self.save_checkpoint(state)

    def prepare_weights(self, state: TrainState) -> None:
        """Checks that the weights trained on unchanged labels, and calibrates them for inference."""
        self.training_labels.check_unchanged()
        if self.calibrator:
            self.calibrator.calibrate(state.step)

    def save_checkpoint(self, state: TrainState) -> None:
        if state.step == self._saved_step:
            return
        start_time = time.monotonic()
        self.prepare_weights(state)
        if self.logging_callback:
            arrays = {name: variable.numpy() for name, variable in self.variables.items()}
            self.run_directory.checkpoints.save(state, arrays)
            self.run_directory.checkpoints.prune(
                self.config.keep_checkpoints, self.run_directory.find_best_step()
            )
            seconds = time.monotonic() - start_time
            self.logging_callback.record_value("speed/checkpoint_seconds", seconds)
        self._saved_step = state.step
