"""The training loop. It only steps: logging, checkpoints and validation are callbacks."""

import contextlib
import logging
import time
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import tensorflow as tf

from rlseg.data.pipeline import Batch, build_training_dataset
from rlseg.data.stream import TrainingStream
from rlseg.runs.checkpoints import TrainState
from rlseg.training.callbacks.base import Callback, StepEvent
from rlseg.training.devices import Devices
from rlseg.training.feature_cache import FeatureCache, prefetch_features
from rlseg.training.interrupts import TrainingInterrupted, capture_stop_signals
from rlseg.training.loss_scaler import LossScaler
from rlseg.training.schedules import Schedule
from rlseg.training.train_step import TrainStep

logger = logging.getLogger(__name__)

_SIGNAL_COUNT = 32


class Trainer:
    """Applies `step` to the batches of `stream` until `schedule` ends."""

    def __init__(
        self,
        step: TrainStep,
        stream: TrainingStream,
        schedule: Schedule,
        devices: Devices,
        caches: Sequence[FeatureCache],
        callbacks: Sequence[Callback],
        max_nonfinite_steps: int,
    ) -> None:
        self.step = step
        self.stream = stream
        self.schedule = schedule
        self.devices = devices
        self.caches = caches
        self.callbacks = callbacks
        self.max_nonfinite_steps = max_nonfinite_steps

    def run(self, state: TrainState) -> None:
        """Trains from `state`, and updates it.

        Raises:
            TrainingInterrupted: If a signal arrived before the schedule's end. `on_train_end` has run.
        """
        if not state.step:
            state.seconds = 0.0
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                stack.callback(callback.close)
                callback.on_train_begin(state)
            batches = stack.enter_context(contextlib.closing(self._iterate_batches(state.examples)))
            stop_signal = self._run_steps(
                state, batches, stack.enter_context(capture_stop_signals())
            )
            for callback in self.callbacks:
                callback.on_train_end(state)
            if stop_signal:
                logger.info(f"Stopped, and saved step {state.step}. The same command resumes it.")
                raise TrainingInterrupted(stop_signal)
            for callback in self.callbacks:
                callback.on_run_complete(state)

    def _iterate_batches(self, start_position: int) -> Generator[Batch, None, None]:
        devices = self.devices
        dataset = build_training_dataset(
            self.stream,
            start_position,
            devices.replica_count,
            devices.worker_count,
            devices.worker_index,
        )
        batches = iter(devices.strategy.distribute_datasets_from_function(lambda _: dataset))
        yield from prefetch_features(
            batches, self.caches, self.stream.batch_size / self.stream.reuse
        )

    def _run_steps(self, state: TrainState, batches: Iterator[Batch], signals: list[int]) -> int:
        """Returns the number of the signal that stopped training, or 0 at the schedule's end."""
        is_float16 = self.step.model.compute_config.dtype == tf.float16
        loss_scaler = LossScaler(state, is_float16, self.max_nonfinite_steps)
        clock_origin = None
        stop_signal = self._synchronize(state, clock_origin, signals)
        while not stop_signal and (progress := self._get_progress(state)) < 1:
            for callback in self.callbacks:
                callback.on_step_begin(state, progress)
            start_time = time.monotonic()
            step_batches = [next(batches) for _ in range(self.stream.accumulate)]
            wait_seconds = time.monotonic() - start_time
            self.stream.check_unreadable_count()
            learning_rate = self.schedule.compute_learning_rate(state.step, state.seconds)
            metrics = self.step(step_batches, learning_rate, state.step, state.loss_scale)
            state.examples += self.stream.get_global_batch_size(self.devices.replica_count)
            # The clock starts after the first step, so that compilation is not counted.
            if clock_origin is None and metrics.applied:
                clock_origin = time.monotonic() - state.seconds
            stop_signal = self._synchronize(state, clock_origin, signals)
            if metrics.applied:
                state.step += 1
                loss_scaler.record_finite_step()
            else:
                loss_scaler.record_nonfinite_step(metrics)
            seconds = time.monotonic() - start_time
            event = StepEvent(metrics, self._get_progress(state), seconds, wait_seconds)
            for callback in self.callbacks:
                callback.on_step_end(state, event)
        return stop_signal

    def _synchronize(
        self, state: TrainState, clock_origin: float | None, signals: list[int]
    ) -> int:
        """Sets `state.seconds` to the chief's time, and returns any worker's signal number or 0."""
        seconds = state.seconds if clock_origin is None else time.monotonic() - clock_origin
        signal_flags = np.arange(_SIGNAL_COUNT) == (signals[0] if signals else -1)
        chief_seconds = seconds if self.devices.is_chief else 0.0
        totals = self.devices.sum_over_workers(np.array([chief_seconds, *signal_flags], np.float64))
        state.seconds = float(totals[0])
        return int(totals[1:].argmax())

    def _get_progress(self, state: TrainState) -> float:
        return self.schedule.compute_progress(state.step, state.seconds)
