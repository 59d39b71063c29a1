"""Tests the component interfaces, with components from outside the package."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import rlseg
from rlseg.methods.ciss.heads import PolicyHead
from rlseg.methods.ciss.reward import ContextReward
from rlseg.nn.rng import StatelessRng
from rlseg.parts import Mode, Policy, Refiner
from rlseg.rl.actor_critic import actor_critic
from rlseg.rl.episode import compute_metrics
from rlseg.rl.objective import Objective
from rlseg.rl.rollout import Rollout
from rlseg.targets import Targets
from tests.helpers import (
    ROOT,
    TINY_BINDINGS,
    build_small_model,
    make_gin_flags,
    read_checkpoint_weights,
    read_jsonl,
    start_command,
    train_demo,
    wait_for_exit,
)
from tests.rl.test_objective import IMAGES, LABELS, differentiate


def test_external_module_provides_backbone_reward_and_loss(data, tmp_path):
    flags = "--gin_file", "examples/own_parts.gin", "--data_dir", data, "--run_dir", tmp_path
    wait_for_exit(
        start_command(
            "train",
            *flags,
            *make_gin_flags(*TINY_BINDINGS, "MAX_STEPS=40", "LOG_EVERY=20"),
            cwd=ROOT,
        )
    )
    first, last, validation = read_jsonl(tmp_path / "metrics.jsonl")
    assert "backbone/patches/kernel" in read_checkpoint_weights(tmp_path)
    assert min(last["loss/small_logits"], last["gradient_norm/backbone"]) > 0
    assert first["policy/reward"] < last["policy/reward"] <= 1
    assert validation["miou"] > 0.5
    assert "Patches.width = 32" in (tmp_path / "config.gin").read_text("utf-8")


class ScalingRefiner(Refiner):
    """Uses one variable before the steps, one in them, and one in both."""

    def __init__(self, scope, spec, starts_at_zero, unscoped=False):
        self.prepare_scale, self.step_scale, self.shared_scale = (
            scope.constant(name, 3, 0.5) for name in "abc"
        )
        self.step_scale = tf.Variable([1.0, 2, 3], name="unscoped") if unscoped else self.step_scale

    def prepare(self, features, images):
        return self.prepare_scale * self.shared_scale

    def __call__(self, prepared, base, logits, actions, rng):
        return base * self.step_scale + prepared * self.shared_scale


def test_every_variable_gets_its_gradient_wherever_it_is_used():
    model = build_small_model(classification_head=ScalingRefiner)
    objective = Objective(steps=2, reward=ContextReward())
    result, _ = differentiate(model, objective)
    targets = Targets.from_labels(model.geometry, 1, tf.constant(LABELS), np.ones(3))
    with tf.GradientTape() as tape:
        rollout = Rollout(model, Mode.TRAINING)
        context = rollout.compute_context(
            tf.constant(IMAGES), StatelessRng(tf.constant([5, 6], tf.int64))
        )
        logits = model.classification(context.refiner_inputs, context.logits, None, None, None)
        loss = 2 * objective.pixel_loss(logits, targets, True) / (3 * LABELS.size)
    variables = model.get_trainable_variables("classification")
    for name, expected in tape.gradient(loss, variables).items():
        assert np.any(expected)
        np.testing.assert_allclose(result.gradients[name], expected, atol=1e-6, err_msg=name)


def test_variable_outside_scope_is_rejected():
    model = build_small_model(classification_head=functools.partial(ScalingRefiner, unscoped=True))
    with pytest.raises(TypeError, match="unscoped:0 would be neither trained nor saved"):
        differentiate(model, Objective(steps=1, reward=ContextReward()))


def test_incomplete_component_is_reported_at_construction():
    class IncompletePolicy(Policy):
        def __init__(self, scope, spec):
            pass

    with pytest.raises(TypeError, match="IncompletePolicy lacks prepare, __call__"):
        build_small_model(policy_head=IncompletePolicy)
    with pytest.raises(TypeError, match="lacks geometry, channels, uses_batch_statistics"):
        build_small_model(backbone=lambda *_: object())


def test_component_exception_keeps_its_traceback(data, tmp_path, monkeypatch):
    (tmp_path / "buggy.py").write_text(
        "import gin\n@gin.configurable\ndef Buggy(*arguments):\n    return len(5)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TypeError, match="has no len") as raised:
        train_demo(data, tmp_path / "run", "import buggy", "Model.backbone=@Buggy")
    assert any(entry.path.name == "buggy.py" for entry in raised.traceback)


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Augmentation.scales=2", r"Augmentation.scales must be tuple\[float, float\], not 2"),
        ("Protocol.overlap='half'", "Protocol.overlap must be float, not 'half'"),
        ("Model.policy_head=FixedRule", "A reference to a configurable starts with @"),
    ],
)
def test_binding_of_wrong_type_is_reported(data, tmp_path, binding, message):
    with pytest.raises(rlseg.UserError, match=message):
        train_demo(data, tmp_path, *TINY_BINDINGS, binding)


@pytest.mark.parametrize(("threshold", "expected_fraction"), [(1, 0), (-1, 1)])
def test_checkpoint_runs_with_fixed_rule(trained, trained_segmenter, threshold, expected_fraction):
    bindings = "Model.policy_head=@FixedRule", f"FixedRule.threshold={threshold}"
    rule_prediction = rlseg.load(trained, gin_params=bindings).predictor(IMAGES[0], True)
    learned_prediction = trained_segmenter.predictor(IMAGES[0], True)
    assert rule_prediction.look_share == expected_fraction
    np.testing.assert_array_equal(
        rule_prediction.labels_by_step[0], learned_prediction.labels_by_step[0]
    )


def test_scalars_from_a_reward_a_policy_and_a_loss_are_averaged():
    class LoggingPolicy(PolicyHead):
        def __call__(self, prepared, probabilities, unrefined_mask, rng):
            tf.summary.scalar("user/policy", tf.cast(rng.step, tf.float32))
            return super().__call__(prepared, probabilities, unrefined_mask, rng)

    def compute_reward(predicted, actions, targets):
        tf.summary.scalar("user/reward", 7, step=0)
        return ContextReward()(predicted, actions, targets)

    def compute_losses(decision, actions, returns, weights):
        tf.summary.scalar("user/loss", tf.reduce_mean(returns))
        return actor_critic(decision, actions, returns, weights)

    model = build_small_model(
        policy_head=functools.partial(LoggingPolicy, width=16, encoder_width=16)
    )
    objective = Objective(steps=3, reward=compute_reward, policy_losses=compute_losses)
    result, episode = differentiate(model, objective)
    metrics = compute_metrics(
        *(tf.nest.map_structure(float, x) for x in (result.sums, result.losses))
    )
    assert metrics["user/policy"] == 1
    assert metrics["user/reward"] == 7
    assert metrics["user/loss"] == pytest.approx(np.mean(episode.returns), rel=1e-5)


def test_a_run_is_listed_in_the_hparams_tab(trained):
    accumulator = EventAccumulator(str(trained / "tensorboard")).Reload()
    (content,) = accumulator.PluginTagToContent("hparams").values()
    hparams = parse_session_start_info_plugin_data(content).hparams
    assert hparams["MAX_STEPS"].number_value == 40
    assert hparams["Schedule.warmup_steps"].number_value == 2
    assert hparams["PRECISION"].string_value == "float32"
    assert "SGD.momentum" not in hparams
