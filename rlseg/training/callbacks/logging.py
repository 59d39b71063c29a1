"""Writes the progress of training to the console, metrics.jsonl and TensorBoard."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from PIL import Image
from tqdm import tqdm

from rlseg.data.stream import TrainingStream
from rlseg.model import COMPONENT_NAMES, Model
from rlseg.runs import metrics_log
from rlseg.runs.checkpoints import TrainState
from rlseg.runs.directory import RunDirectory
from rlseg.runs.events import truncate_events
from rlseg.runs.tensorboard_writer import TensorBoardWriter
from rlseg.training.callbacks.base import Callback, StepEvent, is_due
from rlseg.utils.files import read_text
from rlseg.utils.logging import create_progress_bar
from rlseg.utils.memory import get_peak_memory_bytes

logger = logging.getLogger(__name__)


class LoggingCallback(Callback):
    """Logs the means of the steps' metrics every `interval` steps. Only the chief has one."""

    def __init__(
        self,
        run_directory: RunDirectory,
        model: Model,
        stream: TrainingStream,
        global_batch_size: int,
        interval: int,
    ) -> None:
        self.run_directory = run_directory
        self.model = model
        self.stream = stream
        self.global_batch_size = global_batch_size
        self.interval = interval
        self._pending_values: dict[str, list[float]] = defaultdict(list)
        self._first_step: tuple[float, float] | None = None  # its end time and progress
        self._progress_bar: tqdm | None = None

    def on_train_begin(self, state: TrainState) -> None:
        # The steps after the checkpoint are about to be repeated.
        last_step = state.step if self.run_directory.checkpoints.list_steps() else -1
        metrics_log.truncate_lines(self.run_directory.metrics_path, last_step)
        truncate_events(self.run_directory.tensorboard_directory, last_step)
        self._writer = TensorBoardWriter(self.run_directory.tensorboard_directory)
        self._writer.write_config(state.step, read_text(self.run_directory.config_path))
        self._writer.write_hparams(state.step, self.run_directory.read_hparams())
        self._progress_bar = create_progress_bar(
            total=1, bar_format="{percentage:3.0f}%|{bar}| {desc}"
        )

    def on_step_end(self, state: TrainState, event: StepEvent) -> None:
        metrics = event.metrics
        if not metrics.applied:
            return
        values = {
            **metrics.metrics,
            "loss/total": metrics.loss,
            **{f"loss/{name}": value for name, value in metrics.losses.items()},
            **{f"gradient_norm/{name}": norm for name, norm in metrics.gradient_norms.items()},
            **{f"learning_rate/{name}": rate for name, rate in metrics.learning_rates.items()},
            "speed/step_seconds": event.seconds,
            "speed/input_wait_seconds": event.input_wait_seconds,
        }
        for tag, value in values.items():
            self.record_value(tag, value)
        self._update_progress_bar(state, event)
        if is_due(state.step, self.interval):
            self._log_training(state)

    def on_train_end(self, state: TrainState) -> None:
        self._log_training(state)

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()

    def record_value(self, tag: str, value: float) -> None:
        """Adds a value to the mean that the next training line gives for `tag`."""
        self._pending_values[tag].append(value)

    def log_validation(
        self, state: TrainState, scores: dict[str, Any], image: Image.Image | None
    ) -> None:
        """Logs the scores of the whole validation split, and an image of example rollouts."""
        self._append_line(state, "val", {k: v for k, v in scores.items() if k != "class_iou"})
        self._writer.write_scores(state.step, scores)
        self._writer.write_snapshot(
            state.step, image, self.model.get_trainable_variables(*COMPONENT_NAMES)
        )
        details = " > ".join(f"{100 * value:.2f}" for value in scores["miou_by_step"])
        if scores["pretrained_miou"] is not None:
            details += f"; pretrained {100 * scores['pretrained_miou']:.2f}"
        logger.info(
            f"step {state.step}: validation mIoU {scores['miou']:.2%} (by rollout step {details}), "
            f"pixel accuracy {scores['pixel_accuracy']:.2%}"
        )

    def log_subset_validation(self, state: TrainState, scores: dict[str, Any]) -> None:
        """Logs the scores of a validation subset, which do not select the best checkpoint."""
        self._append_line(state, "val_sample", scores)
        self._writer.write_scalars(state.step, {"val/sample_miou": scores["miou"]})
        logger.info(
            f"step {state.step}: mIoU {scores['miou']:.2%} on {scores['images']} validation images"
        )

    def _update_progress_bar(self, state: TrainState, event: StepEvent) -> None:
        assert self._progress_bar is not None
        # The first step includes tracing, so the remaining time is estimated from the later ones.
        self._first_step = self._first_step or (time.monotonic(), event.progress)
        first_time, first_progress = self._first_step
        remaining_time = "?"
        if event.progress > first_progress:
            total_seconds = (time.monotonic() - first_time) / (event.progress - first_progress)
            remaining_time = tqdm.format_interval(total_seconds * (1 - event.progress))
        self._progress_bar.set_description_str(
            f"step {state.step}, loss {event.metrics.loss:.3f}, "
            f"{self.global_batch_size / event.seconds:.3g} images/s, {remaining_time} left",
            refresh=False,
        )
        self._progress_bar.update(event.progress - self._progress_bar.n)

    def _log_training(self, state: TrainState) -> None:
        if "loss/total" not in self._pending_values:
            return
        means = {tag: statistics.fmean(values) for tag, values in self._pending_values.items()}
        self._pending_values.clear()
        throughput = self.global_batch_size / means["speed/step_seconds"]
        unreadable_count = len(self.stream.unreadable)
        means["speed/images_per_second"] = throughput
        means["train/unreadable_files"] = unreadable_count
        means["speed/peak_memory_gb"] = get_peak_memory_bytes() / 1e9
        if tf.config.get_visible_devices("GPU"):
            peak_gpu_bytes = tf.config.experimental.get_memory_info("GPU:0")["peak"]
            means["speed/peak_gpu_memory_gb"] = peak_gpu_bytes / 1e9
        self._writer.write_scalars(state.step, means)
        line = {**means, "loss": means["loss/total"], "images_per_second": throughput}
        self._append_line(state, "train", line)
        fields = [
            f"loss {means['loss/total']:.3f} (classification {means['loss/classification']:.3f})",
            f"accuracy {means['train/accuracy']:.1%}",
        ]
        if "policy/adopted" in means and not self.model.has_budget:
            fields.append(f"adopts {means['policy/adopted']:.0%}")
        fields.append(f"{throughput:.3g} images/s")
        if unreadable_count:
            fields.append(f"{unreadable_count} unreadable")
        logger.info(f"step {state.step}: {', '.join(fields)}")

    def _append_line(self, state: TrainState, split: str, values: Mapping[str, Any]) -> None:
        header = {
            "step": state.step,
            "split": split,
            "seconds": round(state.seconds, 3),
            "time": round(time.time(), 3),
        }
        # The header comes first, and a user's scalar cannot replace its values.
        metrics_log.append_line(self.run_directory.metrics_path, {**header, **values, **header})
