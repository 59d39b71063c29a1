"""Dynamic loss scaling and divergence detection. A non-finite step never changes the weights."""

import logging
import math

from rlseg.runs.checkpoints import TrainState
from rlseg.training.train_step import StepMetrics
from rlseg.utils.errors import check_argument

logger = logging.getLogger(__name__)

INITIAL_LOSS_SCALE = 2.0**15
_GROWTH_INTERVAL = 1000


def _list_nonfinite(values: dict[str, float], noun: str) -> list[str]:
    return [f"the {name} {noun}" for name, value in values.items() if not math.isfinite(value)]


class LossScaler:
    """Keeps `state.loss_scale` just below float16 overflow, and ends a run that has diverged."""

    def __init__(self, state: TrainState, is_float16: bool, max_nonfinite_steps: int) -> None:
        self.state = state
        self.is_float16 = is_float16
        self.max_nonfinite_steps = max_nonfinite_steps
        self.nonfinite_count = 0
        if not is_float16:
            state.loss_scale = 1.0
        elif state.loss_scale == 1:
            state.loss_scale = INITIAL_LOSS_SCALE

    def record_finite_step(self) -> None:
        self.nonfinite_count = 0
        if self.is_float16 and self.state.step % _GROWTH_INTERVAL == 0:
            self.state.loss_scale *= 2

    def record_nonfinite_step(self, metrics: StepMetrics) -> None:
        """Halves the loss scale if only gradients overflowed, and otherwise counts a failure.

        Raises:
            UserError: After `max_nonfinite_steps` consecutive failures.
        """
        losses = _list_nonfinite(metrics.losses, "loss")
        if not losses and self.state.loss_scale > 2:
            self.state.loss_scale /= 2
            return
        names = ", ".join(losses or _list_nonfinite(metrics.gradient_norms, "gradient"))
        self.nonfinite_count += 1
        check_argument(
            self.nonfinite_count < self.max_nonfinite_steps,
            f"Training has diverged: {self.nonfinite_count} consecutive batches had a non-finite "
            f"value for {names}. The weights and checkpoints are unaffected. Lower LEARNING_RATE "
            "or set Optimizer.clip_norm, in a new --run_dir.",
        )
        logger.info(f"Skipped a batch after step {self.state.step}: non-finite value for {names}.")
