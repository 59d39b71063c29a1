import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import rlseg.configurables  # noqa: F401
from rlseg.configuration.loading import configure
from rlseg.training.optimizers import Optimizer, build_optimizers
from rlseg.training.schedules import Schedule, constant, cosine
from rlseg.training.update_rules import SGD, AdamW, Muon, UpdateContext, orthogonalize
from tests.helpers import build_small_model


def make_update(step_number=1.0, is_applied=True):
    return UpdateContext(tf.constant(0.1), tf.constant(step_number), tf.constant(is_applied))


@pytest.mark.parametrize(
    ("rule", "create_reference"),
    [
        (SGD(), lambda: keras.optimizers.SGD(0.2)),
        (SGD(momentum=0.9), lambda: keras.optimizers.SGD(0.2, 0.9)),
        (SGD(momentum=0.9, nesterov=True), lambda: keras.optimizers.SGD(0.2, 0.9, nesterov=True)),
        (AdamW(weight_decay=0.1), lambda: keras.optimizers.AdamW(0.2, 0.1, epsilon=1e-8)),
    ],
)
def test_updates_match_keras(rule, create_reference):
    rng = np.random.default_rng(0)
    reference = create_reference()
    actual = tf.Variable(tf.ones([2, 3]))
    expected = tf.Variable(tf.ones([2, 3]))
    optimizer = Optimizer({"w": actual}, rule=lambda: rule, lr_ratio=2)
    for step_number in (1.0, 2.0, 3.0):
        gradient = tf.constant(rng.standard_normal((2, 3), np.float32))
        optimizer.apply({"w": gradient}, tf.norm(gradient), make_update(step_number))
        reference.apply([gradient], [expected])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("rule", [SGD(), SGD(0.9, True, 0.1), AdamW(), Muon()])
def test_a_masked_update_changes_nothing(rule):
    kernel = tf.Variable(tf.random.stateless_normal([1, 1, 16, 16], [0, 0]))
    optimizer = Optimizer({"k": kernel}, rule=lambda: rule, clip_norm=1)
    optimizer.apply({"k": kernel + 1}, tf.constant(1.0), make_update())
    before = [x.numpy() for x in (kernel, *optimizer.state.values())]
    optimizer.apply({"k": kernel * np.nan}, tf.constant(np.nan), make_update(2.0, is_applied=False))
    np.testing.assert_array_equal([kernel, *optimizer.state.values()], before)


@pytest.mark.parametrize("shape", [(16, 16), (40, 16), (16, 90)])
def test_orthogonalize_keeps_singular_vectors_and_normalizes_singular_values(shape):
    u, _, v = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    result = orthogonalize(tf.constant(u * np.geomspace(1e-5, 1e-7, 16) @ v, tf.float32))
    projected = u.T @ result.numpy() @ v.T
    singular_values = np.diag(projected)
    np.testing.assert_allclose(projected, np.diag(singular_values), atol=1e-3)
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25


def test_muon_matches_adam_rms_and_uses_adam_for_the_output_layer():
    gradient = tf.random.stateless_normal([3, 3, 16, 16], [0, 0])
    kernels = {n: tf.Variable(0 * gradient, name=f"base/{n}/kernel") for n in ("block", "output")}
    Optimizer(kernels, rule=Muon).apply(dict.fromkeys(kernels, gradient), 1.0, make_update())
    assert np.std(kernels["block"]) == pytest.approx(0.1 * 0.2, rel=0.25)
    assert np.corrcoef(np.ravel(kernels["block"]), np.ravel(gradient))[0, 1] < -0.9
    np.testing.assert_allclose(kernels["output"], -0.1 * np.sign(gradient), atol=1e-3)


def test_clipping_and_weight_decay_values():
    kernel = tf.Variable([[1.0]])
    bias = tf.Variable([1.0])
    optimizer = Optimizer({"k": kernel, "s": bias}, rule=lambda: SGD(weight_decay=0.5), clip_norm=1)
    gradients = {"k": tf.constant([[3.0]]), "s": tf.constant([4.0])}
    optimizer.apply(gradients, tf.constant(5.0), make_update())
    assert [kernel.numpy().item(), bias.numpy().item()] == pytest.approx([1 - 0.11, 1 - 0.08])


@pytest.mark.parametrize("backbone", [0, 0.1])
def test_each_component_has_its_own_optimizer_and_lr_ratio(backbone):
    configure(
        ["ade20k.gin"],
        ["POLICY_LR_RATIO=5", f"BACKBONE_LR_RATIO={backbone}", "policy/SGD.momentum=0.9"],
    )
    model = build_small_model(backbone_lr_ratio=gin.query_parameter("%BACKBONE_LR_RATIO"))
    optimizers = build_optimizers(model)
    expected = {"base": 3, "classification": 1, "policy": 5} | (
        {"backbone": 0.1} if backbone else {}
    )
    assert {name: optimizer.lr_ratio for name, optimizer in optimizers.items()} == expected
    assert [name for name, optimizer in optimizers.items() if optimizer.state] == ["policy"]
    assert sorted(n for o in optimizers.values() for n in o.variables) == sorted(model.variables)


def test_schedule_values():
    assert Schedule(1.0, max_steps=100).compute_learning_rate(50, 0) == pytest.approx(0.5**0.9)
    assert Schedule(1.0, cosine, max_steps=90).compute_learning_rate(30, 0) == pytest.approx(0.75)
    warmup = Schedule(1.0, constant, warmup_steps=3, max_steps=10)
    assert [warmup.compute_learning_rate(step, 0) for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]
    assert Schedule(max_steps=100, max_minutes=2).compute_progress(10, 90) == 0.75
