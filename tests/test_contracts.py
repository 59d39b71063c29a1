"""The interfaces of rlseg.parts, checked on every backbone, refiner and policy."""

import functools
import importlib
import inspect

import gin
import numpy as np
import pytest
import tensorflow as tf

from examples.custom_family import PatchEmbedding, PatchEmbeddingSpec
from examples.own_parts import Patches
from rlseg.backbones.dinov2.network import DINOv2
from rlseg.backbones.dinov2.spec import TransformerSpec
from rlseg.backbones.pspnet.network import PSPNet
from rlseg.losses.distillation import Distillation
from rlseg.methods.base_head import BaseHead
from rlseg.methods.budget import Budget
from rlseg.methods.ciss.heads import ClassificationHead, PolicyHead
from rlseg.methods.fixed_rules import FixedRule
from rlseg.methods.sparse_refinement.high_resolution_refiner import HighResolutionRefiner
from rlseg.methods.sparse_refinement.patch_refiner import PatchRefiner
from rlseg.methods.sparse_refinement.policy import ThresholdPolicy
from rlseg.nn.feature_stack import PyramidPooling
from rlseg.nn.resampling import Geometry
from rlseg.nn.rng import StatelessRng
from rlseg.nn.scope import Scope
from rlseg.parts import (
    Backbone,
    HeadSpec,
    Mode,
    Policy,
    Refinement,
    Refiner,
    bind_mode,
    require_contract,
)
from rlseg.runs.migrations.format_1_policy import Format1Policy
from tests.helpers import ROOT

BATCH_SIZE = 2
CLASS_COUNT = 3
GRID_SHAPE = (BATCH_SIZE, 3, 4)
IMAGES = tf.constant(np.random.default_rng(0).integers(0, 256, (BATCH_SIZE, 21, 30, 3), np.uint8))
BUDGET = Budget(share=0.5)

# component: (its checkpoint's spec or its subcell count, its constructor's keyword arguments)
BACKBONES = {
    PSPNet: (None, {"depth": 10, "width": 8, "stages": (2,)}),
    DINOv2: (TransformerSpec("DINOv2", 1, 64, 14, 5), {"stride": 8, "layers": (-1,), "width": 16}),
    Patches: (None, {"width": 8}),
    PatchEmbedding: (PatchEmbeddingSpec(family="test", patch_size=8, width=8), {}),
}
REFINERS = {
    ClassificationHead: (1, {"width": 16, "encoder_width": 16}),
    PatchRefiner: (4, {"budget": BUDGET, "width": 8}),
    HighResolutionRefiner: (4, {"budget": BUDGET, "widths": (4, 4, 4)}),
}
POLICIES = {
    PolicyHead: (1, {"width": 16, "encoder_width": 16}),
    ThresholdPolicy: (4, {"budget": BUDGET, "width": 8}),
    Format1Policy: (4, {"budget": BUDGET, "width": 8}),
    FixedRule: (4, {"budget": BUDGET}),
}


def test_every_registered_component_is_covered():
    importlib.import_module("rlseg.configurables")
    for path in (ROOT / "examples").glob("*.gin"):
        importlib.import_module(f"examples.{path.stem}")
    registered = {
        configurable.wrapper
        for selector, configurable in gin.config._REGISTRY.items()
        if selector.startswith(("rlseg.", "examples."))
        and inspect.isclass(configurable.wrapped)
        and "scope" in inspect.signature(configurable.wrapped.__init__).parameters
    }
    other_modules = BaseHead, Distillation, PyramidPooling
    assert registered == {*other_modules, *BACKBONES, *REFINERS, *POLICIES}


def make_random_tensor(*shape):
    return tf.constant(np.random.default_rng(shape).standard_normal(shape, np.float32))


def make_head_inputs(subcells):
    """Returns a `HeadSpec`, and features, logits and a 0/1 mask of cells that match it."""
    head_spec = HeadSpec([8, 8], Geometry(8, aligned=False, multiple=8), CLASS_COUNT, subcells)
    _, rows, columns = GRID_SHAPE
    features = [make_random_tensor(*GRID_SHAPE, 8), make_random_tensor(BATCH_SIZE, 1, 1, 8)]
    logits = make_random_tensor(BATCH_SIZE, rows * subcells, columns * subcells, CLASS_COUNT)
    cell_mask = np.arange(np.prod(GRID_SHAPE), dtype=np.int32).reshape(GRID_SHAPE) % 4 > 0
    return head_spec, features, logits, tf.constant(cell_mask, tf.int32)


def make_rng(mode):
    return StatelessRng(tf.range(BATCH_SIZE, dtype=tf.int64)) if mode is Mode.TRAINING else None


