"""Fixed rules that replace the learned policy, as baselines for it."""

from collections.abc import Callable

import gin
import tensorflow as tf

from rlseg.methods.budget import UNAVAILABLE, Budget, Budgeted
from rlseg.methods.score_quantiles import ScoreQuantiles, get_table_name
from rlseg.methods.uncertainty import low_margin
from rlseg.nn.cells import average_cells
from rlseg.nn.feature_stack import FeatureStack
from rlseg.nn.rng import StatelessRng
from rlseg.nn.scope import Scope
from rlseg.parts import Decision, HeadSpec, Policy


@gin.configurable(denylist=["scope", "spec"])
class FixedRule(Budgeted, Policy):
    """Marks cells uncertain by a fixed score of the prediction.

    Args:
        score: Maps class probabilities to an uncertainty from 0 to 1.
        threshold: Without a `budget`, cells that score above it are uncertain. So 1 adopts every
            cell, and -1 adopts none.
        budget: If it is set, the highest-scoring cells within it are uncertain.
    """

    def __init__(
        self,
        scope: Scope,
        spec: HeadSpec,
        *,
        score: Callable[[tf.Tensor], tf.Tensor] = low_margin,
        threshold: float = 0.5,
        budget: Budget | None = None,
    ) -> None:
        self.score = score
        self.threshold = threshold
        self.budget = budget
        self.subcells = spec.subcells
        self.calibration = ScoreQuantiles(scope, spec) if budget and budget.priced else None

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> tf.Tensor:
        return tf.zeros([])

    def __call__(
        self,
        prepared: tf.Tensor,
        probabilities: tf.Tensor,
        unrefined_mask: tf.Tensor,
        rng: StatelessRng | None,
    ) -> Decision:
        if self.calibration:
            scores = self.calibration.apply_rule(self.score, probabilities)
            table_name = get_table_name(self.score)
            actions = self.calibration.select_actions(
                self.budget, table_name, scores, unrefined_mask
            )
        else:
            scores = average_cells(self.score(probabilities)[..., None], self.subcells)[..., 0]
            if self.budget:
                actions = self.budget.select_top_k(
                    tf.where(unrefined_mask > 0, scores, UNAVAILABLE)
                )
            else:
                actions = tf.cast(tf.minimum(scores, 1) <= self.threshold, tf.int32)
        # As logits, for exploration to sample from.
        logits = tf.stack([tf.math.log(tf.maximum(scores, 0) + 1e-4), tf.zeros_like(scores)], -1)
        return Decision(actions, logits, tf.zeros_like(scores))
