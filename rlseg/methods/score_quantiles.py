"""The score threshold that refines a given fraction of the cells, for every fraction."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from rlseg.methods.budget import UNAVAILABLE, Budget
from rlseg.methods.uncertainty import class_weighted, high_entropy, low_confidence, low_margin
from rlseg.nn.cells import average_cells
from rlseg.nn.scope import Scope
from rlseg.parts import Calibration, Decision, HeadSpec
from rlseg.targets import compute_class_weights

ScoreRule = Callable[[tf.Tensor], tf.Tensor]
# These keys are stored in checkpoints.
LEARNED = "learned"
RULES: dict[str, ScoreRule] = {
    "low_confidence": low_confidence,
    "low_margin": low_margin,
    "high_entropy": high_entropy,
    "class_weighted": class_weighted,
}
_FRACTIONS = np.linspace(0, 1, 1001)


class ScoreQuantiles(Calibration):
    """The quantiles of the policy's scores, and of each fixed rule's, on training images.

    They let LOOK_SHARE change after training, and any rule run at the policy's mean cost.
    """

    def __init__(self, scope: Scope, spec: HeadSpec) -> None:
        scope = scope.freeze() / "prices"
        self.subcells = spec.subcells
        self.tables = {name: scope.constant(name, len(_FRACTIONS), 0) for name in (LEARNED, *RULES)}
        self.class_weights = (scope / "class_weighted").constant("weights", spec.classes, 1)

    def set_class_pixels(self, class_pixels: Sequence[int]) -> None:
        class_fractions = np.array(class_pixels) / max(sum(class_pixels), 1)
        self.class_weights.assign(compute_class_weights(class_fractions, 0.75))

    def score_cells(self, decision: Decision, probabilities: tf.Tensor) -> dict[str, tf.Tensor]:
        scores = {name: self.apply_rule(rule, probabilities) for name, rule in RULES.items()}
        return scores | {LEARNED: compute_learned_score(decision.logits)}

    def fit_scores(self, image_scores: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Sets the tables. Every image has the same weight, whatever its size."""
        for name in image_scores[0]:
            arrays = [scores[name].ravel() for scores in image_scores]
            weights = np.concatenate([np.full(array.size, 1 / array.size) for array in arrays])
            table = np.quantile(
                np.concatenate(arrays), 1 - _FRACTIONS, method="inverted_cdf", weights=weights
            )
            table[[0, -1]] = -UNAVAILABLE / 2, UNAVAILABLE / 2
            self.tables[name].assign(table.astype(np.float32))

    def apply_rule(self, rule: ScoreRule, probabilities: tf.Tensor) -> tf.Tensor:
        """Returns a rule's mean score in each cell, as [batch, rows, columns]."""
        if get_table_name(rule) == get_table_name(class_weighted):
            scores = class_weighted(probabilities, self.class_weights)
        else:
            scores = rule(probabilities)
        return average_cells(scores[..., None], self.subcells)[..., 0]

    def select_actions(
        self, budget: Budget, table_name: str | None, scores: tf.Tensor, unrefined_mask: tf.Tensor
    ) -> tf.Tensor:
        """Returns actions [batch, rows, columns]. Scores without a table are selected by top-k."""
        scores = tf.where(unrefined_mask > 0, scores, UNAVAILABLE)
        if table_name is None or not budget.uses_threshold:
            return budget.select_top_k(scores)
        threshold = self.tables[table_name][round(1000 * budget.share)]
        return budget.select_above(threshold, scores, unrefined_mask)


def compute_learned_score(logits: tf.Tensor) -> tf.Tensor:
    """Returns each cell's expected correction, times the actor's probability of refining it."""
    # Correction minus corruption would rank uniform cells above those where the two nearly cancel.
    return tf.exp(logits[..., 0]) * tf.nn.softmax(logits)[..., 0]


def get_table_name(rule: ScoreRule) -> str | None:
    """Returns the key of `rule` in RULES, through the wrappers that gin adds, or None."""
    function = inspect.unwrap(rule)
    return next((name for name, x in RULES.items() if inspect.unwrap(x) is function), None)
