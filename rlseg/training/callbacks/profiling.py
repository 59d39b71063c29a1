"""Profiles selected steps, for TensorBoard's Profile tab."""

import contextlib
import logging
from pathlib import Path

import gin
import tensorflow as tf

from rlseg.runs.checkpoints import TrainState
from rlseg.training.callbacks.base import Callback, StepEvent
from rlseg.utils.errors import check_argument
from rlseg.utils.files import atomic_write
from rlseg.utils.memory_files import create_memory_directory, pop_files

logger = logging.getLogger(__name__)


@gin.configurable("Profiler", denylist=["output_directory"])
class ProfilingCallback(Callback):
    """Records a profile. It must come last in the callbacks, so that it covers only the steps.

    Args:
        output_directory: The run's TensorBoard directory.
        steps: The first and the last step to record. Step 1 includes tracing.
    """

    def __init__(self, output_directory: Path, steps: tuple[int, int] | None = None) -> None:
        check_argument(
            steps is None
            or ([type(step) for step in steps] == [int, int] and 0 < steps[0] <= steps[1]),
            f"PROFILE_STEPS must be (first, last), such as (10, 12), not {steps!r}.",
        )
        self.output_directory = output_directory
        self.steps = range(steps[0], steps[1] + 1) if steps else range(0)
        self._memory_directory: str | None = None
        self._step_trace = contextlib.ExitStack()

    def on_step_begin(self, state: TrainState, progress: float) -> None:
        if state.step + 1 not in self.steps:
            return
        if self._memory_directory is None:
            self._memory_directory = create_memory_directory()
            tf.profiler.experimental.start(self._memory_directory)
        trace = tf.profiler.experimental.Trace("train", step_num=state.step + 1, _r=1)
        self._step_trace.enter_context(trace)

    def on_step_end(self, state: TrainState, event: StepEvent) -> None:
        self._step_trace.close()
        if state.step + 1 not in self.steps:
            self.close()

    def close(self) -> None:
        self._step_trace.close()
        if self._memory_directory is None:
            return
        tf.profiler.experimental.stop()
        for name, contents in pop_files(self._memory_directory).items():
            with atomic_write(self.output_directory / name) as staged_path:
                staged_path.write_bytes(contents)
        self._memory_directory = None
        logger.info(
            f"Wrote a profile to {self.output_directory}. TensorBoard shows it after "
            "`pip install xprof`."
        )