def run_checked(function, scope, mode, *inputs):
    """Returns `function(*inputs)`, after checking its variables and, in inference, dynamic shapes."""
    with tf.GradientTape() as tape:
        outputs = function(*inputs)
    scope_variables = {variable.ref() for variable in scope.variables.values()}
    assert {variable.ref() for variable in tape.watched_variables()} <= scope_variables
    assert all(np.isfinite(output).all() for output in tf.nest.flatten(outputs))
    if mode is Mode.INFERENCE:
        signature = tf.nest.map_structure(
            lambda x: tf.TensorSpec([None, None, None, *x.shape[3:]], x.dtype), inputs
        )
        traced = tf.function(function, autograph=False).get_concrete_function(*signature)
        assert {variable.ref() for variable in traced.variables} <= scope_variables
        assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)
        tf.nest.map_structure(assert_close, traced(*inputs), outputs)
    return outputs


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("backbone_type", BACKBONES)
def test_backbone_contract(backbone_type, mode):
    spec, options = BACKBONES[backbone_type]
    scope = Scope() / "backbone"
    backbone = backbone_type(scope, spec, False, **options)
    require_contract(backbone, Backbone)

    def compute_features(images):
        return backbone.stack(backbone.encode(images, mode is Mode.TRAINING))

    features = run_checked(compute_features, scope, mode, IMAGES)
    grid_size = map(backbone.geometry.cells, IMAGES.shape[1:3])
    assert features[0].shape[:3] == (BATCH_SIZE, *grid_size)
    assert len(features) > 1
    assert [feature_map.shape[3] for feature_map in features] == backbone.channels
    assert {feature_map.dtype for feature_map in features} == {tf.float32}
    assert all(name.startswith("backbone/") for name in scope.variables)


def run_refiner(refiner, rng, features, images, logits, actions):
    output = refiner(refiner.prepare(features, images), logits, logits, actions, rng)
    return output if isinstance(output, Refinement) else Refinement(output)


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("refiner_type", REFINERS)
def test_refiner_contract(refiner_type, mode):
    subcells, options = REFINERS[refiner_type]
    head_spec, features, logits, actions = make_head_inputs(subcells)
    scope = Scope()
    refiner = bind_mode(refiner_type(scope, head_spec, False, **options), mode)
    require_contract(refiner, Refiner)

    def compute_logits(*inputs):
        return run_refiner(refiner, make_rng(mode), *inputs).logits

    next_logits = run_checked(compute_logits, scope, mode, features, IMAGES, logits, actions)
    assert (next_logits.shape, next_logits.dtype) == (logits.shape, tf.float32)
    assert not np.allclose(next_logits, logits)


@pytest.mark.parametrize("refiner_type", REFINERS)
def test_refiner_that_starts_at_zero_keeps_the_prediction(refiner_type):
    subcells, options = REFINERS[refiner_type]
    head_spec, features, logits, actions = make_head_inputs(subcells)
    refiner = refiner_type(Scope(), head_spec, True, **options)
    if refiner_type in (PatchRefiner, HighResolutionRefiner):
        # Patch refiners start by smoothing or resampling the logits, which moves class borders.
        logits = tf.broadcast_to(logits[:, :1, :1], logits.shape)
    refinement = run_refiner(refiner, None, features, IMAGES, logits, actions)
    np.testing.assert_array_equal(np.argmax(refinement.logits, -1), np.argmax(logits, -1))
    if patch_logits := refinement.looks:
        np.testing.assert_array_equal(
            np.argmax(patch_logits.after, -1), np.argmax(patch_logits.before, -1)
        )
    # The output layer is zero, so no random initial value affects the result.
    reseeded = refiner_type(Scope(seed=1), head_spec, True, **options)
    reseeded_logits = run_refiner(reseeded, None, features, IMAGES, logits, actions).logits
    np.testing.assert_allclose(reseeded_logits, refinement.logits, atol=1e-4)


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("policy_type", POLICIES)
def test_policy_contract(policy_type, mode):
    subcells, options = POLICIES[policy_type]
    head_spec, features, logits, unrefined_mask = make_head_inputs(subcells)
    scope = Scope()
    policy = bind_mode(policy_type(scope, head_spec, **options), mode)
    require_contract(policy, Policy)

    def compute_decision(features, images, probabilities, mask):
        return policy(policy.prepare(features, images), probabilities, mask, make_rng(mode))

    inputs = features, IMAGES, tf.nn.softmax(logits), unrefined_mask
    decision = run_checked(compute_decision, scope, mode, *inputs)
    assert (decision.actions.shape, decision.actions.dtype) == (GRID_SHAPE, tf.int32)
    assert (decision.logits.shape, decision.logits.dtype) == ((*GRID_SHAPE, 2), tf.float32)
    assert (decision.value.shape, decision.value.dtype) == (GRID_SHAPE, tf.float32)
    assert set(np.unique(decision.actions)) <= {0, 1}
