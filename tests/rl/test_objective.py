"""Tests rewards, returns, gradient flow, and the agreement of gradients across precisions."""

import functools

import gin
import numpy as np
import pytest
import tensorflow as tf

import rlseg.configurables  # noqa: F401
from rlseg.data.label_values import IGNORED, PADDING
from rlseg.data.pipeline import Batch
from rlseg.losses.pixels import cross_entropy_and_dice
from rlseg.methods.ciss.reward import ContextReward
from rlseg.methods.fixed_rules import FixedRule
from rlseg.methods.sparse_refinement.reward import GainReward
from rlseg.model import COMPONENT_NAMES
from rlseg.nn.rng import StatelessRng
from rlseg.nn.scope import ComputeConfig
from rlseg.parts import Mode
from rlseg.rl.actor_critic import discounted_returns
from rlseg.rl.objective import Objective
from rlseg.rl.rollout import Rollout
from rlseg.targets import Targets
from rlseg.training.train_step import TrainStep
from tests.helpers import CLASS_COLOURS, build_small_model, mark_slow

LABELS = np.random.default_rng(0).integers(0, 3, (2, 3, 3)).repeat(11, 1).repeat(11, 2)
IMAGES = (
    CLASS_COLOURS[LABELS] + np.random.default_rng(1).integers(-30, 30, (2, 33, 33, 3))
).astype(np.uint8)


def compile_objective(model, objective, loss_scale=1.0):
    """Returns a function from labels to the objective's result, which is traced once."""

    def run(images, labels, keys):
        return objective(
            model,
            images,
            labels,
            StatelessRng(keys),
            objective.count_targets(model, labels),
            loss_scale,
        )

    compiled = tf.function(run, autograph=False, jit_compile=model.compute_config.xla)
    keys = tf.constant([5, 6], tf.int64)
    return lambda labels: compiled(tf.constant(IMAGES), tf.constant(labels), keys)


def differentiate(model, objective, loss_scale=1.0):
    return compile_objective(model, objective, loss_scale)(LABELS)


@pytest.fixture(scope="module")
def end_to_end():
    """A model whose backbone trains, its objective, and the compiled objective."""
    gin.clear_config()  # this runs before `fresh_gin`
    model = build_small_model(backbone_lr_ratio=1)
    objective = Objective(steps=2, reward=ContextReward())
    return model, objective, compile_objective(model, objective)


def flatten_gradients(model, result, component):
    return np.concatenate(
        [
            result.gradients[name].numpy().ravel()
            for name in model.get_trainable_variables(component)
        ]
    )


def test_context_reward_matches_known_values():
    # Cells: corrected, corrupted, still correct, still incorrect, and padding.
    predicted = tf.constant([[0, 1, 1, 0, 0], [1, 0, 1, 0, 0]])[:, None, None]
    targets = Targets(
        None, tf.constant([[[1, 1, 1, 1, PADDING]]]), tf.constant([[[1.0, 1, 1, 1, 0]]]), None
    )
    rewards = ContextReward(window=3)(predicted, tf.constant([[[[1, 1, 0, 1, 0]]]]), targets)
    expected = [0, 0.5 / 3 + 0.4, -0.5 / 3 + 0.2, 0.5 / 2]
    np.testing.assert_allclose(rewards[0, 0, 0, :4], expected, atol=1e-6)


def test_gain_reward_matches_known_values():
    labels = tf.constant([[[0, 1, 0, 0], [IGNORED, 1, 0, 0]]])
    before = [[0, 0, 0, 0], [0, 0, 0, 0]]
    after = [[1, 1, 0, 0], [1, 1, 0, 0]]
    targets = Targets(None, labels, None, np.array([0.75, 0.25]))  # the weights are 2/3 and 2
    reward = GainReward(price=0.1, balance=1, typical_iou=0.5)
    rewards = reward(tf.constant([[before], [after]]), tf.constant([[[[0, 1]]]]), targets)
    corrupted = -0.5 * 2 - 2 / 3
    corrected = 2 + 0.5 * 2 / 3
    np.testing.assert_allclose(
        rewards[0, 0, 0], [(corrupted + 2 * corrected) / 4 - 0.1, 0], atol=1e-6
    )


def test_dice_matches_known_values():
    labels = tf.constant([[[0, 0, 1, IGNORED]]])
    logits = tf.zeros([1, 1, 4, 4])
    targets = Targets(labels, labels, None, None)
    dice = (2 * 0.5 + 8) / (0.75 + 2 + 8), (2 * 0.25 + 8) / (0.75 + 1 + 8)
    actual = cross_entropy_and_dice(logits, targets, False, weight=2)
    assert float(actual) == pytest.approx(3 * (np.log(4) + 2 * (1 - np.mean(dice))))


def test_returns_match_known_values():
    returns = discounted_returns(tf.constant([1.0, 2.0]), tf.constant(10.0), 0.5)
    np.testing.assert_allclose(returns, [4.5, 7])


