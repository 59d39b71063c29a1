"""The policy of the `fast.gin` runs of format 1, kept so that they load and resume."""

import gin
import tensorflow as tf

from rlseg.methods.budget import UNAVAILABLE, Budget, Budgeted
from rlseg.methods.uncertainty import high_entropy, low_margin
from rlseg.nn.cells import average_cells
from rlseg.nn.feature_stack import FeatureStack
from rlseg.nn.layers import BiasedConv, OutputConv
from rlseg.nn.rng import StatelessRng
from rlseg.nn.scope import Scope
from rlseg.parts import Decision, HeadSpec, Policy

# Scores start from the prediction's uncertainty, so that an untrained policy selects useful cells.
_UNCERTAINTY_WEIGHT = 12


@gin.configurable("LookPolicy", denylist=["scope", "spec"])
class Format1Policy(Budgeted, Policy):
    """Scores the unrefined cells, and selects as many of the highest as the budget allows.

    Training adds logistic noise to the scores. A cell is then selected with probability
    sigmoid(score - threshold), where the threshold is the lowest selected noisy score. The
    decision's logits are those differences.

    Args:
        scope: The variable scope.
        spec: The channel, class and subcell counts.
        budget: The number of cells to select.
        width: The number of hidden channels.
    """

    def __init__(
        self, scope: Scope, spec: HeadSpec, *, budget: Budget = gin.REQUIRED, width: int = 32
    ) -> None:
        self.subcells = spec.subcells
        self.budget = budget
        self.features = BiasedConv(scope / "prepared", 1, spec.channels[0], width, std=0.01)
        self.state = BiasedConv(scope / "state", 1, 2 * spec.classes + 3, width, std=0.5)
        self.conv = BiasedConv(scope / "conv", 3, width, width)
        self.score = OutputConv(scope / "score", width, 1, bias=False)
        self.value = OutputConv(scope / "value", width, 1, bias=True, std=0.0)

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> tf.Tensor:
        return self.features(features[0])

    def __call__(
        self,
        prepared: tf.Tensor,
        probabilities: tf.Tensor,
        unrefined_mask: tf.Tensor,
        rng: StatelessRng | None,
    ) -> Decision:
        mean = average_cells(probabilities, self.subcells)
        uncertainty = average_cells(low_margin(probabilities)[..., None], self.subcells)
        summary = [
            uncertainty,
            high_entropy(mean)[..., None],
            tf.cast(unrefined_mask, tf.float32)[..., None],
        ]
        # p (1 - p) identifies the classes that compete for the cell.
        state = tf.concat([mean, 4 * mean * (1 - mean), *summary], -1)
        x = tf.nn.relu(prepared + self.state(tf.cast(state, prepared.dtype)))
        x = tf.nn.relu(self.conv(x)) + x
        scores = (self.score(x) + _UNCERTAINTY_WEIGHT * uncertainty)[..., 0]
        scores = tf.where(
            unrefined_mask > 0, scores - tf.reduce_mean(scores, [1, 2], True), UNAVAILABLE
        )
        noisy_scores = tf.stop_gradient(scores)
        if rng is not None:
            uniform = rng.uniform("actions", scores.shape) * (1 - 2e-7) + 1e-7
            noisy_scores += tf.math.log(uniform / (1 - uniform))
        threshold = tf.maximum(self.budget.find_top_scores(noisy_scores)[0][:, -1:, None], -30)
        logits = tf.stack([compute_threshold_logits(threshold, scores), tf.zeros_like(scores)], -1)
        return Decision(self.budget.select_top_k(noisy_scores), logits, self.value(x)[..., 0])


def compute_threshold_logits(threshold: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """Returns scores - threshold, differentiated as if the threshold kept the expected count fixed.

    A cell's score then increases only if it gains more than the cells that it would displace.

    Args:
        threshold: [batch, 1, 1].
        scores: [batch, rows, columns].
    """
    logits = scores - threshold
    probabilities = tf.stop_gradient(tf.sigmoid(logits))
    slopes = probabilities * (1 - probabilities)
    weighted_shift = tf.reduce_sum(slopes * (logits - tf.stop_gradient(logits)), [1, 2], True)
    return logits - weighted_shift / (tf.reduce_sum(slopes, [1, 2], True) + 1e-6)
