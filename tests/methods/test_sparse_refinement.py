"""Tests the budget, and that corrections are limited to the selected cells."""

import functools

import gin
import numpy as np
import pytest
import tensorflow as tf

from examples.own_parts import Patches
from rlseg.backbones.dinov2.network import DINOv2
from rlseg.backbones.sources import read_pretrained
from rlseg.data.pipeline import Batch
from rlseg.methods import uncertainty
from rlseg.methods.budget import Budget
from rlseg.methods.fixed_rules import FixedRule
from rlseg.methods.score_quantiles import compute_learned_score
from rlseg.methods.sparse_refinement.exploration import ImportanceSampler
from rlseg.methods.sparse_refinement.patch_refiner import PatchRefiner
from rlseg.methods.sparse_refinement.policy import ThresholdPolicy, advantage_weighted
from rlseg.methods.sparse_refinement.reward import GainReward
from rlseg.nn.cells import average_cells
from rlseg.nn.rng import StatelessRng
from rlseg.parts import Decision, Mode
from rlseg.rl.objective import Objective
from rlseg.rl.rollout import Rollout
from rlseg.runs.migrations.format_1_policy import Format1Policy, compute_threshold_logits
from rlseg.targets import Targets
from rlseg.training.restore import restore_pretrained
from rlseg.training.train_step import TrainStep
from tests.helpers import CHECKPOINTS, build_small_model


@pytest.mark.parametrize("policy", [ThresholdPolicy, Format1Policy, FixedRule])
@pytest.mark.parametrize(("share", "cell_count"), [(0, 0), (0.25, 3), (1, 12)])
def test_each_step_changes_only_its_budget_of_unrefined_cells(policy, share, cell_count):
    pretrained = read_pretrained(str(CHECKPOINTS / "dinov2.safetensors"))
    budget = Budget(share, 2)
    model = build_small_model(
        spec=pretrained.spec,
        backbone=functools.partial(DINOv2, stride=12, layers=(-1,), width=16),
        classification_head=functools.partial(PatchRefiner, budget=budget),
        policy_head=functools.partial(policy, budget=budget),
        subcells=4,
    )
    restore_pretrained(model, pretrained)
    images = np.random.default_rng(0).integers(0, 256, (2, 48, 70, 3), np.uint8)
    logits, actions = map(
        np.array, Rollout(model, Mode.TEACHING).predict_steps(tf.constant(images), 2)
    )
    changed = (np.abs(np.diff(logits, axis=0)) > 1e-5).reshape(2, 2, 4, 4, 6, 4, 3).any((3, 5, 6))
    np.testing.assert_array_equal(changed, actions == 0)
    assert (changed.sum((2, 3)) == cell_count).all()
    assert changed.sum(0).max() <= 1


def test_score_gradient_depends_on_gain_relative_to_other_cells():
    scores = tf.constant([[[0.0, 0.0, -20.0]]])

    def compute_gradient(gains):
        with tf.GradientTape() as tape:
            tape.watch(scores)
            expected_gain = tf.reduce_sum(tf.sigmoid(compute_threshold_logits(0.0, scores)) * gains)
        return tape.gradient(expected_gain, scores)[0, 0]

    np.testing.assert_allclose(compute_gradient([-1.0, -1.0, 0.0]), [0, 0, 0], atol=1e-5)
    np.testing.assert_allclose(compute_gradient([-1.0, -3.0, 0.0]), [0.25, -0.25, 0], atol=1e-5)


def test_uncertainty_scores_match_known_values():
    probabilities = tf.constant([[0.5, 0.3, 0.2], [1.0, 0.0, 0.0]])
    np.testing.assert_allclose(uncertainty.low_confidence(probabilities), [0.5, 0])
    np.testing.assert_allclose(uncertainty.low_margin(probabilities), [0.8, 0], atol=1e-6)
    np.testing.assert_allclose(uncertainty.low_margin(tf.constant([0.4, 0.4, 0.2])), 1)
    np.testing.assert_allclose(
        uncertainty.class_weighted(probabilities, [1, 2, 0]), [0.67, 0], atol=1e-6
    )
    np.testing.assert_allclose(uncertainty.high_entropy(probabilities), [0.9372, 0], atol=1e-4)


