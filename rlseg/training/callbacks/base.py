"""The interface between the trainer and its callbacks, and the settings that schedule them."""

from dataclasses import dataclass
from typing import NamedTuple

import gin

from rlseg.runs.checkpoints import TrainState
from rlseg.training.train_step import StepMetrics
from rlseg.utils.errors import check_integer


@gin.configurable("Loop")
@dataclass(frozen=True)
class LoopConfig:
    """The intervals of the training loop, in steps. An interval of 0 means never.

    Attributes:
        log_every: The interval between log lines.
        validate_every: The interval between validations.
        checkpoint_every: The interval between checkpoints.
        keep_checkpoints: How many of the latest checkpoints are kept, besides the best.
        patience: The number of consecutive non-finite batches that ends the run.
    """

    log_every: int = 20
    validate_every: int = 1000
    checkpoint_every: int = 1000
    keep_checkpoints: int = 3
    patience: int = 10

    def __post_init__(self) -> None:
        check_integer("LOG_EVERY", self.log_every, 0)
        check_integer("VALIDATE_EVERY", self.validate_every, 0)
        check_integer("CHECKPOINT_EVERY", self.checkpoint_every, 0)
        check_integer("Loop.keep_checkpoints", self.keep_checkpoints, 1)


class StepEvent(NamedTuple):
    """One attempted step."""

    metrics: StepMetrics
    progress: float  # the fraction of the run that is complete after it
    seconds: float
    input_wait_seconds: float


class Callback:
    """Receives the trainer's events. Every worker calls the same hooks in the same order."""

    def on_train_begin(self, state: TrainState) -> None:
        """Called once, before the first step of this process."""

    def on_step_begin(self, state: TrainState, progress: float) -> None:
        """Called before each step, so that work interrupted by a kill is repeated on resume."""

    def on_step_end(self, state: TrainState, event: StepEvent) -> None:
        """Called after each step, including one that was skipped as non-finite."""

    def on_train_end(self, state: TrainState) -> None:
        """Called after the last step, whether the run reached its limit or received a signal."""

    def on_run_complete(self, state: TrainState) -> None:
        """Called after `on_train_end`, if the run reached its limit."""

    def close(self) -> None:
        """Releases resources, also after an error."""


def is_due(step: int, interval: int) -> bool:
    return interval > 0 and step > 0 and step % interval == 0
