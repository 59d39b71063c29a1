"""A run's limits and intervals, and its learning-rate schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import gin

from rlseg.utils.errors import check_integer, check_number


@gin.configurable(denylist=["progress"])
def constant(progress: float) -> float:
    """Returns a learning-rate multiplier of 1."""
    return 1.0


@gin.configurable(denylist=["progress"])
def polynomial(progress: float, power: float = 0.9, floor: float = 0.0) -> float:
    """Returns a learning-rate multiplier that decays as (1 - progress) ** power.

    Args:
        progress: The completed fraction of the run.
        power: The exponent.
        floor: The multiplier at the end of the run.
    """
    return floor + (1 - floor) * math.pow(1 - progress, power)


@gin.configurable(denylist=["progress"])
def cosine(progress: float, floor: float = 0.0) -> float:
    """Returns a learning-rate multiplier that decays along half a cosine period.

    Args:
        progress: The completed fraction of the run.
        floor: The multiplier at the end of the run.
    """
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


@gin.configurable
@dataclass(frozen=True)
class Schedule:
    """The learning-rate schedule and the run's limits. The first limit reached ends the run.

    Attributes:
        learning_rate: The peak learning rate, before each optimizer's `lr_ratio`.
        decay: Maps progress in [0, 1] to a multiplier: `@polynomial`, `@cosine` or
            `@schedules.constant`.
        warmup_steps: The length of the linear warmup.
        max_steps: The limit in steps, or None.
        max_minutes: The limit in minutes of training, or None.
        max_epochs: The limit in epochs. If set, it overrides `max_steps`.
        epoch: The number of steps per epoch. The trainer sets it from the data.
    """

    learning_rate: float = 4e-5
    decay: Callable[[float], float] = polynomial
    warmup_steps: int = 0
    max_steps: int | None = None
    max_minutes: float | None = None
    max_epochs: float | None = None
    epoch: int = 1

    def __post_init__(self) -> None:
        check_number("LEARNING_RATE", self.learning_rate)
        check_integer("Schedule.warmup_steps", self.warmup_steps, 0)
        if self.max_minutes is not None:
            check_number("MAX_MINUTES", self.max_minutes)
        if self.max_epochs is not None:
            check_number("MAX_EPOCHS", self.max_epochs)
            object.__setattr__(
                self, "max_steps", _convert_epochs_to_steps(self.max_epochs, self.epoch)
            )
        if self.max_steps is not None or self.max_minutes is None:
            check_integer("MAX_STEPS, unless MAX_MINUTES is set,", self.max_steps, 0)

    def __str__(self) -> str:
        limits = {"steps": self.max_steps, "minutes": self.max_minutes}
        return " or ".join(
            f"{limit:,} {unit}" for unit, limit in limits.items() if limit is not None
        )

    def compute_progress(self, step: int, seconds: float) -> float:
        """Returns the completed fraction of the run, in [0, 1], for the nearest limit."""
        pairs = (step, self.max_steps), (seconds / 60, self.max_minutes)
        fractions = [used / limit if limit else 1.0 for used, limit in pairs if limit is not None]
        return min(max(fractions), 1.0)

    def compute_learning_rate(self, step: int, seconds: float) -> float:
        warmup_factor = min((step + 1) / (self.warmup_steps + 1), 1.0)
        return self.learning_rate * warmup_factor * self.decay(self.compute_progress(step, seconds))


@gin.configurable
@dataclass(frozen=True)
class EpochIntervals:
    """The training loop's intervals in epochs. Each overrides the one in steps, unless it is None.

    Attributes:
        log: The interval between log lines.
        validate: The interval between validations.
        checkpoint: The interval between checkpoints.
    """

    log: float | None = None
    validate: float | None = None
    checkpoint: float | None = None

    def __post_init__(self) -> None:
        for name, epochs in vars(self).items():
            check_number(f"{name.upper()}_EVERY_EPOCHS", epochs or 0)

    def convert_to_steps(self, steps_per_epoch: int) -> dict[str, int]:
        """Returns the intervals that are set, as keyword arguments of `LoopConfig`."""
        intervals = {name: epochs for name, epochs in vars(self).items() if epochs is not None}
        return {
            f"{name}_every": _convert_epochs_to_steps(epochs, steps_per_epoch)
            for name, epochs in intervals.items()
        }


def _convert_epochs_to_steps(epochs: float, steps_per_epoch: int) -> int:
    return max(round(epochs * steps_per_epoch), int(epochs > 0))