def test_reinforcement_losses_train_only_the_policy(end_to_end):
    model, _, compute_result = end_to_end
    result, _ = compute_result(np.full_like(LABELS, IGNORED))
    assert float(result.losses["classification"]) == 0
    assert [
        component
        for component in COMPONENT_NAMES
        if flatten_gradients(model, result, component).any()
    ] == ["policy"]


def test_padding_has_zero_loss_and_gradient(end_to_end):
    *_, compute_result = end_to_end
    result, _ = compute_result(np.full_like(LABELS, PADDING))
    assert not any(np.any(value) for value in tf.nest.flatten(result[:2]))


def test_stepwise_gradient_equals_one_tape_through_a_training_backbone(end_to_end):
    model, objective, compute_result = end_to_end
    result, _ = compute_result(LABELS)
    rng = StatelessRng(tf.constant([5, 6], tf.int64))
    targets = Targets.from_labels(model.geometry, 1, tf.constant(LABELS), np.ones(3))
    with tf.GradientTape() as tape:
        rollout = Rollout(model, Mode.TRAINING)
        context = rollout.compute_context(tf.constant(IMAGES), rng)
        states = [rollout.get_initial_state(context)]
        for t in range(2):
            actions = rollout.evaluate_policy(context, states[-1], rng.with_step(t)).actions
            states.append(
                rollout.apply_actions(context, states[-1], actions, rng.with_step(t)).state
            )
        loss = sum(objective.pixel_loss(state.logits, targets, True) for state in states) / (
            3 * LABELS.size
        )
    variables = model.get_trainable_variables(*COMPONENT_NAMES[:3])
    for name, expected in tape.gradient(loss, variables).items():
        np.testing.assert_allclose(result.gradients[name], expected, atol=1e-5, err_msg=name)


@functools.cache
def compute_head_gradients(dtype, xla):
    model = build_small_model(ComputeConfig(tf.as_dtype(dtype), xla=xla), width=32)
    result, episode = differentiate(
        model, Objective(steps=2, reward=ContextReward()), loss_scale=1024.0
    )
    return [
        flatten_gradients(model, result, head) for head in COMPONENT_NAMES[1:]
    ], episode.actions.numpy()


@pytest.mark.parametrize(
    ("dtype", "xla"),
    [("bfloat16", False), ("float16", False), ("bfloat16", True), mark_slow("float32", True)],
)
@pytest.mark.usefixtures("grappler")
def test_gradient_direction_is_equal_in_every_precision(dtype, xla):
    expected, expected_actions = compute_head_gradients("float32", False)
    actual, actions = compute_head_gradients(dtype, xla)
    np.testing.assert_array_equal(actions, expected_actions)
    for a, b in zip(expected, actual, strict=True):
        assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) > 0.99


@pytest.mark.parametrize(("threshold", "action"), [(1, 1), (-1, 0)])
def test_fixed_rules_adopt_everything_or_nothing(threshold, action):
    model = build_small_model(policy_head=functools.partial(FixedRule, threshold=threshold))
    result, episode = differentiate(model, Objective(steps=2, reward=ContextReward()))
    assert (episode.actions.numpy() == action).all()
    assert list(result.losses) == ["classification"]
    assert flatten_gradients(model, result, "classification").any()


class SyntheticRefiner:
    """Predicts correctly if the policy adopts bright cells and marks dark cells uncertain."""

    def __init__(self, *arguments):
        pass

    def prepare(self, features, images):
        return tf.cast(images[:, ::8, ::8, 0] > 128, tf.float32)

    def __call__(self, bright_mask, base, logits, actions, rng):
        is_best_action = tf.cast(tf.cast(actions, tf.float32) == bright_mask, tf.float32)
        return tf.one_hot(tf.cast(is_best_action * (1 + bright_mask), tf.int32), 3)


@pytest.mark.usefixtures("grappler")
def test_policy_learns_where_adopting_helps():
    gin.parse_config(["Optimizer.rule = @AdamW"])
    model = build_small_model(classification_head=SyntheticRefiner)
    rng = np.random.default_rng(0)
    step = TrainStep(
        model, Objective(steps=2, reward=ContextReward(window=1)), tf.distribute.get_strategy()
    )

    def generate_batch(count):
        bright_mask = rng.integers(0, 2, (count, 3, 3)).repeat(24, 1).repeat(24, 2)[:, 4:69, 4:69]
        images = 60 + 130 * bright_mask[..., None] + rng.integers(-40, 40, (count, 65, 65, 3))
        return tf.constant(images.astype(np.uint8)), bright_mask

    for step_index in range(300):
        keys = tf.range(4 * step_index, 4 * step_index + 4, dtype=tf.int64)
        images, bright_mask = generate_batch(4)
        step(
            [Batch(images, tf.constant(1 + bright_mask, tf.int16), keys, keys)],
            1e-3,
            step_index,
            1.0,
        )
    images, bright_mask = generate_batch(16)
    bright_mask = bright_mask[:, ::8, ::8]
    for actions in Rollout(model, Mode.TEACHING).predict_steps(images, 2)[1]:
        assert actions.numpy()[bright_mask == 1].mean() > 0.9
        assert actions.numpy()[bright_mask == 0].mean() < 0.1
