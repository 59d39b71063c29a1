"""The policy that selects cells by the expected gain of refinement, and its losses."""

import gin
import tensorflow as tf

from rlseg.methods.budget import Budget, Budgeted
from rlseg.methods.score_quantiles import LEARNED, ScoreQuantiles, compute_learned_score
from rlseg.methods.uncertainty import class_weighted, high_entropy
from rlseg.nn.cells import average_cells
from rlseg.nn.feature_stack import FeatureStack
from rlseg.nn.inputs import standardise
from rlseg.nn.layers import BiasedConv, OutputConv
from rlseg.nn.rng import StatelessRng
from rlseg.nn.scope import Scope
from rlseg.parts import Decision, HeadSpec, Policy

_FILTER_COUNT = 16  # edge and blob detectors
# Initially, refinement is expected to correct a third of the uncertainty, and to corrupt less.
_INITIAL_LOGIT_BIAS = (-1.0, -2.0)


@gin.configurable("PricedPolicy", denylist=["scope", "spec"])
class ThresholdPolicy(Budgeted, Policy):
    """Refines the cells whose expected gain exceeds a threshold.

    Its two logits are the logarithms of the expected correction and the expected corruption. Their
    softmax is the actor, and the difference of their exponentials is the critic. Its inputs are the
    features, the current prediction, and the strongest edge and blob responses in the cell. It is
    initialized to the class-weighted rule, so that early training refines useful cells.

    Args:
        budget: Determines the number of cells per step.
        width: The network's width.
    """

    def __init__(
        self, scope: Scope, spec: HeadSpec, *, budget: Budget = gin.REQUIRED, width: int = 32
    ) -> None:
        self.spec = spec
        self.budget = budget
        self.calibration = ScoreQuantiles(scope, spec)
        self.subcell_size = max(spec.geometry.stride // spec.zoom // spec.subcells, 1)
        self.features = BiasedConv(scope / "features", 1, spec.channels[0], width, std=0.01)
        self.filters = BiasedConv(scope / "filters", 3, 3 * self.subcell_size**2, _FILTER_COUNT)
        self.pixels = BiasedConv(scope / "pixels", 1, _FILTER_COUNT, width)
        self.state = BiasedConv(scope / "state", 1, 2 * spec.classes + 2, width, std=0.3)
        self.conv = BiasedConv(scope / "conv", 3, width, width)
        self.output = OutputConv(scope / "output", width, 2, bias=True)

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> tf.Tensor:
        factor = self.spec.zoom
        subcells = self.spec.subcells
        sampled = self.spec.geometry.pad(images)[:, factor // 2 :: factor, factor // 2 :: factor]
        x = tf.nn.space_to_depth(standardise(sampled), self.subcell_size)
        x = tf.cast(4 * (x - tf.nn.avg_pool2d(x, 3, 1, "SAME")), features[0].dtype)
        max_response = tf.nn.max_pool2d(tf.abs(self.filters(x)), subcells, subcells, "VALID")
        return self.features(features[0]) + self.pixels(tf.math.log(1 + max_response))

    def __call__(
        self,
        prepared: tf.Tensor,
        probabilities: tf.Tensor,
        unrefined_mask: tf.Tensor,
        rng: StatelessRng | None,
    ) -> Decision:
        mean_probabilities = average_cells(probabilities, self.spec.subcells)
        uncertainty = self.calibration.apply_rule(class_weighted, probabilities)
        log_uncertainty = tf.math.log(uncertainty + 1e-3)[..., None]
        # The square root amplifies small probabilities, and p (1 - p) marks competing classes.
        state = [
            tf.sqrt(mean_probabilities),
            4 * mean_probabilities * (1 - mean_probabilities),
            log_uncertainty / 4,
            high_entropy(mean_probabilities)[..., None],
        ]
        x = _leaky_relu(prepared + self.state(tf.cast(tf.concat(state, -1), prepared.dtype)))
        x = _leaky_relu(self.conv(x)) + x
        logits = self.output(x) + log_uncertainty + _INITIAL_LOGIT_BIAS
        scores = compute_learned_score(logits)
        actions = self.calibration.select_actions(self.budget, LEARNED, scores, unrefined_mask)
        return Decision(actions, logits, tf.exp(logits[..., 0]) - tf.exp(logits[..., 1]))


def _leaky_relu(x: tf.Tensor) -> tf.Tensor:
    """A leaky ReLU. Plain ReLU units would die early in training, when refinement gains nothing."""
    # Written with tf.nn.relu, this makes the graph optimiser fail, and then nothing in the step is fused.
    return x * tf.stop_gradient(0.6 + 0.4 * tf.sign(x))


@gin.configurable(denylist=["decision", "actions", "returns", "weights"])
def advantage_weighted(
    decision: Decision,
    actions: tf.Tensor,
    returns: tf.Tensor,
    weights: tf.Tensor,
    trust: float = 0.25,
) -> dict[str, tf.Tensor]:
    """Returns the actor's and the critic's losses, summed over the refined cells.

    An unrefined cell's return is 0, so one refinement shows which action was better. The actor raises
    that action's probability in proportion to its advantage. The critic learns the advantage's
    magnitude by a Poisson deviance, which resolves small gains as well as large ones.

    Args:
        decision: The policy's output for one step.
        actions: int32 [batch, rows, columns], where 0 marks a refined cell.
        returns: [batch, rows, columns].
        weights: [batch, rows, columns]: each cell's importance weight.
        trust: The weight of the critic's value in the advantage. The measured return has the rest.
    """
    log_pi = tf.nn.log_softmax(decision.logits)
    refined_weights = weights * tf.cast(1 - actions, tf.float32)
    advantage = tf.stop_gradient(trust * decision.value + (1 - trust) * returns)
    magnitude = tf.abs(advantage)
    log_expected = tf.reduce_logsumexp(decision.logits, -1)
    terms = {
        "policy": -tf.nn.relu(advantage) * log_pi[..., 0] - tf.nn.relu(-advantage) * log_pi[..., 1],
        "value": tf.exp(log_expected)
        - magnitude * (1 + log_expected)
        + tf.math.xlogy(magnitude, magnitude),
        "negative_entropy": tf.reduce_sum(tf.exp(log_pi) * log_pi, -1),
    }
    return {name: tf.reduce_sum(term * refined_weights) for name, term in terms.items()}
