"""The record of one training rollout, and the metrics computed from it."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from rlseg.rl.user_scalars import compute_scalar_means
from rlseg.targets import Targets


class Episode(NamedTuple):
    """A rollout, time first: T + 1 logits, predictions and values, and T of the rest."""

    logits: tf.Tensor
    predicted: tf.Tensor
    actions: tf.Tensor
    values: tf.Tensor
    rewards: tf.Tensor
    returns: tf.Tensor


def sum_statistics(episode: Episode, targets: Targets) -> dict[str, tf.Tensor]:
    """Returns scalar sums, which can be added over devices before `compute_metrics` divides them."""
    value_error = episode.returns - episode.values[:-1]
    cell_terms = {
        "decisions": tf.ones_like(episode.rewards),
        "adopted": tf.cast(episode.actions, tf.float32),
        "reward": episode.rewards,
        "return": episode.returns,
        "return_squared": tf.square(episode.returns),
        "error": value_error,
        "error_squared": tf.square(value_error),
    }
    is_correct = episode.predicted[-1] == targets.under_logits
    return {
        "correct": tf.reduce_sum(tf.cast(is_correct, tf.float32)),
        "labelled": tf.reduce_sum(tf.cast(targets.under_logits >= 0, tf.float32)),
        **{name: tf.reduce_sum(term * targets.inside) for name, term in cell_terms.items()},
    }


def compute_metrics(sums: Mapping[str, float], losses: Mapping[str, float]) -> dict[str, float]:
    """Returns a step's TensorBoard scalars by tag, including those that user code logged."""
    metrics = compute_scalar_means(sums)
    metrics["train/accuracy"] = sums["correct"] / max(sums["labelled"], 1)
    if not sums["decisions"]:
        return metrics
    means = {name: total / sums["decisions"] for name, total in sums.items()}
    return_variance = means["return_squared"] - means["return"] ** 2
    error_variance = means["error_squared"] - means["error"] ** 2
    return metrics | {
        "policy/entropy": -losses.get("negative_entropy", 0.0),
        "policy/reward": means["reward"],
        "policy/value": means["return"] - means["error"],
        "policy/adopted": means["adopted"],
        "policy/explained_variance": 1 - error_variance / max(return_variance, 1e-8),
    }
