"""Samples the cells to refine in training, so that the refiner and the policy see rare cases."""

import math
from dataclasses import dataclass

import gin
import tensorflow as tf

from rlseg.methods.budget import Budget
from rlseg.nn.cells import average_cells
from rlseg.nn.rng import StatelessRng
from rlseg.parts import Decision, Exploration
from rlseg.targets import Targets

_ROUNDING_MARGIN = 0.9999  # so that rounding never draws one cell too many


@gin.configurable("SampledLooks")
@dataclass(frozen=True)
class ImportanceSampler(Exploration):
    """Samples the budget's number of cells, mostly by the correction that the policy expects.

    Each cell's inclusion probability is exact, and the policy's losses weight the cell by its inverse.
    So the policy learns the gain of every cell, without bias from the use of labels in sampling.

    Attributes:
        budget: Determines the number of cells per step.
        by_class: The fraction of the draws that is uniform over the labelled classes.
        at_random: The fraction of the draws that is uniform over the cells.
        sharpness: The exponent of the expected correction.
    """

    budget: Budget = gin.REQUIRED
    by_class: float = 0.05
    at_random: float = 0.05
    sharpness: float = 2.0

    def __call__(
        self, decision: Decision, unrefined_mask: tf.Tensor, targets: Targets, rng: StatelessRng
    ) -> tuple[tf.Tensor, tf.Tensor]:
        shape = unrefined_mask.shape
        cell_count = self.budget.count_cells(unrefined_mask)
        available = tf.reshape(tf.cast(unrefined_mask, tf.float32) * targets.inside, [shape[0], -1])

        def normalize(x: tf.Tensor) -> tf.Tensor:
            x = tf.reshape(x, available.shape) * available
            return x / (tf.reduce_sum(x, 1, keepdims=True) + 1e-20)

        expected_gain = tf.exp(
            tf.clip_by_value(tf.stop_gradient(decision.logits[..., 0]), -20, 5) * self.sharpness
        )
        # Finer than the logits, between which a small object can fall.
        step = math.gcd(targets.pixels.shape[1] // shape[1], 4)
        class_weights = targets.weights(targets.pixels[:, ::step, ::step], 1.0)[..., None]
        mixture = (
            (1 - self.by_class - self.at_random) * normalize(expected_gain)
            + self.by_class
            * normalize(average_cells(class_weights, class_weights.shape[1] // shape[1]))
            + self.at_random * normalize(available)
        )
        probabilities = tf.minimum(cell_count * mixture, 1)
        for _ in range(3):  # redistributes the mass that clipping at 1 removed
            probabilities = tf.minimum(cell_count * normalize(probabilities), 1)
        # Systematic sampling selects each cell with exactly its probability.
        cumulative = tf.cumsum(probabilities * _ROUNDING_MARGIN, 1) + rng.uniform(
            "looks", [shape[0], 1]
        )
        draw_counts = tf.pad(tf.floor(cumulative), [[0, 0], [1, 0]])
        selected = tf.cast(draw_counts[:, 1:] > draw_counts[:, :-1], tf.float32) * available
        selected *= 1.0 if self.budget.share > 0 else 0.0
        weights = tf.reshape(tf.math.divide_no_nan(selected, probabilities), shape)
        return 1 - tf.cast(tf.reshape(selected, shape), tf.int32), weights