def test_threshold_selection_spans_steps_and_allows_zero_cells():
    scores = tf.constant([[[5.0, 1, 4, 3]], [[0.0, 1, 2, 2]]])
    budget = Budget(steps=2)
    first = budget.select_above(2.0, scores, tf.ones([2, 1, 4], tf.int32))
    second = budget.select_above(2.0, tf.where(first > 0, scores, -1e9), first)
    assert first[:, 0].numpy().tolist() == [[0, 1, 0, 1], [1, 1, 1, 1]]
    assert second[:, 0].numpy().tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_importance_sampler_respects_budget_and_is_unbiased():
    sample_count = 2000
    rng = np.random.default_rng(0)
    scores, labels = (
        np.tile(x, (sample_count, 1, 1)) for x in (rng.normal(0, 2, (4, 5)), np.eye(4, 5))
    )
    unrefined_mask = np.tile(np.arange(20).reshape(4, 5) != 7, (sample_count, 1, 1)).astype(
        np.int32
    )
    decision = Decision(None, tf.constant(np.stack([scores, 0 * scores], -1), tf.float32), None)
    targets = Targets(
        tf.constant(labels, tf.int32), None, tf.ones(labels.shape), np.array([0.9, 0.1])
    )
    stateless_rng = StatelessRng(tf.range(sample_count, dtype=tf.int64))
    actions, weights = ImportanceSampler(Budget(0.5, 2), 0.25, 0.15)(
        decision, tf.constant(unrefined_mask), targets, stateless_rng
    )
    assert np.sum(1 - actions, (1, 2)).max() == 5
    np.testing.assert_allclose(np.mean(weights, 0), unrefined_mask[0], atol=0.2)


def test_ambiguous_cell_ranks_above_cell_without_effect():
    certain_gain, probable_gain, ambiguous, no_effect = compute_learned_score(
        tf.math.log([[1, 0.01], [1, 0.5], [1, 1.1], [1e-4, 1e-4]])
    )
    assert certain_gain > probable_gain > ambiguous > no_effect


class GreenUncertainHead:
    """Is uncertain in green cells, and confidently predicts class 0 elsewhere."""

    def __init__(self, *arguments):
        pass

    def __call__(self, features, rng):
        return tf.stack([0.01 + 6 * (1 - features[0][..., 1]), 0 * features[0][..., 1]], -1)


class MeanColourBackbone(Patches):
    def encode(self, images, training):
        return [average_cells(tf.cast(images, tf.float32) / 255, 8)]


class RedCellRefiner:
    def __init__(self, *arguments):
        pass

    def prepare(self, features, images):
        return features[0][..., 0]

    def __call__(self, red, base, logits, actions, rng):
        return logits + tf.stack([0 * red, 20 * red * tf.cast(1 - actions, tf.float32)], -1)


@pytest.mark.usefixtures("grappler")
def test_policy_selects_confident_errors_that_margin_rule_misses():
    """Red cells are confident errors that refinement corrects. Green cells are uncertain but unaffected."""
    gin.parse_config(["Optimizer.rule = @AdamW"])
    budget = Budget(0.25, 2)
    rng = np.random.default_rng(0)
    components = {
        "backbone": functools.partial(MeanColourBackbone, width=3),
        "base_head": GreenUncertainHead,
        "class_count": 2,
    }
    learned_model, margin_model = (
        build_small_model(
            **components,
            classification_head=RedCellRefiner,
            policy_head=functools.partial(policy_type, budget=budget),
        )
        for policy_type in (ThresholdPolicy, FixedRule)
    )
    objective = Objective(
        2, 0, GainReward(0), policy_losses=advantage_weighted, exploration=ImportanceSampler(budget)
    )
    learned_model.freeze(learned_model.get_trainable_variables("backbone"))
    step = TrainStep(learned_model, objective, tf.distribute.get_strategy())

    def generate_batch(count):
        cell_types = np.stack([rng.permutation(64).reshape(8, 8) // 16 for _ in range(count)]).clip(
            max=2
        )
        colours = 235 * np.eye(3)[cell_types.repeat(8, 1).repeat(8, 2)]
        return cell_types, np.uint8(colours + rng.integers(0, 20, colours.shape))

    for step_index in range(150):
        keys = tf.range(4 * step_index, 4 * step_index + 4, dtype=tf.int64)
        _, images = generate_batch(4)
        labels = tf.constant(images[..., 0] // 128, tf.int16)
        step([Batch(tf.constant(images), labels, keys, keys)], 5e-3, step_index, 1.0)
    cell_types, images = generate_batch(8)
    refined_masks = [
        np.min(Rollout(model, Mode.TEACHING).predict_steps(tf.constant(images), 2)[1], 0) == 0
        for model in (learned_model, margin_model)
    ]
    assert refined_masks[0][cell_types == 0].mean() > 0.95
    assert refined_masks[1][cell_types == 0].mean() == 0
